package kafka_test

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

func TestAllocationsDoNotFollowTheMessages(t *testing.T) {
	needBroker(t)
	topic, sink := broker.CreateTopic(t, 12, nil), newSink(t, kafka.Config{})
	for _, count := range []int{4, 1000} {
		batch := messages(topic, count, count)
		requireAll(t, sinks.Confirmed, "", publish(t, sink, batch))
		allocations := testing.AllocsPerRun(20, func() { publish(t, sink, batch) })
		t.Logf("%d messages take %.0f allocations", count, allocations)
		require.Less(t, allocations, 150.0)
	}
}

func TestCallsToOnePartitionAreInFlightTogether(t *testing.T) {
	t.Parallel()
	const count = 8
	cluster, sink := fakeCluster(t, nil)
	var arrived atomic.Int32
	together := make(chan struct{})
	cluster.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
		if arrived.Add(1) == count {
			close(together)
		}
		cluster.SleepControl(func() {
			select {
			case <-together:
			case <-t.Context().Done():
			}
		})
		return nil, nil, false
	})
	var calls sync.WaitGroup
	for _, m := range messages("stock", count, count) {
		calls.Go(func() { assert.NoError(t, publish(t, sink, []sinks.Message{m})[0].Err) })
	}
	calls.Wait()
	require.EqualValues(t, count, arrived.Load(), "a call was tried again")
}
