package consumers

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/kafka"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// only is for publishing to one of the topics.
func (k *topics) only(i int) *topics {
	one := *k
	one.names = k.names[i : i+1]
	return &one
}

const markerKey = "y" // not among keys

// awaitRounds sends markers through the second topic, one after another. Each
// shows a fetch and a commit, in which the first topic's backlog did not move.
func (k *topics) awaitRounds(backlog int) {
	for i := range 3 {
		k.only(1).publish(keyed(fmt.Sprint(markerKey, i))...)
		awaitBacklog(k.t, k, backlog)
	}
}

func TestKafkaCommitsNothingPastASlowRecord(t *testing.T) {
	t.Parallel()
	for name, instance := range map[string]string{"restart": "first", "rebalance": ""} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newTopics(t, 2, 1)
			r := newRig(t, k)
			r.spec.Instance = instance
			k.only(0).publish(keyed("a0", "b1", "c2")...)
			p := r.start(script{"b1": hang})
			r.awaitCount("effects", 2)
			awaitBacklog(t, k, 2)
			k.awaitRounds(2)
			r.exec(`DELETE FROM effects WHERE key = '` + markerKey + `'`)
			require.NoError(t, p.Kill())
			awaitBacklog(t, k, 2)

			r.start(nil)
			r.finish()
			assert.ElementsMatch(t, []string{"a0", "b1", "c2"}, r.effects())
			assert.Equal(t, 1, r.count("effects WHERE id = 'b1' AND redelivered"))
		})
	}
}

func TestKafkaHandsOverAPartitionWithARetryingRecord(t *testing.T) {
	t.Parallel()
	k := newTopics(t, 2, 1)
	r := newRig(t, k)
	r.spec.Instance, r.spec.MaxAttempts = "", 1000
	k.publish(keyed("a1", "b1", "c1", "d1", "a2", "b2")...)
	first := r.start(script{"a1": panicAlways, "b1": panicAlways})
	r.awaitCount("effects", 2)
	r.start(nil)
	r.awaitCount("effects", 4)
	awaitBacklog(t, k, 3)
	r.stop(first)
	r.finish()
	assert.Equal(t, []string{"a1", "a2", "b1", "b2", "c1", "d1"}, column[string](r, `SELECT id FROM effects ORDER BY key, seq`))
}

func TestKafkaRebalancesWhileTheDatabaseIsDown(t *testing.T) {
	t.Parallel()
	k := newTopics(t, 1, 4)
	r := newRig(t, k)
	r.spec.Instance = ""
	var database *testenv.Proxy
	r.spec.Database, database = throughProxy(t, r.spec.Database)
	database.Refuse(true)
	k.publish(rounds(0, 50)...)
	first := r.start(nil)
	r.awaitLog(first, "consuming from")
	time.Sleep(700 * time.Millisecond) // for it to fetch records, and begin to retry them
	r.awaitLog(r.start(nil), "consuming from")
	awaitBacklog(t, k, 50*len(keys))

	database.Refuse(false)
	r.awaitCount("effects", 1)
	r.stop(first)
	r.finishInOrder(50)
}

func TestKafkaWindowIsBoundedInRecords(t *testing.T) {
	t.Parallel()
	const window, total = 1000, 250 * len(keys)
	k := newTopics(t, 2, 1)
	k.only(0).publish(append(keyed("z0"), rounds(0, 250)...)...)
	var others, flagged atomic.Int64
	release := make(chan struct{})
	inBackground(t, func(ctx context.Context) error {
		return k.spec().consume(ctx, processor(func(ctx context.Context, m inbox.Message) error {
			if m.Key == markerKey {
				return nil
			}
			if m.Redelivered {
				flagged.Add(1)
			}
			if m.ID == "z0" {
				return waitFor(ctx, release)
			}
			others.Add(1)
			return nil
		}))
	})
	await(t, "a full window", func() bool { return others.Load() >= window-1 })
	k.awaitRounds(total + 1)
	assert.EqualValues(t, window-1, others.Load())
	close(release)
	awaitBacklog(t, k, 0)
	k.only(0).publish(keyed("a-last")...)
	awaitBacklog(t, k, 0)
	assert.EqualValues(t, total+1, others.Load())
	assert.EqualValues(t, window, flagged.Load())
}

