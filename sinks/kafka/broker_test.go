package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

const (
	deadline = time.Minute
	password = "correct-horse-battery"
)

// broker is the package's one real Kafka. Besides the plain listener, it has
// one behind a proxy, one for SASL and one for TLS with client certificates.
var broker struct {
	*testenv.Kafka
	proxy             *testenv.Proxy
	certs             *testenv.Certs
	saslAddr, tlsAddr string
	cleanups          []func()
}

func TestMain(m *testing.M) {
	m.Run()
	for _, cleanup := range slices.Backward(broker.cleanups) {
		cleanup()
	}
}

var startBroker = sync.OnceValue(func() error {
	var addrs [3]string
	for i := range addrs {
		port, err := testenv.FreePort()
		if err != nil {
			return err
		}
		addrs[i] = fmt.Sprintf("127.0.0.1:%d", port)
	}
	broker.saslAddr, broker.tlsAddr = addrs[1], addrs[2]
	files, err := testenv.NewWorkspace("kafka-certs")
	if err != nil {
		return err
	}
	broker.cleanups = append(broker.cleanups, files.Close)
	if broker.certs, err = testenv.NewCerts(files.Dir()); err != nil {
		return err
	}
	key, keyErr := os.ReadFile(broker.certs.ServerKeyFile)
	cert, certErr := os.ReadFile(broker.certs.ServerCertFile)
	keystore := filepath.Join(files.Dir(), "keystore.pem")
	if err := errors.Join(keyErr, certErr, os.WriteFile(keystore, slices.Concat(key, cert), 0o600)); err != nil {
		return err
	}
	if broker.proxy, err = testenv.StartProxy(addrs[0]); err != nil {
		return err
	}
	broker.cleanups = append(broker.cleanups, broker.proxy.Close)

	const modules = ".sasl.jaas.config=org.apache.kafka.common.security."
	secured := ",LOGIN://" + broker.saslAddr + ",MUTUAL://" + broker.tlsAddr
	broker.Kafka, err = testenv.StartKafka(context.Background(),
		"listeners=PROXIED://"+addrs[0]+secured,
		"advertised.listeners=PROXIED://"+broker.proxy.Addr()+secured,
		"listener.security.protocol.map=PROXIED:PLAINTEXT,LOGIN:SASL_PLAINTEXT,MUTUAL:SSL",
		"sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
		"listener.name.login.plain"+modules+`plain.PlainLoginModule required user_relay="`+password+`";`,
		"listener.name.login.scram-sha-256"+modules+"scram.ScramLoginModule required;",
		"listener.name.login.scram-sha-512"+modules+"scram.ScramLoginModule required;",
		"ssl.keystore.type=PEM", "ssl.keystore.location="+keystore,
		"ssl.truststore.type=PEM", "ssl.truststore.location="+broker.certs.CAFile,
		"ssl.client.auth=required",
		"authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		"allow.everyone.if.no.acl.found=true", "super.users=User:ANONYMOUS",
		"auto.create.topics.enable=true",
	)
	if err == nil {
		broker.cleanups = append(broker.cleanups, broker.Close)
	}
	return err
})

func needBroker(t *testing.T) {
	t.Helper()
	require.NoError(t, startBroker())
	if broker.StandIn() {
		t.Skip("needs Apache Kafka itself")
	}
}

func newSink(t *testing.T, cfg kafka.Config) *kafka.Sink {
	t.Helper()
	if cfg.Brokers == nil {
		cfg.Brokers = broker.Brokers()
	}
	sink, err := kafka.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

func newClient(t *testing.T, brokers []string, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(brokers...), kgo.FetchMaxWait(100*time.Millisecond))...)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

func admin(t *testing.T) *kadm.Client { return kadm.NewClient(newClient(t, broker.Brokers())) }

// messages returns count messages that take turns among the given number of keys.
func messages(topic string, count, keys int) []sinks.Message {
	batch := make([]sinks.Message, count)
	for i := range batch {
		batch[i] = sinks.Message{ID: uuid.NewString(), Topic: topic, Key: fmt.Sprint("key-", i%keys), HasKey: true, Body: []byte("body")}
	}
	return batch
}

func publish(t *testing.T, sink sinks.Sink, batch []sinks.Message) []sinks.Result {
	return publishWithin(t, deadline, sink, batch)
}

func publishWithin(t *testing.T, limit time.Duration, sink sinks.Sink, batch []sinks.Message) []sinks.Result {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	return sink.Publish(ctx, batch)
}

func requireAll(t *testing.T, want sinks.Outcome, reason string, results []sinks.Result) {
	t.Helper()
	for i, r := range results {
		require.Equal(t, want.String(), r.Outcome.String(), "message %d: %v", i, r.Err)
		if want != sinks.Confirmed {
			require.ErrorContains(t, r.Err, reason)
		}
	}
}

// publishUntil sends the batch again until every message has the outcome.
func publishUntil(t *testing.T, sink sinks.Sink, batch []sinks.Message, want sinks.Outcome) []sinks.Result {
	t.Helper()
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		results := publish(t, sink, batch)
		other := slices.IndexFunc(results, func(r sinks.Result) bool { return r.Outcome != want })
		if other < 0 {
			return results
		}
		require.Less(t, time.Since(start), deadline, "message %d: %v", other, results[other])
	}
}

// stored returns everything that the topic holds.
func stored(t *testing.T, brokers []string, topic string) []*kgo.Record {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	defer cancel()
	client := newClient(t, brokers, kgo.ConsumeTopics(topic))
	ends, err := kadm.NewClient(client).ListEndOffsets(ctx, topic)
	require.NoError(t, errors.Join(err, ends.Error()))
	total := 0
	ends.Each(func(end kadm.ListedOffset) { total += int(end.Offset) })
	var records []*kgo.Record
	for len(records) < total {
		fetches := client.PollFetches(ctx)
		require.NoError(t, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

// requireStored checks that the topic holds exactly these messages, once each,
// with every key in order.
func requireStored(t *testing.T, topic string, batch []sinks.Message) {
	t.Helper()
	want, got := map[string][]string{}, map[string][]string{}
	for _, m := range batch {
		want[m.Key] = append(want[m.Key], m.ID)
	}
	for _, r := range stored(t, broker.Brokers(), topic) {
		got[string(r.Key)] = append(got[string(r.Key)], decode(r).ID)
	}
	require.Equal(t, want, got)
}

func decode(r *kgo.Record) sinks.Message {
	m := sinks.Message{Topic: r.Topic, Key: string(r.Key), HasKey: r.Key != nil, Body: r.Value}
	fields := map[string]*string{"id": &m.ID, "type": &m.Type, "content-type": &m.ContentType}
	for _, h := range r.Headers {
		if field, ok := fields[h.Key]; ok {
			*field = string(h.Value)
		} else {
			m.Headers = append(m.Headers, sinks.Header{Name: h.Key, Value: string(h.Value)})
		}
	}
	return m
}

func text(size int) []byte { return []byte(strings.Repeat("x", size)) }
