package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/kafkaauth"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

type kafkaSettings struct {
	Brokers         config.List   `envconfig:"RELAY_KAFKA_BROKERS" scope:"address" needed:"true" expect:"host:port addresses" desc:"Brokers from which to learn the cluster."`
	Compression     config.Choice `envconfig:"RELAY_KAFKA_COMPRESSION" oneof:"none,gzip,snappy,lz4,zstd" desc:"How record batches are compressed. Unset, they are not, except that a record which is too large otherwise goes with snappy."`
	MaxMessageBytes config.Size   `envconfig:"RELAY_KAFKA_MAX_MESSAGE_BYTES" default:"1048588" min:"1KiB" max:"100MiB" desc:"The largest record, before compression. The default is a broker's own."`
	MaxRequestBytes config.Size   `envconfig:"RELAY_KAFKA_MAX_REQUEST_BYTES" default:"100MiB" min:"2KiB" max:"100MiB" desc:"The largest request to a broker, with the batches of all its partitions. The default is a broker's own."`
	CreateTopics    config.Bool   `envconfig:"RELAY_KAFKA_CREATE_TOPICS" default:"false" desc:"Ask the broker to create missing topics."`

	TLS      config.Bool `envconfig:"RELAY_KAFKA_TLS" desc:"Encrypt connections. Unset, it is true when a TLS file is given."`
	CAFile   config.Text `envconfig:"RELAY_KAFKA_TLS_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust in place of the system's."`
	CertFile config.Text `envconfig:"RELAY_KAFKA_TLS_CERT_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate."`
	KeyFile  config.Text `envconfig:"RELAY_KAFKA_TLS_KEY_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate's key."`

	Mechanism config.Choice `envconfig:"RELAY_KAFKA_SASL_MECHANISM" scope:"login" oneof:"plain,scram-sha-256,scram-sha-512" desc:"How to log in. Unset, there is no login."`
	Username  config.Secret `envconfig:"RELAY_KAFKA_SASL_USERNAME" scope:"login" expect:"a user name" desc:"Required with a SASL mechanism."`
	Password  config.Secret `envconfig:"RELAY_KAFKA_SASL_PASSWORD" scope:"login" expect:"a password" desc:"Required with a SASL mechanism."`
}

var brokerAddress = regexp.MustCompile(`^([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?$`)

func (s *kafkaSettings) Check() error {
	var problems []error
	if i := slices.IndexFunc(s.Brokers.Value, func(b string) bool { return !brokerAddress.MatchString(b) }); i >= 0 {
		problems = append(problems, fmt.Errorf("%s: address %d is not valid: expected host:port, with no scheme", s.Brokers.Name(), i+1))
	}
	files, tlsErr := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	if files != nil && s.TLS.IsSet() && !s.TLS.Value {
		problems = append(problems, fmt.Errorf("%s: expected true or unset, since a TLS file is given", s.TLS.Name()))
	}
	if s.Mechanism.IsSet() != s.Username.IsSet() || s.Mechanism.IsSet() != s.Password.IsSet() {
		problems = append(problems, fmt.Errorf("%s, %s and %s: expected all three or none",
			s.Mechanism.Name(), s.Username.Name(), s.Password.Name()))
	}
	_, _, loginErr := credentials(&s.Username, &s.Password)()
	return errors.Join(append(problems, tlsErr, loginErr)...)
}

func (s *kafkaSettings) login() (kafkaauth.Login, error) {
	tlsConfig, err := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	if tlsConfig == nil && s.TLS.Value {
		tlsConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	return kafkaauth.Login{TLS: tlsConfig, Mechanism: s.Mechanism.Value, Credentials: credentials(&s.Username, &s.Password)}, err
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
		Logger:          log,
	})
	return sink, blame(config.Sources(s, "RELAY_KAFKA_*"), err)
}
