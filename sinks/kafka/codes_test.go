package kafka_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

var unheardOf = &kerr.Error{Code: 9999, Message: "9999"}

// everyCode returns Kafka's errors, and one from the future.
func everyCode() []*kerr.Error {
	codes := []*kerr.Error{kerr.UnknownServerError, unheardOf}
	for n := int16(1); n < 1000; n++ {
		if code := kerr.TypedErrorForCode(n); code.Code == n {
			codes = append(codes, code)
		}
	}
	return codes
}

// requireOutcomes has kfake answer one kind of request with each code in turn,
// for a topic of its own. A code that is not listed goes by Kafka's retriable flag.
func requireOutcomes(t *testing.T, request kmsg.Key, listed map[*kerr.Error]sinks.Outcome) {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
	require.NoError(t, err)
	defer cluster.Close()
	var calls sync.WaitGroup
	defer calls.Wait()
	for i, code := range everyCode() {
		topic := fmt.Sprint("topic-", i)
		want, ok := listed[code]
		if !ok {
			want = map[bool]sinks.Outcome{true: sinks.PushedBack, false: sinks.Refused}[code.Retriable]
		}
		require.NoError(t, cluster.CreateTopic(topic, 1, nil))
		cluster.Fault(kfake.Fault{Keys: []kmsg.Key{request}, Topic: topic, Err: code, Count: -1})
		sink := newSink(t, kafka.Config{Brokers: cluster.ListenAddrs(), Logger: slog.New(slog.DiscardHandler)})
		calls.Go(func() {
			for _, r := range publishWithin(t, 6*time.Second, sink, messages(topic, 3, 3)) {
				if assert.Equal(t, want.String(), r.Outcome.String(), "%s: %v", code.Message, r.Err) && want != sinks.Confirmed {
					assert.ErrorContains(t, r.Err, code.Message)
				}
			}
		})
	}
}

func TestEveryAnswerToAProduceEndsSomewhere(t *testing.T) {
	t.Parallel()
	requireOutcomes(t, kmsg.Produce, map[*kerr.Error]sinks.Outcome{
		kerr.DuplicateSequenceNumber: sinks.Confirmed,

		kerr.MessageTooLarge: sinks.Invalid, kerr.RecordListTooLarge: sinks.Invalid,
		kerr.InvalidRecord: sinks.Invalid, kerr.InvalidTopicException: sinks.Invalid,
		kerr.CorruptMessage: sinks.Refused,

		kerr.ClusterAuthorizationFailed: sinks.Unknown, kerr.SaslAuthenticationFailed: sinks.Unknown,

		kerr.PolicyViolation: sinks.PushedBack, kerr.InvalidRequiredAcks: sinks.PushedBack, kerr.UnsupportedVersion: sinks.PushedBack,
		kerr.OutOfOrderSequenceNumber: sinks.PushedBack, kerr.UnknownProducerID: sinks.PushedBack, kerr.ProducerFenced: sinks.PushedBack,
		kerr.InvalidProducerEpoch: sinks.PushedBack, kerr.InvalidProducerIDMapping: sinks.PushedBack,
	})
}

func TestEveryAnswerAboutATopicEndsSomewhere(t *testing.T) {
	t.Parallel()
	requireOutcomes(t, kmsg.Metadata, map[*kerr.Error]sinks.Outcome{
		kerr.InvalidTopicException:   sinks.Invalid,
		kerr.UnknownTopicOrPartition: sinks.Refused,

		kerr.ClusterAuthorizationFailed: sinks.PushedBack, kerr.SaslAuthenticationFailed: sinks.PushedBack,
		kerr.PolicyViolation: sinks.PushedBack, kerr.InvalidRequiredAcks: sinks.PushedBack, kerr.UnsupportedVersion: sinks.PushedBack,
	})
}

