package kafka_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func TestConformance(t *testing.T) {
	needBroker(t)
	sinktest.Run(t, sinktest.Harness{
		Tombstones: true, Refuses: true, Networked: true,
		Invalid: map[string]func(*sinks.Message){
			"over the relay's limit":        func(m *sinks.Message) { m.Body = text(17 << 20) },
			"over the topic's limit":        func(m *sinks.Message) { m.Body = text(600_000) },
			"header over the topic's limit": func(m *sinks.Message) { m.Headers = []sinks.Header{{Name: "h", Value: string(text(600_000))}} },
			"illegal topic":                 func(m *sinks.Message) { m.Topic = "orders/new" },
		},
		New: func(t *testing.T) sinktest.Fixture {
			topic := broker.CreateTopic(t, 3, map[string]string{"max.message.bytes": "500000"})
			consumer := newClient(t, broker.Brokers(), kgo.ConsumeTopics(topic))
			return sinktest.Fixture{
				Sink:  newSink(t, kafka.Config{Brokers: []string{broker.proxy.Addr()}, Compression: "none"}),
				Topic: topic, RefusedTopic: "missing", Link: broker.proxy,
				Receive: func(ctx context.Context) (arrived []sinks.Message, err error) {
					fetches := consumer.PollFetches(ctx)
					fetches.EachRecord(func(r *kgo.Record) { arrived = append(arrived, decode(r)) })
					return arrived, fetches.Err()
				},
			}
		},
	})
}

func TestReadyNoticesALostClusterWhileIdle(t *testing.T) {
	needBroker(t)
	topic := broker.CreateTopic(t, 1, nil)
	sink := newSink(t, kafka.Config{Brokers: []string{broker.proxy.Addr()}})
	require.NoError(t, sink.Ready(t.Context()))
	requireAll(t, sinks.Confirmed, "", publish(t, sink, messages(topic, 1, 1)))

	broker.proxy.Refuse(true)
	defer broker.proxy.Refuse(false)
	require.Eventually(t, func() bool { return sink.Ready(t.Context()) != nil }, deadline, 50*time.Millisecond)
	requireAll(t, sinks.Unknown, "Kafka", publish(t, sink, messages(topic, 5, 5)))

	broker.proxy.Refuse(false)
	require.NoError(t, sink.Ready(t.Context()))
	requireAll(t, sinks.Confirmed, "", publish(t, sink, messages(topic, 5, 5)))
}

func TestPublishingOutlivesTheOnlyListedBroker(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 1, nil)
	listed := testenv.NewProxy(t, broker.Addr()) // the broker advertises its own address
	sink := newSink(t, kafka.Config{Brokers: []string{listed.Addr()}})
	require.NoError(t, sink.Ready(t.Context()))

	listed.Refuse(true)
	batch := messages(topic, 5, 5)
	requireAll(t, sinks.Confirmed, "", publish(t, sink, batch))
	requireStored(t, topic, batch)

	// A call that gets its turn and runs out of time makes Ready start a new client.
	late, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	for range 20 {
		requireAll(t, sinks.Unknown, "deadline", sink.Publish(late, messages(topic, 1, 1)))
	}
	require.NoError(t, sink.Ready(t.Context()))
}

func TestRecordFormat(t *testing.T) {
	t.Parallel()
	needBroker(t)
	for codec, name := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
		topic := broker.CreateTopic(t, 1, map[string]string{"retention.ms": "3600000"})
		m := messages(topic, 1, 1)[0]
		m.Body, m.Type, m.CreatedAt = text(1000), "column", time.Now().Add(-48*time.Hour)
		m.Headers = []sinks.Header{{Name: "type", Value: "writer"}, {Name: "content-type", Value: "text/plain"}}
		before := time.Now().Truncate(time.Millisecond)
		requireAll(t, sinks.Confirmed, "", publish(t, newSink(t, kafka.Config{Compression: name}), []sinks.Message{m}))

		r := stored(t, broker.Brokers(), topic)[0]
		require.Equal(t, m.Body, r.Value)
		require.Equal(t, []kgo.RecordHeader{
			{Key: "id", Value: []byte(m.ID)}, {Key: "type", Value: []byte("column")}, {Key: "content-type", Value: []byte("text/plain")},
		}, r.Headers)
		require.WithinRange(t, r.Timestamp, before, time.Now(), "retention goes by this, so it must be the publish time")
		require.EqualValues(t, codec, r.Attrs.CompressionType())
		require.GreaterOrEqual(t, r.ProducerID, int64(0))
	}
}

