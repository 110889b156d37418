package consumers

import (
	"context"
	"errors"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// source is a queue or some topics, of one test's own.
type source interface {
	spec() spec
	publish(messages ...inbox.Message)
	// backlog counts the unacknowledged messages. On RabbitMQ it misses those
	// that a consumer holds, and is then not exact.
	backlog() (n int, exact bool)
}

func onBothBrokers(t *testing.T, test func(*testing.T, source)) {
	t.Parallel()
	t.Run("rabbitmq", func(t *testing.T) { t.Parallel(); test(t, newQueue(t, nil)) })
	t.Run("kafka", func(t *testing.T) { t.Parallel(); test(t, newTopics(t, 1, 1)) })
}

// queue is a quorum queue.
type queue struct {
	t         *testing.T
	url, name string
	exchange  string // to publish to
	channel   *amqp.Channel
}

func newQueue(t *testing.T, arguments amqp.Table) *queue {
	q := &queue{t: t, url: testenv.SharedRabbitMQ(t).NewVhost(t)}
	conn, err := amqp.Dial(q.url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	q.channel, err = conn.Channel()
	require.NoError(t, err)
	require.NoError(t, q.channel.Confirm(false))
	return q.declare("work", arguments)
}

// declare returns a queue in the same virtual host.
func (q queue) declare(name string, arguments amqp.Table) *queue {
	all := amqp.Table{"x-queue-type": "quorum"}
	for key, value := range arguments {
		all[key] = value
	}
	_, err := q.channel.QueueDeclare(name, true, false, false, false, all)
	require.NoError(q.t, err)
	q.name = name
	return &q
}

func (q *queue) spec() spec { return spec{URLs: []string{q.url}, Queue: q.name} }

func (q *queue) publish(messages ...inbox.Message) {
	var all []amqp.Publishing
	for _, m := range messages {
		headers := amqp.Table{"outbox-key": m.Key}
		for name, value := range m.Headers {
			headers[name] = value
		}
		all = append(all, amqp.Publishing{MessageId: m.ID, Type: m.Type, Body: m.Body, Headers: headers})
	}
	q.send(all...)
}

func (q *queue) send(all ...amqp.Publishing) {
	var confirms []*amqp.DeferredConfirmation
	for _, p := range all {
		confirm, err := q.channel.PublishWithDeferredConfirm(q.exchange, q.name, false, false, p)
		require.NoError(q.t, err)
		confirms = append(confirms, confirm)
	}
	for _, confirm := range confirms {
		require.True(q.t, confirm.Wait())
	}
}

func (q *queue) backlog() (int, bool) {
	state, err := q.channel.QueueDeclarePassive(q.name, true, false, false, false, nil)
	require.NoError(q.t, err)
	return state.Messages, state.Consumers == 0
}

// topics have a consumer group that is named after the first.
type topics struct {
	t              *testing.T
	brokers, names []string
	client         *kgo.Client
}

func newTopics(t *testing.T, count int, partitions int32) *topics {
	server := testenv.SharedKafka(t)
	k := &topics{t: t, brokers: server.Brokers()}
	for range count {
		k.names = append(k.names, server.CreateTopic(t, partitions, nil))
	}
	k.client = k.newClient()
	return k
}

func (k *topics) newClient(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(k.brokers...))...)
	require.NoError(k.t, err)
	k.t.Cleanup(client.Close)
	return client
}

func (k *topics) spec() spec {
	return spec{Brokers: k.brokers, Topics: k.names, Group: k.names[0], Instance: "first"}
}

// publish deals the messages out to the topics in turn.
func (k *topics) publish(messages ...inbox.Message) {
	var records []*kgo.Record
	for i, m := range messages {
		headers := []kgo.RecordHeader{{Key: "id", Value: []byte(m.ID)}, {Key: "type", Value: []byte(m.Type)}}
		for name, value := range m.Headers {
			headers = append(headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
		}
		records = append(records, &kgo.Record{Topic: k.names[i%len(k.names)], Key: []byte(m.Key), Value: m.Body, Headers: headers})
	}
	require.NoError(k.t, k.client.ProduceSync(context.Background(), records...).FirstErr())
}

func (k *topics) backlog() (n int, exact bool) {
	admin := kadm.NewClient(k.client)
	ends, err := admin.ListEndOffsets(context.Background(), k.names...)
	require.NoError(k.t, errors.Join(err, ends.Error()))
	committed, err := admin.FetchOffsets(context.Background(), k.names[0])
	if !errors.Is(err, kerr.GroupIDNotFound) {
		require.NoError(k.t, err)
	}
	ends.Each(func(end kadm.ListedOffset) {
		offset, _ := committed.Lookup(end.Topic, end.Partition)
		n += int(end.Offset - max(offset.At, 0))
	})
	return n, true
}
