package consumers

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/kafka"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// watched is a Kafka consumer in this process.
type watched struct {
	t   *testing.T
	ids chan string

	mu  sync.Mutex
	log bytes.Buffer
}

func watch(k *topics, options ...kgo.Opt) *watched {
	w := &watched{t: k.t, ids: make(chan string, 100)}
	config := kafka.Config{
		Brokers: k.brokers, Topics: k.names, Group: k.names[0], Logger: slog.New(slog.NewTextHandler(w, nil)),
		Options: append(options, kgo.MetadataMinAge(250*time.Millisecond), kgo.HeartbeatInterval(200*time.Millisecond)),
	}
	inBackground(k.t, func(ctx context.Context) error {
		return kafka.Consume(ctx, config, processor(func(ctx context.Context, m inbox.Message) error {
			select {
			case w.ids <- m.ID:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}))
	})
	return w
}

func (w *watched) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.log.Write(line)
}

func (w *watched) awaitLog(text string) {
	w.t.Helper()
	await(w.t, "the log to say "+text, func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		return strings.Contains(w.log.String(), text)
	})
}

func (w *watched) expect(ids ...string) {
	w.t.Helper()
	for _, id := range ids {
		assert.Equal(w.t, id, receive(w.t, w.ids))
	}
}

func TestKafkaGoesOnWithARecreatedTopic(t *testing.T) {
	t.Parallel()
	for name, old := range map[string][]string{"that was empty": nil, "that had records": {"a1", "a2"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newTopics(t, 1, 1)
			w := watch(k)
			w.awaitLog("consuming from")
			k.publish(keyed(old...)...)
			w.expect(old...)

			_, err := kadm.NewClient(k.client).DeleteTopic(t.Context(), k.names[0])
			require.NoError(t, err)
			require.NoError(t, testenv.SharedKafka(t).AddTopic(t.Context(), k.names[0], 1, nil))
			k.client = k.newClient()
			k.publish(keyed("a3", "a4", "a5")...)
			w.expect("a3", "a4", "a5")
			awaitBacklog(t, k, 0)
		})
	}
}

func TestKafkaNamesAMissingTopicAndWaitsForIt(t *testing.T) {
	t.Parallel()
	k := newTopics(t, 1, 1)
	k.names[0] += ".later"
	w := watch(k)
	w.awaitLog("topic=" + k.names[0])
	w.awaitLog("UNKNOWN_TOPIC_OR_PARTITION")
	require.NoError(t, testenv.SharedKafka(t).AddTopic(t.Context(), k.names[0], 1, nil))
	k.publish(keyed("a1")...)
	w.expect("a1")
}

func TestKafkaNamesEachBatchThatIsTooLargeAndTheRemedy(t *testing.T) {
	t.Parallel()
	k := newTopics(t, 3, 1)
	k.publish(keyed("a1", "a1", "a1")...)
	large := inbox.Message{ID: "large", Key: "a", Body: make([]byte, 100_000)}
	k.publish(large, large)
	w := watch(k, kgo.MaxDecompressBatchBytes(50_000))
	w.expect("a1", "a1", "a1")
	for _, topic := range k.names[:2] {
		w.awaitLog("topic=" + topic + " partition=0 offset=1 ")
		w.awaitLog("--topic " + topic + ":0 --reset-offsets --to-offset 2 ")
	}
	k.names = k.names[2:]
	k.publish(keyed("a2")...)
	w.expect("a2")
}

// This uses kfake, because a real broker gives no error on demand.
func TestKafkaReportsAndOutlivesEveryKindOfError(t *testing.T) {
	t.Parallel()
	unheardOf := &kerr.Error{Code: 9999, Message: "UNKNOWN_SERVER_ERROR"}
	for request, codes := range map[kmsg.Key][]*kerr.Error{
		kmsg.Metadata:    {kerr.TopicAuthorizationFailed, kerr.LeaderNotAvailable, unheardOf},
		kmsg.JoinGroup:   {kerr.GroupAuthorizationFailed, kerr.GroupMaxSizeReached, kerr.InvalidSessionTimeout, unheardOf},
		kmsg.OffsetFetch: {kerr.GroupAuthorizationFailed, kerr.TopicAuthorizationFailed, unheardOf},
		kmsg.ListOffsets: {kerr.TopicAuthorizationFailed, unheardOf},
		kmsg.Fetch: {
			kerr.TopicAuthorizationFailed, kerr.KafkaStorageError, kerr.CorruptMessage, kerr.NotLeaderForPartition,
			kerr.UnsupportedCompressionType, kerr.UnknownTopicOrPartition, kerr.UnknownTopicID, kerr.InconsistentTopicID, unheardOf,
		},
		kmsg.OffsetCommit: {kerr.GroupAuthorizationFailed, kerr.IllegalGeneration, kerr.UnknownTopicOrPartition, unheardOf},
	} {
		for _, code := range codes {
			t.Run(fmt.Sprint(request.Name(), " ", code.Message), func(t *testing.T) {
				t.Parallel()
				cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "orders"))
				require.NoError(t, err)
				t.Cleanup(cluster.Close)
				k := &topics{t: t, brokers: cluster.ListenAddrs(), names: []string{"orders"}}
				k.client = k.newClient()
				k.publish(keyed("a1")...)

				fault := cluster.Fault(kfake.Fault{Keys: []kmsg.Key{request}, Err: code, Count: -1})
				w := watch(k)
				w.awaitLog(code.Message)
				fault.Remove()
				w.expect("a1")
				awaitBacklog(t, k, 0)
			})
		}
	}
}