func TestKeysLandWhereTheJavaClientPutsThem(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 7, nil)
	batch := messages(topic, 1000, 1000)
	batch[0].Key, batch[1].Key = "", "клиент 🙂"
	requireAll(t, sinks.Confirmed, "", publish(t, newSink(t, kafka.Config{}), batch))

	var keys, partitions strings.Builder
	records := stored(t, broker.Brokers(), topic)
	require.Len(t, records, len(batch))
	for _, r := range records {
		fmt.Fprintf(&keys, "%s\n", r.Key)
		fmt.Fprintln(&partitions, r.Partition)
	}
	file := filepath.Join(t.TempDir(), "keys")
	require.NoError(t, os.WriteFile(file, []byte(keys.String()), 0o600))
	java, err := exec.CommandContext(t.Context(), "java", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData",
		"-cp", broker.ClassPath(), "testdata/Partitions.java", file, "7").Output()
	require.NoError(t, err)
	require.Equal(t, string(java), partitions.String())
}

func TestMissingTopicResumesEachTimeItIsCreated(t *testing.T) {
	t.Parallel()
	needBroker(t)
	sink, good, name := newSink(t, kafka.Config{}), broker.CreateTopic(t, 1, nil), uuid.NewString()
	for _, partitions := range []int32{3, 2} {
		results := publish(t, sink, slices.Concat(messages(name, 1000, 10), messages(good, 5, 5)))
		requireAll(t, sinks.Confirmed, "", results[1000:])
		results = publishUntil(t, sink, messages(name, 1000, 10), sinks.Refused)
		requireAll(t, sinks.Refused, "UNKNOWN_TOPIC", results)
		require.ErrorIs(t, results[0].Err, sinks.ErrNoRoute)

		require.NoError(t, broker.AddTopic(t.Context(), name, partitions, nil))
		batch := messages(name, 50, 10)
		publishUntil(t, sink, batch, sinks.Confirmed)
		requireStored(t, name, batch)
		_, err := admin(t).DeleteTopic(t.Context(), name)
		require.NoError(t, err)
	}
}

func TestCreateTopics(t *testing.T) {
	t.Parallel()
	needBroker(t)
	batch := messages(uuid.NewString(), 3, 1)
	publishUntil(t, newSink(t, kafka.Config{CreateTopics: true}), batch, sinks.Confirmed)
	requireStored(t, batch[0].Topic, batch)
}

func TestSmallTopicLimit(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 1, map[string]string{"max.message.bytes": "2000"})
	sink := newSink(t, kafka.Config{Compression: "none"})
	batch := messages(topic, 1000, 10)
	requireAll(t, sinks.Confirmed, "", publish(t, sink, batch))

	oversize := messages(topic, 1000, 1000)
	for i := range oversize {
		oversize[i].Body = text(3000 - i)
	}
	requireAll(t, sinks.Invalid, "max.message.bytes is 2000", publish(t, sink, oversize))
	requireStored(t, topic, batch)
}

func TestCompactedTopicChargesOnlyKeylessRecords(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 1, map[string]string{"cleanup.policy": "compact"})
	batch := messages(topic, 1000, 1000)
	for i := 50; i < 950; i++ {
		batch[i].HasKey = false
	}
	results := publish(t, newSink(t, kafka.Config{}), batch)
	requireAll(t, sinks.Invalid, "without key", results[50:950])
	requireAll(t, sinks.Confirmed, "", slices.Concat(results[:50], results[950:]))
	requireStored(t, topic, slices.Concat(batch[:50], batch[950:]))
}

func TestNewRejectsBadSettings(t *testing.T) {
	brokers := []string{"127.0.0.1:9092"}
	for reason, cfg := range map[string]kafka.Config{
		"no brokers":        {},
		"host:port":         {Brokers: []string{"kafka://relay:" + password + "@127.0.0.1"}},
		"brotli":            {Brokers: brokers, Compression: "brotli"},
		"negative":          {Brokers: brokers, MaxMessageBytes: -1},
		"needs credentials": {Brokers: brokers, SASLMechanism: "plain"},
		"gssapi":            {Brokers: brokers, SASLMechanism: "gssapi", Credentials: login(password)},
	} {
		_, err := kafka.New(cfg)
		require.ErrorContains(t, err, reason)
		require.NotContains(t, err.Error(), password)
	}
}
