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

	KafkaLogin
}

var brokerAddress = regexp.MustCompile(`^([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?$`)

func (s *kafkaSettings) Check() error {
	var problems []error
	if i := slices.IndexFunc(s.Brokers.Value, func(b string) bool { return !brokerAddress.MatchString(b) }); i >= 0 {
		problems = append(problems, fmt.Errorf("%s: address %d is not valid: expected host:port, with no scheme", s.Brokers.Name(), i+1))
	}
	return errors.Join(append(problems, s.checkLogin())...)
}

func (s *kafkaSettings) open(log *slog.Logger) (sinks.Sink, error) {
	login, err := s.login()
	if err != nil {
		return nil, err
	}
	sink, err := kafka.New(kafka.Config{
		Brokers:         s.Brokers.Value,
		Compression:     s.Compression.Value,
		MaxMessageBytes: s.MaxMessageBytes.Value,
		MaxRequestBytes: s.MaxRequestBytes.Value,
		CreateTopics:    s.CreateTopics.Value,
		TLS:             login.TLS,
		SASLMechanism:   login.Mechanism,
		Credentials:     login.Credentials,
		Token:           login.Token,
		SASLExtensions:  login.Extensions,
		Logger:          log,
	})
	return sink, blame(config.Sources(s, "RELAY_KAFKA_*"), err)
}