func TestARefusedProducerIDChargesNoMessage(t *testing.T) {
	t.Parallel()
	for _, code := range []*kerr.Error{kerr.ClusterAuthorizationFailed, kerr.PolicyViolation, unheardOf} {
		cluster, sink := fakeCluster(t, nil)
		fault := cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.InitProducerID}, Err: code, Count: -1})
		requireAll(t, sinks.Unknown, code.Message, publish(t, sink, messages("stock", 3, 3)))
		fault.Remove()
		requireAll(t, sinks.Confirmed, "", publish(t, sink, messages("stock", 3, 3)))
	}
}

func TestATimestampThatTheTopicRefusesCostsAnAttempt(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 1, map[string]string{"message.timestamp.before.max.ms": "0"})
	// A record is in time if it arrives within the millisecond.
	sink := newSink(t, kafka.Config{})
	for range 20 {
		if results := publish(t, sink, messages(topic, 1000, 1000)); results[0].Outcome != sinks.Confirmed {
			requireAll(t, sinks.Refused, "INVALID_TIMESTAMP", results)
			return
		}
	}
	t.Fatal("the topic took every batch")
}

func TestAnUnknownCodeChargesOnlyItsMessage(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, nil)
	batch := messages("stock", 20, 20)
	batch[7].Body = []byte("poison")
	cluster.Fault(kfake.Fault{Keys: produce, Topic: "stock", Err: unheardOf, Count: -1, When: func(req kmsg.Request) bool {
		request, ok := req.(*kmsg.ProduceRequest)
		return ok && bytes.Contains(request.Topics[0].Partitions[0].Records, batch[7].Body)
	}})
	results := publish(t, sink, batch)
	requireAll(t, sinks.Refused, "9999", results[7:8])
	requireAll(t, sinks.Confirmed, "", slices.Concat(results[:7], results[8:]))
	require.Len(t, stored(t, cluster.ListenAddrs(), "stock"), 19)
}

func TestAPassingServerErrorCostsNothing(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, nil)
	cluster.Fault(kfake.Fault{Keys: produce, Topic: "stock", Err: kerr.UnknownServerError})
	requireAll(t, sinks.Confirmed, "", publish(t, sink, messages("stock", 1, 1)))
}

// Until a dead follower leaves the ISR, the leader writes a batch and times out.
// Meanwhile another partition is given up, and a third wants a new epoch.
func TestABatchInDoubtIsWaitedOutUnderOneSequence(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, slog.New(slog.DiscardHandler))
	require.NoError(t, cluster.CreateTopic("fenced", 1, nil))
	shrinks := time.Now().Add(5 * time.Second)
	cluster.Fault(
		kfake.Fault{Keys: produce, Topic: "stock", Err: kerr.RequestTimedOut, Count: -1, When: func(kmsg.Request) bool { return time.Now().Before(shrinks) }},
		kfake.Fault{Keys: produce, Topic: "orders", Err: kerr.NotEnoughReplicas, Count: -1},
		kfake.Fault{Keys: produce, Topic: "fenced", Err: kerr.UnknownProducerID},
	)
	results := publish(t, sink, slices.Concat(messages("stock", 5, 1), messages("fenced", 5, 1), messages("orders", 5, 1)))
	requireAll(t, sinks.Confirmed, "", results[:10])
	requireAll(t, sinks.PushedBack, "NOT_ENOUGH_REPLICAS", results[10:])
	require.Len(t, stored(t, cluster.ListenAddrs(), "stock"), 5)
	require.Len(t, stored(t, cluster.ListenAddrs(), "fenced"), 5)
}

func TestAtMostOnceIsNotSentAgainUnderAnotherSequence(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeCluster(t, nil)
	cluster.Fault(
		kfake.Fault{Keys: produce, Topic: "stock", Err: kerr.RequestTimedOut}, // written all the same
		kfake.Fault{Keys: produce, Topic: "stock", Err: kerr.UnknownProducerID},
	)
	batch := messages("stock", 5, 5)
	for i := range batch {
		batch[i].AtMostOnce = true
	}
	results := publish(t, sink, batch)
	require.Len(t, stored(t, cluster.ListenAddrs(), "stock"), 5)
	requireAll(t, sinks.PushedBack, "may have arrived", results)
}
