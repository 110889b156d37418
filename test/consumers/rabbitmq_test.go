package consumers

import (
	"context"
	"log/slog"
	"math"
	"net/url"
	"strings"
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

// logged passes on the lines of a log, as far as there is room.
type logged chan string

func (l logged) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

func (l logged) await(t *testing.T, text string) {
	t.Helper()
	await(t, "the log to say "+text, func() bool {
		for len(l) > 0 {
			if strings.Contains(<-l, text) {
				return true
			}
		}
		return false
	})
}

func (l logged) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func TestRabbitMQRefusesAStream(t *testing.T) {
	t.Parallel()
	q := newQueue(t, amqp.Table{"x-queue-type": "stream"})
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.ErrorContains(t, q.spec().consume(ctx, processor(nil)), `"work" is a stream`)
}

func TestRabbitMQTakesAClassicQueueWithMessagesCopiedFromAStream(t *testing.T) {
	t.Parallel()
	q := newQueue(t, amqp.Table{"x-queue-type": "classic"})
	q.send(amqp.Publishing{MessageId: "m1", Headers: amqp.Table{"x-stream-offset": int64(7)}})
	assert.Equal(t, "m1", receive(t, collect(t, q.spec())).ID)
}

func TestRabbitMQNamesWhatKeepsItFromConsumingAndGoesOnAfterwards(t *testing.T) {
	t.Parallel()
	for want, obstruct := range map[string]func(*queue) (undo func()){
		"NOT_FOUND": func(q *queue) func() {
			_, err := q.channel.QueueDelete(q.name, false, false, false)
			require.NoError(t, err)
			return func() { q.declare(q.name, nil) }
		},
		"in exclusive use": func(q *queue) func() {
			_, err := q.channel.Consume(q.name, "other", false, true, false, false, nil)
			require.NoError(t, err)
			return func() { require.NoError(t, q.channel.Cancel("other", false)) }
		},
		"ACCESS_REFUSED": func(q *queue) func() {
			grant := func(read string) {
				path := "permissions" + q.url[strings.LastIndex(q.url, "/"):] + "/guest"
				_, err := testenv.SharedRabbitMQ(t).API(t.Context(), "PUT", path, `{"configure":".*","write":".*","read":"`+read+`"}`)
				require.NoError(t, err)
			}
			grant("^$")
			return func() { grant(".*") }
		},
	} {
		q, log, got := newQueue(t, amqp.Table{"x-queue-type": "classic"}), make(logged, 100), make(chan string, 1)
		undo := obstruct(q)
		inBackground(t, func(ctx context.Context) error {
			return rabbitmq.Consume(ctx, rabbitmq.Config{URLs: []string{q.url}, Queue: q.name, Logger: log.logger()},
				processor(func(_ context.Context, m inbox.Message) error { got <- m.ID; return nil }))
		})
		log.await(t, want)
		undo()
		q.publish(inbox.Message{ID: want})
		assert.Equal(t, want, receive(t, got))
	}
}

// The client hangs up on headers that are nested more than 32 deep. Each time,
// all that was sent ahead comes nearer to the queue's delivery limit.
func TestRabbitMQLosesNothingBesideAnUnreadableMessage(t *testing.T) {
	t.Parallel()
	q, log, got := newQueue(t, amqp.Table{"x-delivery-limit": 3}), make(logged, 100), make(chan string, 100)
	deep := amqp.Table{}
	for range 40 {
		deep = amqp.Table{"deeper": deep}
	}
	q.send(amqp.Publishing{MessageId: "before"}, amqp.Publishing{MessageId: "unreadable", Headers: deep}, amqp.Publishing{MessageId: "after"})
	inBackground(t, func(ctx context.Context) error {
		return rabbitmq.Consume(ctx, rabbitmq.Config{URLs: []string{q.url}, Queue: q.name, Logger: log.logger()},
			processor(func(_ context.Context, m inbox.Message) error { got <- m.ID; return nil }))
	})
	for seen := map[string]bool{}; !seen["before"] || !seen["after"]; {
		seen[receive(t, got)] = true
	}
	log.await(t, "cannot be read")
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
