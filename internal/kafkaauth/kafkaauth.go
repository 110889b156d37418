// Package kafkaauth is how the sink and the receiver log in to Kafka.
package kafkaauth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

// The mechanisms that send a token. Both are OAUTHBEARER to the broker.
const (
	OAuthBearer = "oauthbearer"
	MSKIAM      = "aws-msk-iam"
)

// Login has the fields that sinks/kafka.Config describes.
type Login struct {
	TLS         *tls.Config
	Mechanism   string
	Credentials func() (user, password string, err error)
	Token       func(context.Context) (token string, expires time.Time, err error)
	Extensions  map[string]string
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
	name := strings.ToLower(l.Mechanism)
	if name == OAuthBearer || name == MSKIAM {
		if l.Token == nil {
			return nil, fmt.Errorf("SASL mechanism %s needs a token", name)
		}
		return &bearer{fetch: l.Token, extensions: l.Extensions}, nil
	}
	if l.Credentials == nil {
		return nil, errors.New("a SASL mechanism needs credentials")
	}
	scramLogin := func(context.Context) (scram.Auth, error) {
		user, password, err := l.Credentials()
		return scram.Auth{User: user, Pass: password}, err
	}
	switch name {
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
		return nil, fmt.Errorf("SASL mechanism %q is not one of plain, scram-sha-256, scram-sha-512, oauthbearer, aws-msk-iam", l.Mechanism)
	}
}

// Fix says what to do about a client's error if its login failed, and is empty for any other.
func Fix(mechanism string, err error) string {
	switch mechanism = strings.ToLower(mechanism); {
	case remedy.Of(err) != "":
		return remedy.Of(err)
	case errors.Is(err, kerr.UnsupportedSaslMechanism), errors.Is(err, kerr.IllegalSaslState):
		return "Set RELAY_KAFKA_SASL_MECHANISM to one that the listener offers, or give another listener's port in RELAY_KAFKA_BROKERS."
	case !errors.Is(err, kerr.SaslAuthenticationFailed):
		return ""
	case mechanism == OAuthBearer:
		return "The broker's log says why it refused the token. Check the token's issuer, " +
			"RELAY_KAFKA_OAUTH_AUDIENCE, RELAY_KAFKA_OAUTH_SCOPE and RELAY_KAFKA_OAUTH_EXTENSIONS."
	case mechanism == MSKIAM:
		return "Allow the relay's AWS identity kafka-cluster:Connect on the cluster, and check RELAY_KAFKA_AWS_REGION and this machine's clock."
	}
	return "Correct RELAY_KAFKA_SASL_MECHANISM, RELAY_KAFKA_SASL_USERNAME and RELAY_KAFKA_SASL_PASSWORD."
}
