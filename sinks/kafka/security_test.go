package kafka_test

import (
	"crypto/tls"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

func login(secret string) func() (string, string, error) {
	return func() (string, string, error) { return "relay", secret, nil }
}

func TestLoginFollowsARotatedPassword(t *testing.T) {
	t.Parallel()
	needBroker(t)
	for _, mechanism := range []kadm.ScramMechanism{kadm.ScramSha256, kadm.ScramSha512} {
		altered, err := admin(t).AlterUserSCRAMs(t.Context(), nil,
			[]kadm.UpsertSCRAM{{User: "relay", Mechanism: mechanism, Iterations: 4096, Password: password}})
		require.NoError(t, errors.Join(err, altered.Error()))
	}
	topic := broker.CreateTopic(t, 1, nil)
	for _, mechanism := range []string{"plain", "scram-sha-256", "scram-sha-512"} {
		t.Run(mechanism, func(t *testing.T) {
			t.Parallel()
			var secret atomic.Value
			secret.Store(password + "-old")
			config := kafka.Config{
				Brokers: []string{broker.saslAddr}, SASLMechanism: mechanism,
				Credentials: func() (string, string, error) { return login(secret.Load().(string))() },
			}
			sink := newSink(t, config)
			err := sink.Ready(t.Context())
			require.ErrorContains(t, err, "SASL_AUTHENTICATION_FAILED")
			results := publish(t, sink, messages(topic, 3, 3))
			requireAll(t, sinks.Unknown, "SASL_AUTHENTICATION_FAILED", results)
			require.NotContains(t, err.Error()+results[0].Err.Error(), password)

			secret.Store(password)
			require.Eventually(t, func() bool { return sink.Ready(t.Context()) == nil }, deadline, 50*time.Millisecond)
			requireAll(t, sinks.Confirmed, "", publish(t, sink, messages(topic, 3, 3)))

			// Ready's open connection must not hide that new logins fail. It
			// takes a new sink, since the first one's producer is logged in already.
			sink = newSink(t, config)
			require.NoError(t, sink.Ready(t.Context()))
			secret.Store(password + "-revoked")
			requireAll(t, sinks.Unknown, "SASL_AUTHENTICATION_FAILED", publish(t, sink, messages(topic, 3, 3)))
			require.Error(t, sink.Ready(t.Context()))
		})
	}
}

func TestTLS(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 1, nil)
	strangers, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	good, other := broker.certs.ClientTLS(), strangers.ClientTLS()
	for name, config := range map[string]*tls.Config{
		"unknown server":        {RootCAs: other.RootCAs, Certificates: good.Certificates},
		"unknown client":        {RootCAs: good.RootCAs, Certificates: other.Certificates},
		"no client certificate": {RootCAs: good.RootCAs},
	} {
		sink := newSink(t, kafka.Config{Brokers: []string{broker.tlsAddr}, TLS: config})
		require.Error(t, sink.Ready(t.Context()), name)
		requireAll(t, sinks.Unknown, "Kafka", publish(t, sink, messages(topic, 1, 1)))
	}
	batch := messages(topic, 3, 3)
	requireAll(t, sinks.Confirmed, "", publish(t, newSink(t, kafka.Config{Brokers: []string{broker.tlsAddr}, TLS: good}), batch))
	requireStored(t, topic, batch)
}

func TestPermissions(t *testing.T) {
	t.Parallel()
	needBroker(t)
	small := map[string]string{"max.message.bytes": "2000"}
	readOnly, writeOnly := broker.CreateTopic(t, 1, nil), broker.CreateTopic(t, 1, small)
	for topic, operation := range map[string]kadm.ACLOperation{readOnly: kadm.OpRead, writeOnly: kadm.OpWrite} {
		_, err := admin(t).CreateACLs(t.Context(),
			kadm.NewACLs().Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral).Allow("User:relay").Operations(operation))
		require.NoError(t, err)
	}
	broker.CreateTopic(t, 1, nil) // the broker applies changes in order, so the rules now hold
	sink := newSink(t, kafka.Config{Brokers: []string{broker.saslAddr}, SASLMechanism: "plain", Credentials: login(password), Compression: "none"})
	results := publish(t, sink, messages(readOnly, 1000, 10))
	requireAll(t, sinks.Refused, "TOPIC_AUTHORIZATION_FAILED", results)
	require.ErrorIs(t, results[0].Err, sinks.ErrNoRoute)

	// This user may not read the topic's limit, so the sink has to find it.
	batch := messages(writeOnly, 501, 10)
	batch[500].Body = text(3000)
	results = publish(t, sink, batch)
	requireAll(t, sinks.Confirmed, "", results[:500])
	requireAll(t, sinks.Invalid, "MESSAGE_TOO_LARGE", results[500:])
	requireStored(t, writeOnly, batch[:500])
}
