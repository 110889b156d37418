package consumers

import (
	"context"
	"math"
	"net/url"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/rabbitmq"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

var singleActive = amqp.Table{"x-single-active-consumer": true}

// takeOver gives each queue an active consumer and a standby, and kills the
// active ones with messages in hand.
func takeOver(t *testing.T, entry *queue, queues ...*queue) {
	r := newRig(t, queues[0])
	var active []*testenv.Process
	for _, q := range queues {
		r.spec.Queue = q.name
		p := r.start(inRound(20, hang))
		r.awaitLog(p, "consuming from")
		r.awaitLog(r.start(nil), "consuming from")
		active = append(active, p)
	}
	entry.publish(rounds(0, 50)...)
	for _, p := range active {
		r.awaitLog(p, string(hang))
		require.NoError(t, p.Kill())
	}
	r.finishInOrder(50)
}

func TestRabbitMQOrderWithSingleActiveConsumer(t *testing.T) {
	t.Parallel()
	q := newQueue(t, singleActive)
	takeOver(t, q, q)
}

func TestRabbitMQOrderWithConsistentHashExchange(t *testing.T) {
	t.Parallel()
	entry := newQueue(t, nil)
	entry.exchange = "outbox"
	channel := entry.channel
	require.NoError(t, channel.ExchangeDeclare("outbox", "topic", true, false, false, false, nil))
	require.NoError(t, channel.ExchangeDeclare("billing", "x-consistent-hash", true, false, false, false, amqp.Table{"hash-header": "outbox-key"}))
	require.NoError(t, channel.ExchangeBind("billing", "#", "outbox", false, nil))
	shards := []*queue{entry.declare("billing.0", singleActive), entry.declare("billing.1", singleActive)}
	for _, q := range shards {
		require.NoError(t, channel.QueueBind(q.name, "1", "billing", false, nil))
	}
	takeOver(t, entry, shards...)
}

func TestRabbitMQWaitsForADeletedQueue(t *testing.T) {
	t.Parallel()
	q := newQueue(t, nil)
	r := newRig(t, q)
	p := r.start(nil)
	r.awaitLog(p, "consuming from")
	_, err := q.channel.QueueDelete(q.name, false, false, false)
	require.NoError(t, err)
	r.awaitLog(p, "NOT_FOUND")
	q.declare(q.name, nil).publish(rounds(0, 1)...)
	r.finishInOrder(1)
}

func TestRabbitMQTakesAnyHeader(t *testing.T) {
	t.Parallel()
	q := newQueue(t, nil)
	q.send(amqp.Publishing{MessageId: "m1", Type: "paid", ContentType: "text/plain", Body: []byte("hello"), Headers: amqp.Table{
		"outbox-key": "order-1", "bytes": []byte{0, 255}, "nil": nil, "bool": true, "int": int64(-7), "float": 1.5,
		"time":    time.Date(2024, 2, 29, 12, 0, 0, 0, time.UTC),
		"decimal": amqp.Decimal{Scale: 2, Value: -1205},
		"table":   amqp.Table{"list": []any{int32(1), "two", nil, amqp.Table{}}},
	}})
	got := receive(t, collect(t, q.spec()))
	delete(got.Headers, "x-delivery-count")
	assert.Equal(t, inbox.Message{ID: "m1", Topic: "work", Key: "order-1", Type: "paid", ContentType: "text/plain", Body: []byte("hello"),
		Headers: map[string]string{
			"outbox-key": "order-1", "bytes": "\x00\xff", "bool": "true", "int": "-7", "float": "1.5",
			"time": "2024-02-29T12:00:00Z", "decimal": "-12.05", "table": `{"list":[1,"two",null,{}]}`,
		}}, got)
}

func TestRabbitMQKeepsThePasswordOutOfTheLog(t *testing.T) {
	t.Parallel()
	q := newQueue(t, nil)
	r := newRig(t, q)
	u, err := url.Parse(q.url)
	require.NoError(t, err)
	u.User = url.UserPassword("guest", "hunter2")
	r.spec.URLs = []string{u.String()}
	p := r.start(nil)
	r.awaitLog(p, "username or password not allowed")
	r.stop(p)
	assert.NotContains(t, p.Log(), "hunter2")
}

func TestRabbitMQRefusesABadConfig(t *testing.T) {
	urls := []string{"amqp://127.0.0.1:1"}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for want, config := range map[string]rabbitmq.Config{
		"no RabbitMQ URL": {Queue: "q"},
		"percent-encoded": {Queue: "q", URLs: []string{"amqp://user:hunter2%@127.0.0.1:1"}},
		"Config.Queue":    {URLs: urls},
		"Config.Prefetch": {URLs: urls, Queue: "q", Prefetch: math.MaxUint16 + 1},
		"Workers":         {URLs: urls, Queue: "q", Workers: -1},
	} {
		err := rabbitmq.Consume(ended, config, processor(nil))
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
