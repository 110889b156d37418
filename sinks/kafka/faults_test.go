package kafka_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

// These tests use kfake, because a real broker gives no error on demand.

var produce = []kmsg.Key{kmsg.Produce}

func fakeCluster(t *testing.T, log *slog.Logger) (*kfake.Cluster, *kafka.Sink) {
	t.Helper()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(3))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	require.NoError(t, cluster.CreateTopic("orders", 2, map[string]string{"max.message.bytes": "1000"}))
	require.NoError(t, cluster.CreateTopic("stock", 1, nil))
	return cluster, newSink(t, kafka.Config{Brokers: cluster.ListenAddrs(), Compression: "none", Logger: log})
}

func TestPipelinedKeysKeepTheirOrderUnderFaults(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, slog.New(slog.DiscardHandler))
	random := rand.New(rand.NewPCG(1, 2))
	var faults []*kfake.FaultHandle
	for _, err := range []*kerr.Error{
		kerr.RequestTimedOut, // written all the same
		kerr.NotLeaderForPartition, kerr.NotEnoughReplicas, kerr.TopicAuthorizationFailed,
		kerr.InvalidRecord, kerr.OutOfOrderSequenceNumber, kerr.UnknownProducerID,
	} {
		faults = append(faults, cluster.Fault(kfake.Fault{
			Keys: produce, Topic: "orders", Partitions: []int32{0, 1}, Err: err, Count: 15,
			When: func(kmsg.Request) bool { return random.IntN(25) == 0 },
		}))
	}

	want, got := map[string][]string{}, map[string][]string{}
	var calls sync.WaitGroup
	for worker := range 4 {
		pending := messages("orders", 500, 5)
		for i := range pending {
			m := &pending[i]
			m.Key = fmt.Sprint(worker, m.Key)
			want[m.Key] = append(want[m.Key], m.ID)
		}
		calls.Go(func() {
			// As the relay does: a key starts again from its first failure.
			for tries := 0; len(pending) > 0 && tries < 100_000; tries++ {
				batch := pending[:min(len(pending), 100)]
				var again []sinks.Message
				failed := map[string]bool{}
				for i, r := range publish(t, sink, batch) {
					if key := batch[i].Key; failed[key] || r.Outcome != sinks.Confirmed {
						failed[key], again = true, append(again, batch[i])
					}
				}
				pending = slices.Concat(again, pending[len(batch):])
				if tries%3 == 0 {
					cluster.ShufflePartitionLeaders()
				}
			}
		})
	}
	calls.Wait()

	for _, r := range stored(t, cluster.ListenAddrs(), "orders") {
		if m := decode(r); !slices.Contains(got[m.Key], m.ID) {
			got[m.Key] = append(got[m.Key], m.ID)
		}
	}
	require.Equal(t, want, got)
	for _, fault := range faults {
		require.Positive(t, fault.Hits())
	}
}

func TestRetryAfterATimeoutIsNotWrittenTwice(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, nil)
	fault := cluster.Fault(kfake.Fault{Keys: produce, Topic: "stock", Err: kerr.RequestTimedOut})
	requireAll(t, sinks.Confirmed, "", publish(t, sink, messages("stock", 5, 1)))
	require.Equal(t, 1, fault.Hits())
	require.Len(t, stored(t, cluster.ListenAddrs(), "stock"), 5)
}

