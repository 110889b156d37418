package main

import (
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/kafkaauth"
)

// KafkaLogin is the part of kafkaSettings that says how to encrypt and log in.
// Reflection fills only an exported one.
type KafkaLogin struct {
	TLS      config.Bool `envconfig:"RELAY_KAFKA_TLS" desc:"Encrypt connections. Unset, it is true when a TLS file is given."`
	CAFile   config.Text `envconfig:"RELAY_KAFKA_TLS_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust in place of the system's."`
	CertFile config.Text `envconfig:"RELAY_KAFKA_TLS_CERT_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate."`
	KeyFile  config.Text `envconfig:"RELAY_KAFKA_TLS_KEY_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate's key."`

	Mechanism config.Choice `envconfig:"RELAY_KAFKA_SASL_MECHANISM" scope:"login" oneof:"plain,scram-sha-256,scram-sha-512" desc:"How to log in. Unset, there is no login."`
	Username  config.Secret `envconfig:"RELAY_KAFKA_SASL_USERNAME" scope:"login" expect:"a user name" desc:"Required with a SASL mechanism."`
	Password  config.Secret `envconfig:"RELAY_KAFKA_SASL_PASSWORD" scope:"login" expect:"a password" desc:"Required with a SASL mechanism."`
}

func (s *KafkaLogin) checkLogin() error {
	var problems []error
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

func (s *KafkaLogin) login() (kafkaauth.Login, error) {
	tlsConfig, err := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	if tlsConfig == nil && s.TLS.Value {
		tlsConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	return kafkaauth.Login{TLS: tlsConfig, Mechanism: s.Mechanism.Value, Credentials: credentials(&s.Username, &s.Password)}, err
}
