// Package kafkaauth is how the sink and the receiver log in to Kafka.
package kafkaauth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// Login has the fields that sinks/kafka.Config describes.
type Login struct {
	TLS         *tls.Config
	Mechanism   string
	Credentials func() (user, password string, err error)
}

// Options returns those of a client that logs in this way.
func (l Login) Options() ([]kgo.Opt, error) {
	var opts []kgo.Opt
	if l.TLS != nil {
		opts = append(opts, kgo.DialTLSConfig(l.TLS))
	}
	if l.Mechanism == "" {
		return opts, nil
	}
	mechanism, err := l.mechanism()
	return append(opts, kgo.SASL(mechanism)), err
}

func (l Login) mechanism() (sasl.Mechanism, error) {
	if l.Credentials == nil {
		return nil, errors.New("a SASL mechanism needs credentials")
	}
	scramLogin := func(context.Context) (scram.Auth, error) {
		user, password, err := l.Credentials()
		return scram.Auth{User: user, Pass: password}, err
	}
	switch strings.ToLower(l.Mechanism) {
	case "plain":
		return plain.Plain(func(context.Context) (plain.Auth, error) {
			user, password, err := l.Credentials()
			return plain.Auth{User: user, Pass: password}, err
		}), nil
	case "scram-sha-256":
		return scram.Sha256(scramLogin), nil
	case "scram-sha-512":
		return scram.Sha512(scramLogin), nil
	default:
		return nil, fmt.Errorf("SASL mechanism %q is not one of plain, scram-sha-256, scram-sha-512", l.Mechanism)
	}
}
