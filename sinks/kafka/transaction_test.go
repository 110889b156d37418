package kafka_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func withTransactions(cfg kafka.Config) kafka.Config {
	cfg.TransactionalID, cfg.StateTopic = rand.Text(), "state-"+rand.Text()
	return cfg
}

func tryOpen(t *testing.T, sink sinks.Sink, name string) (transactional.Producer, string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	defer cancel()
	p, receipt, err := transactional.Of(sink)(ctx, name, deadline)
	return p, string(receipt), err
}

func open(t *testing.T, sink sinks.Sink, name string) (p transactional.Producer, receipt string) {
	t.Helper()
	p, receipt, err := tryOpen(t, sink, name)
	require.NoError(t, err)
	return p, receipt
}

// commit gives the indexes themselves as the receipt.
func commit(t *testing.T, p transactional.Producer, batch []sinks.Message) []sinks.Result {
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	defer cancel()
	return p.Commit(ctx, batch, func(indexes []int) []byte { return fmt.Append(nil, indexes) })
}

// committed reads up to the message, which must be the last of a topic with one partition.
func committed(t *testing.T, brokers []string, last sinks.Message) (records []*kgo.Record) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	defer cancel()
	client := newClient(t, brokers, kgo.ConsumeTopics(last.Topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	for len(records) == 0 || decode(records[len(records)-1]).ID != last.ID {
		fetches := client.PollFetches(ctx)
		require.NoError(t, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

func allow(t *testing.T, acls *kadm.ACLBuilder, operation kadm.ACLOperation) {
	t.Helper()
	_, err := admin(t).CreateACLs(t.Context(), acls.ResourcePatternType(kadm.ACLPatternPrefixed).Allow("User:relay").Operations(operation))
	require.NoError(t, err)
	broker.CreateTopic(t, 1, nil) // the broker applies changes in order, so the rule now holds
}

func asRelay() kafka.Config {
	return withTransactions(kafka.Config{Brokers: []string{broker.saslAddr}, SASLMechanism: "plain", Credentials: login(password)})
}

func TestANewProducerFencesTheLastAndGetsItsReceipt(t *testing.T) {
	t.Parallel()
	needBroker(t)
	cfg := withTransactions(kafka.Config{})
	sink, batch := newSink(t, cfg), messages(broker.CreateTopic(t, 1, nil), 4, 2)
	requireAll(t, sinks.Unknown, "has a transactional id", publish(t, sink, batch))

	first, receipt := open(t, sink, "shop")
	require.Empty(t, receipt)
	requireAll(t, sinks.Confirmed, "", commit(t, first, batch[:2]))
	_, receipt = open(t, sink, "another")
	require.Empty(t, receipt)
	second, receipt := open(t, newSink(t, cfg), "shop")
	require.Equal(t, "[0 1]", receipt)
	requireAll(t, sinks.Unknown, "transactional id", commit(t, first, batch[2:3]))
	require.True(t, first.Lost())

	batch[3].Body = nil
	batch[3].Properties = map[string]json.RawMessage{"key_base64": []byte(`"AP8="`), "timestamp": []byte(`"2020-01-02T03:04:05Z"`), "partition": []byte("0")}
	requireAll(t, sinks.Confirmed, "", commit(t, second, batch[3:]))
	records := committed(t, broker.Brokers(), batch[3])
	require.Len(t, records, 3)
	require.Equal(t, batch[0], decode(records[0]))
	require.Equal(t, []any{[]byte{0, 255}, []byte(nil), 2020}, []any{records[2].Key, records[2].Value, records[2].Timestamp.Year()})

	sinktest.Finds(t, sink, nil, loggedIn, `^ok transactions: .* have a coordinator`, `^ok transactions: .* may be read and written`, oneCopy)
}

func TestAnAddedPartitionCostsAProducerAndNoPushback(t *testing.T) {
	t.Parallel()
	needBroker(t)
	sink, batch := newSink(t, withTransactions(kafka.Config{})), messages(broker.CreateTopic(t, 1, nil), 2, 2)
	p, _ := open(t, sink, "shop")
	requireAll(t, sinks.Confirmed, "", commit(t, p, batch[:1]))
	_, err := admin(t).CreatePartitions(t.Context(), 1, batch[0].Topic)
	require.NoError(t, err)
	broker.CreateTopic(t, 1, nil) // the broker applies changes in order

	batch[1].Properties = map[string]json.RawMessage{"partition": []byte("1")}
	requireAll(t, sinks.Unknown, "has gained partitions", commit(t, p, batch[1:]))
	p, _ = open(t, sink, "shop")
	requireAll(t, sinks.Confirmed, "", commit(t, p, batch[1:]))
}

// It is not parallel, since it changes the broker's protocol for transactions.
func TestAForbiddenTopicIsRefusedAloneInATransaction(t *testing.T) {
	needBroker(t)
	for _, version := range []int16{1, 2} { // as before Kafka 4, and since
		req := kmsg.NewPtrUpdateFeaturesRequest()
		req.FeatureUpdates = []kmsg.UpdateFeaturesRequestFeatureUpdate{{Feature: "transaction.version", MaxVersionLevel: version, UpgradeType: 3 - int8(version)}}
		resp, err := req.RequestWith(t.Context(), newClient(t, broker.Brokers()))
		require.NoError(t, err)
		require.NoError(t, kerr.ErrorForCode(resp.ErrorCode))
		readOnly := broker.CreateTopic(t, 1, nil)
		_, err = admin(t).CreateACLs(t.Context(), kadm.NewACLs().Topics(readOnly).ResourcePatternType(kadm.ACLPatternLiteral).Allow("User:relay").Operations(kadm.OpRead))
		require.NoError(t, err)

		sink, good := newSink(t, asRelay()), messages(broker.CreateTopic(t, 1, nil), 2, 2)
		p, _ := open(t, sink, "shop")
		results := commit(t, p, slices.Concat(good[1:], messages(readOnly, 1, 1), good[:1]))
		requireAll(t, sinks.Refused, "TOPIC_AUTHORIZATION_FAILED", results[1:2])
		require.NotEqual(t, sinks.Confirmed, results[2].Outcome, "its key has failed in another topic")
		if version == 1 { // where the refusal ends the producer
			requireAll(t, sinks.Unknown, "", results[:1])
			p, _ = open(t, sink, "shop")
			results = commit(t, p, good[1:])
		}
		requireAll(t, sinks.Confirmed, "", results[:1])
		_, receipt := open(t, sink, "shop")
		require.Equal(t, "[0]", receipt)
		require.Len(t, committed(t, broker.Brokers(), good[1]), 1)
	}
}

func TestWhatKeepsTransactionsFromStartingIsNamed(t *testing.T) {
	t.Parallel()
	needBroker(t)
	const coordinated = `^ok transactions: .* have a coordinator`
	open(t, newSink(t, asRelay()), "shop") // so that the cluster has a coordinator

	cfg := asRelay()
	allow(t, kadm.NewACLs().TransactionalIDs(cfg.TransactionalID), kadm.OpCreate)
	_, _, err := tryOpen(t, newSink(t, cfg), "shop")
	require.ErrorIs(t, err, kerr.TransactionalIDAuthorizationFailed)
	sinktest.Finds(t, newSink(t, cfg), nil, loggedIn, `^failure transactions: .* may not use the transactional ids`, `^ok transactions`, oneCopy)

	cfg = asRelay()
	allow(t, kadm.NewACLs().Topics(cfg.StateTopic), kadm.OpWrite)
	sink := newSink(t, cfg)
	sinktest.Finds(t, sink, nil, loggedIn, coordinated, `^warning transactions: .* does not exist`)

	require.NoError(t, broker.AddTopic(t.Context(), cfg.StateTopic, 1, nil))
	_, _, err = tryOpen(t, sink, "shop")
	require.ErrorContains(t, err, "read the state topic")
	sinktest.Finds(t, sink, nil, loggedIn, coordinated, `^failure transactions: .* may not both read and write`)

	cfg.Brokers, cfg.SASLMechanism = nil, ""
	sinktest.Finds(t, newSink(t, cfg), nil, loggedIn, coordinated, `^warning transactions: .* cleanup.policy=delete`, oneCopy)
}

func fakeTransactions(t *testing.T) (*kfake.Cluster, *kafka.Sink) {
	cluster, _ := fakeCluster(t, nil)
	return cluster, newSink(t, withTransactions(kafka.Config{Brokers: cluster.ListenAddrs()}))
}

func TestAFailingPartitionIsPushedBackAndTheNextTransactionGoesWithoutIt(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeTransactions(t)
	cluster.Fault(kfake.Fault{Keys: produce, Topic: "orders", Partitions: []int32{0, 1}, Err: kerr.NotEnoughReplicas, Count: 1000})
	batch := slices.Concat(messages("stock", 1, 1), messages("orders", 1, 1))
	p, _ := open(t, sink, "shop")
	results := commit(t, p, batch)
	requireAll(t, sinks.Unknown, "NOT_ENOUGH_REPLICAS", results[:1])
	requireAll(t, sinks.PushedBack, "NOT_ENOUGH_REPLICAS", results[1:])

	p, receipt := open(t, sink, "shop")
	require.Empty(t, receipt)
	batch[0].ID = "again"
	requireAll(t, sinks.Confirmed, "", commit(t, p, batch[:1]))
	require.Len(t, committed(t, cluster.ListenAddrs(), batch[0]), 1)
}

func TestAStateTopicThatCannotBeCreatedComesWithTheCommand(t *testing.T) {
	t.Parallel()
	cluster, sink := fakeTransactions(t)
	cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.CreateTopics}, Err: kerr.TopicAuthorizationFailed, Count: 1})
	_, _, err := tryOpen(t, sink, "shop")
	require.ErrorContains(t, err, "kafka-topics.sh --create")
}

func TestTheIdlestProducerMakesRoom(t *testing.T) {
	t.Parallel()
	_, sink := fakeTransactions(t)
	busy, _ := open(t, sink, "busy")
	idle, _ := open(t, sink, "idle")
	for i := range 63 {
		require.False(t, busy.Lost())
		open(t, sink, fmt.Sprint(i))
	}
	require.Eventually(t, idle.Lost, deadline, time.Millisecond)
	requireAll(t, sinks.Confirmed, "", commit(t, busy, messages("stock", 1, 1)))
	require.NoError(t, sink.Close())
	require.True(t, busy.Lost())
}