func waitFor(ctx context.Context, release <-chan struct{}) error {
	select {
	case <-release:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestKafkaWindowIsBoundedInBytes(t *testing.T) {
	t.Parallel()
	k := newTopics(t, 2, 1)
	k.client = k.newClient(kgo.ProducerBatchCompression(kgo.NoCompression()))
	for i := range 20 {
		k.only(0).publish(inbox.Message{ID: fmt.Sprint(i), Key: fmt.Sprint(i), Body: make([]byte, 900<<10)})
	}
	var started atomic.Int64
	release := make(chan struct{})
	inBackground(t, func(ctx context.Context) error {
		return k.spec().consume(ctx, processor(func(ctx context.Context, m inbox.Message) error {
			if m.Key == markerKey {
				return nil
			}
			started.Add(1)
			return waitFor(ctx, release)
		}))
	})
	await(t, "8 MiB", func() bool { return started.Load() >= 10 })
	k.awaitRounds(20)
	assert.EqualValues(t, 10, started.Load())
	close(release)
	awaitBacklog(t, k, 0)
	assert.EqualValues(t, 20, started.Load())
}

func TestKafkaTakesAnyHeaderAndOnlyCommittedRecords(t *testing.T) {
	t.Parallel()
	k := newTopics(t, 1, 1)
	producer := k.newClient(kgo.TransactionalID(k.names[0]), kgo.DefaultProduceTopic(k.names[0]))
	send := func(end kgo.TransactionEndTry, record *kgo.Record) {
		require.NoError(t, producer.BeginTransaction())
		require.NoError(t, producer.ProduceSync(t.Context(), record).FirstErr())
		require.NoError(t, producer.EndTransaction(t.Context(), end))
	}
	send(kgo.TryAbort, kgo.KeyStringRecord("order-1", "aborted"))
	send(kgo.TryCommit, &kgo.Record{Key: []byte("order-1"), Headers: []kgo.RecordHeader{
		{Key: "id", Value: []byte("m1")}, {Key: "type", Value: []byte("paid")}, {Key: "content-type", Value: []byte("text/plain")},
		{Key: "twice", Value: []byte("1")}, {Key: "twice", Value: []byte("2")},
		{Key: "nil"}, {Key: "empty", Value: []byte{}}, {Key: "bytes", Value: []byte{0, 255}},
	}})
	messages := collect(t, k.spec())
	assert.Equal(t, inbox.Message{ID: "m1", Topic: k.names[0], Key: "order-1", Type: "paid", ContentType: "text/plain", Redelivered: true,
		Headers: map[string]string{"id": "m1", "type": "paid", "content-type": "text/plain", "twice": "2", "empty": "", "bytes": "\x00\xff"},
	}, receive(t, messages))
	awaitBacklog(t, k, 0)

	k.publish(keyed("a1")...)
	later := receive(t, messages)
	assert.Equal(t, "a1", later.ID)
	assert.False(t, later.Redelivered, "it was written after the assignment")
}

func TestKafkaRefusesABadConfig(t *testing.T) {
	brokers, names := []string{"127.0.0.1:1"}, []string{"orders"}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for want, config := range map[string]kafka.Config{
		"Config.Brokers": {Brokers: []string{"user:hunter2@127.0.0.1:1"}, Topics: names, Group: "g"},
		"Config.Topics":  {Brokers: brokers, Group: "g"},
		"Config.Group":   {Brokers: brokers, Topics: names},
		"autocommit":     {Brokers: brokers, Topics: names, Group: "g", Options: []kgo.Opt{kgo.GreedyAutoCommit()}},
	} {
		err := kafka.Consume(ended, config, processor(nil))
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