func TestStalledPartitionIsPushedBack(t *testing.T) {
	t.Parallel()
	for _, code := range []*kerr.Error{kerr.NotEnoughReplicas, kerr.RequestTimedOut} {
		t.Run(code.Message, func(t *testing.T) {
			t.Parallel()
			cluster, sink := fakeCluster(t, nil)
			fault := cluster.Fault(kfake.Fault{Keys: produce, Topic: "stock", Err: code, Count: -1})
			results := publishWithin(t, 8*time.Second, sink, slices.Concat(messages("stock", 5, 1), messages("orders", 50, 10)))
			requireAll(t, sinks.PushedBack, code.Message, results[:5])
			requireAll(t, sinks.Confirmed, "", results[5:])

			fault.Remove()
			requireAll(t, sinks.PushedBack, code.Message, publish(t, sink, messages("stock", 5, 1)))
			require.NoError(t, sink.Ready(t.Context()))

			// Reusing the sequence numbers of the batch that timed out would get
			// one of these confirmed but not written.
			var confirmed, arrived []string
			for range 4 {
				batch := messages("stock", 5, 1)
				publishUntil(t, sink, batch, sinks.Confirmed)
				confirmed = append(confirmed, batch[0].ID)
			}
			for _, r := range stored(t, cluster.ListenAddrs(), "stock") {
				arrived = append(arrived, decode(r).ID)
			}
			require.Subset(t, arrived, confirmed)
		})
	}
}

func TestSequenceGapIsLogged(t *testing.T) {
	t.Parallel()
	var log bytes.Buffer
	cluster, sink := fakeCluster(t, slog.New(slog.NewTextHandler(&log, nil)))
	cluster.Fault(kfake.Fault{Keys: produce, Topic: "stock", Err: kerr.OutOfOrderSequenceNumber})
	requireAll(t, sinks.Confirmed, "", publish(t, sink, messages("stock", 5, 1)))
	require.Contains(t, log.String(), "may have lost messages")
}

func TestOneSilentBrokerPushesBackOnlyItsPartitions(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, nil)
	require.NoError(t, errors.Join(cluster.MoveTopicPartition("stock", 0, 0),
		cluster.MoveTopicPartition("orders", 0, 1), cluster.MoveTopicPartition("orders", 1, 2)))
	cluster.Control(func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		return nil, nil, cluster.CurrentNode() == 0 // takes the request and never answers
	})
	require.NoError(t, sink.Ready(t.Context()))
	results := publishWithin(t, 8*time.Second, sink, slices.Concat(messages("stock", 5, 1), messages("orders", 50, 10)))
	requireAll(t, sinks.PushedBack, "no answer from broker 0", results[:5])
	requireAll(t, sinks.Confirmed, "", results[5:])
}

// The relay's shortest claim timeout leaves a call half a second. Were the stall
// reported as Unknown, its rows would stay at the front and starve the others.
func TestASilentSeedBrokerIsPushedBackWithinAShortDeadline(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, nil)
	require.NoError(t, cluster.MoveTopicPartition("stock", 0, 0))
	cluster.Control(func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		return nil, nil, cluster.CurrentNode() == 0
	})
	// A busy machine can spoil a try, but cannot make one succeed.
	for start := time.Now(); ; {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		results := sink.Publish(ctx, messages("stock", 5, 1))
		cancel()
		if results[0].Outcome != sinks.Unknown || time.Since(start) > deadline {
			requireAll(t, sinks.PushedBack, "no answer from broker 0", results)
			return
		}
	}
}

func TestUnnamedCulpritIsFoundAndHoldsItsKey(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, nil)
	batch := messages("stock", 100, 10)
	batch[42].Body = []byte("poison")
	cluster.Fault(kfake.Fault{Keys: produce, Topic: "stock", Err: kerr.InvalidRecord, Count: -1, When: func(req kmsg.Request) bool {
		request, ok := req.(*kmsg.ProduceRequest)
		return ok && bytes.Contains(request.Topics[0].Partitions[0].Records, batch[42].Body)
	}})
	results := publish(t, sink, batch)

	var want, got []string
	for i, m := range batch {
		switch {
		case i == 42:
			requireAll(t, sinks.Invalid, "INVALID_RECORD", results[i:i+1])
		case i > 42 && m.Key == batch[42].Key:
			requireAll(t, sinks.PushedBack, "earlier message", results[i:i+1])
		default:
			requireAll(t, sinks.Confirmed, "", results[i:i+1])
			want = append(want, m.ID)
		}
	}
	for _, r := range stored(t, cluster.ListenAddrs(), "stock") {
		got = append(got, decode(r).ID)
	}
	require.Equal(t, want, got)
}
