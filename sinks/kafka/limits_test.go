package kafka_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

func noise(size int) []byte {
	body := make([]byte, size)
	rand.Read(body)
	return body
}

func TestOnlyARecordThatNeedsItIsCompressedByDefault(t *testing.T) {
	t.Parallel()
	needBroker(t)
	for _, limit := range []struct {
		setting string
		bytes   int
	}{{"2000", 2000}, {"1048588", 1048588}} {
		topic := broker.CreateTopic(t, 1, map[string]string{"max.message.bytes": limit.setting})
		batch := messages(topic, 21, 1)
		for i := range batch {
			batch[i].Body = text(500)
		}
		batch[5].Body, batch[6].Body, batch[20].Body = text(2*limit.bytes), text(2*limit.bytes), noise(2*limit.bytes)
		results := publish(t, newSink(t, kafka.Config{MaxMessageBytes: 8 << 20}), batch)
		requireAll(t, sinks.Confirmed, "", results[:20])
		requireAll(t, sinks.Invalid, "max.message.bytes is "+limit.setting, results[20:])

		requireStored(t, topic, batch[:20])
		for i, r := range stored(t, broker.Brokers(), topic) {
			require.Equal(t, batch[i].Body, r.Value)
			require.EqualValues(t, map[int]kgo.CompressionCodecType{5: kgo.CodecSnappy, 6: kgo.CodecSnappy}[i], r.Attrs.CompressionType(), "record %d", i)
		}
	}
}

func TestNoRequestIsOverTheCap(t *testing.T) {
	t.Parallel()
	const limit = 100_000
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(8, "orders"), kfake.SeedTopics(1, "stock"))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	var largest atomic.Int64
	cluster.ControlKey(int16(kmsg.Produce), func(req kmsg.Request) (kmsg.Response, error, bool) {
		wire := kmsg.NewRequestFormatter(kmsg.FormatterClientID("outbox-relay")).AppendRequest(nil, req, 0)
		largest.Store(max(largest.Load(), int64(len(wire))))
		return nil, nil, false
	})
	sink := newSink(t, kafka.Config{Brokers: cluster.ListenAddrs(), MaxRequestBytes: limit})

	batch := slices.Concat(messages("orders", 400, 40), messages("stock", 3000, 3000))
	for i := range 400 {
		batch[i].Body = noise(1000)
	}
	batch[400].Body, batch[401].Body = noise(limit), text(2*limit)
	results := publish(t, sink, batch)
	require.LessOrEqual(t, largest.Load(), int64(limit))
	requireAll(t, sinks.Invalid, "limit for a request is 100000", results[400:401])
	requireAll(t, sinks.Confirmed, "", slices.Concat(results[:400], results[401:]))
	require.Len(t, stored(t, cluster.ListenAddrs(), "orders"), 400)
	require.Len(t, stored(t, cluster.ListenAddrs(), "stock"), 2999)
}

func TestAQuotaIsHonouredAndNamed(t *testing.T) {
	t.Parallel()
	needBroker(t)
	const user = "throttled"
	quotas, err := admin(t).AlterClientQuotas(t.Context(), []kadm.AlterClientQuotaEntry{{
		Entity: kadm.ClientQuotaEntity{{Type: "user", Name: new(user)}},
		Ops:    []kadm.AlterClientQuotaOp{{Key: "producer_byte_rate", Value: 10_000}},
	}})
	require.NoError(t, err)
	logins, err := admin(t).AlterUserSCRAMs(t.Context(), nil, []kadm.UpsertSCRAM{{User: user, Mechanism: kadm.ScramSha256, Iterations: 4096, Password: password}})
	require.NoError(t, errors.Join(err, quotas[0].Err, logins.Error()))
	topic := broker.CreateTopic(t, 1, nil) // the broker applies changes in order, so the quota now holds
	var log bytes.Buffer
	sink := newSink(t, kafka.Config{
		Brokers: []string{broker.saslAddr}, SASLMechanism: "scram-sha-256", Logger: slog.New(slog.NewTextHandler(&log, nil)),
		Credentials: func() (string, string, error) { return user, password, nil },
	})

	// The broker averages over ten seconds, so this earns a pause of about eight.
	batch := messages(topic, 2, 1)
	batch[0].Body = noise(180_000)
	requireAll(t, sinks.Confirmed, "", publish(t, sink, batch[:1]))
	requireAll(t, sinks.PushedBack, "quota", publishWithin(t, 2*time.Second, sink, batch[1:]))
	require.NoError(t, sink.Ready(t.Context()))
	requireAll(t, sinks.Confirmed, "", publish(t, sink, batch[1:]))
	requireStored(t, topic, batch)
	require.Contains(t, log.String(), "throttles")
}
