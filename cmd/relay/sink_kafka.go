package main

import (
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

type kafkaSettings struct {
	Brokers         config.List   `envconfig:"RELAY_KAFKA_BROKERS" scope:"address" needed:"true" expect:"host:port addresses" desc:"Brokers from which to learn the cluster."`
	Compression     config.Choice `envconfig:"RELAY_KAFKA_COMPRESSION" oneof:"none,gzip,snappy,lz4,zstd" desc:"How record batches are compressed. Unset, they are not, except that a record which is too large otherwise goes with snappy."`
	MaxMessageBytes config.Size   `envconfig:"RELAY_KAFKA_MAX_MESSAGE_BYTES" default:"1048588" min:"1KiB" max:"100MiB" desc:"The largest record, before compression. The default is a broker's own."`
	MaxRequestBytes config.Size   `envconfig:"RELAY_KAFKA_MAX_REQUEST_BYTES" default:"100MiB" min:"2KiB" max:"100MiB" desc:"The largest request to a broker, with the batches of all its partitions. The default is a broker's own."`
	CreateTopics    config.Bool   `envconfig:"RELAY_KAFKA_CREATE_TOPICS" default:"false" desc:"Ask the broker to create missing topics."`

	Transactions    config.Bool `envconfig:"RELAY_KAFKA_TRANSACTIONS" default:"false" desc:"Send each row exactly once, for consumers that read committed records. Set it on all of a destination's relays."`
	TransactionalID config.Text `envconfig:"RELAY_KAFKA_TRANSACTIONAL_ID" expect:"a prefix" max:"255" desc:"Required with transactions. Each transactional id begins with it. A copy of the database must have another."`
	StateTopic      config.Text `envconfig:"RELAY_KAFKA_STATE_TOPIC" default:"outbox-relay-state" expect:"a topic" max:"249" desc:"Keeps the record of each outbox's last transaction. The relay creates it, compacted, if it may."`

	KafkaLogin
}

var brokerAddress = regexp.MustCompile(`^([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?$`)

func (s *kafkaSettings) Check() error {
	var problems []error
	if i := slices.IndexFunc(s.Brokers.Value, func(b string) bool { return !brokerAddress.MatchString(b) }); i >= 0 {
		problems = append(problems, fmt.Errorf("%s: address %d is not valid: expected host:port, with no scheme", s.Brokers.Name(), i+1))
	}
	if s.Transactions.Value && !s.TransactionalID.IsSet() {
		problems = append(problems, fmt.Errorf("%s is not set: expected a prefix such as shop-production, since %s is true", s.TransactionalID.Name(), s.Transactions.Name()))
	}
	return errors.Join(append(problems, s.checkLogin())...)
}

func (s *kafkaSettings) open(log *slog.Logger) (sinks.Sink, error) {
	login, err := s.login()
	if err != nil {
		return nil, err
	}
	transactionalID := s.TransactionalID.Value
	if !s.Transactions.Value && transactionalID != "" {
		if transactionalID = ""; !s.Transactions.IsSet() {
			log.Warn(fmt.Sprintf("%s has no effect, and messages can be sent twice, unless %s is true", s.TransactionalID.Name(), s.Transactions.Name()))
		}
	}
	sink, err := kafka.New(kafka.Config{
		Brokers:         s.Brokers.Value,
		Compression:     s.Compression.Value,
		MaxMessageBytes: s.MaxMessageBytes.Value,
		MaxRequestBytes: s.MaxRequestBytes.Value,
		CreateTopics:    s.CreateTopics.Value,
		TransactionalID: transactionalID,
		StateTopic:      s.StateTopic.Value,
		TLS:             login.TLS,
		SASLMechanism:   login.Mechanism,
		Credentials:     login.Credentials,
		Token:           login.Token,
		SASLExtensions:  login.Extensions,
		Logger:          log,
	})
	return sink, blame(config.Sources(s, "RELAY_KAFKA_*"), err)
}
