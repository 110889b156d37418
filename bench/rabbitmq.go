package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	exchange = "outbox"
	prefetch = 1000
)

type rabbitMQ struct {
	server  *testenv.RabbitMQ
	farAddr string
	topic   string
	conn    *amqp.Connection
	admin   *amqp.Channel
}

func (b *bench) startRabbitMQ(ctx context.Context) (_ broker, err error) {
	r := &rabbitMQ{topic: topic}
	if r.server, err = testenv.StartRabbitMQ(ctx); err != nil {
		return nil, err
	}
	b.onClose(r.server.Close)
	if r.farAddr, err = b.delay(r.server.Addr()); err != nil {
		return nil, err
	}
	if r.conn, r.admin, err = r.open(false); err != nil {
		return nil, err
	}
	return r, r.admin.ExchangeDeclare(exchange, amqp.ExchangeTopic, true, false, false, false, nil)
}

func (r *rabbitMQ) url(far bool) string {
	if far {
		return "amqp://guest:guest@" + r.farAddr + "/"
	}
	return r.server.URL()
}

func (r *rabbitMQ) open(far bool) (*amqp.Connection, *amqp.Channel, error) {
	conn, err := amqp.Dial(r.url(far))
	if err != nil {
		return nil, nil, err
	}
	channel, err := conn.Channel()
	if err != nil {
		hangUp(conn)
	}
	return conn, channel, err
}

func hangUp(conn *amqp.Connection) { _ = conn.CloseDeadline(time.Now().Add(10 * time.Second)) }

func (r *rabbitMQ) version() string { return fmt.Sprint("RabbitMQ ", r.conn.Properties["version"]) }

func (r *rabbitMQ) relaySettings(far bool) []string {
	return []string{"RELAY_RABBITMQ_URL=" + r.url(far)}
}

func (r *rabbitMQ) empty(context.Context) error {
	if _, err := r.admin.QueueDelete(r.topic, false, false, false); err != nil {
		return err
	}
	if _, err := r.admin.QueueDeclare(r.topic, true, false, false, false, amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum}); err != nil {
		return err
	}
	return r.bind()
}

func (r *rabbitMQ) aside(ctx context.Context) (broker, error) {
	other := *r
	other.topic = asideTopic
	return &other, other.empty(ctx)
}

func (r *rabbitMQ) bind() error   { return r.admin.QueueBind(r.topic, r.topic, exchange, false, nil) }
func (r *rabbitMQ) unbind() error { return r.admin.QueueUnbind(r.topic, r.topic, exchange, nil) }

func (r *rabbitMQ) count(context.Context) (int, error) {
	queue, err := r.admin.QueueDeclarePassive(r.topic, true, false, false, false, nil)
	return queue.Messages, err
}

func (r *rabbitMQ) consume(ctx context.Context, far bool, l *ledger) error {
	conn, channel, err := r.open(far)
	if err != nil {
		return err
	}
	defer hangUp(conn)
	if err := channel.Qos(prefetch, 0, false); err != nil {
		return err
	}
	deliveries, err := channel.ConsumeWithContext(ctx, r.topic, "", false, false, false, false, nil)
	if err != nil {
		return err
	}
	for d := range deliveries {
		key, _ := d.Headers[sinks.HeaderKey].(string)
		l.record(d.MessageId, key, d.Body)
		if d.DeliveryTag%(prefetch/4) == 0 {
			if err := d.Ack(true); err != nil {
				return err
			}
		}
	}
	return errors.New("RabbitMQ ended the subscription")
}

type amqpPublisher struct {
	conn        *amqp.Connection
	channel     *amqp.Channel
	unconfirmed []*amqp.DeferredConfirmation
}

func (r *rabbitMQ) dial(_ context.Context, far bool) (publisher, error) {
	conn, channel, err := r.open(far)
	if err != nil {
		return nil, err
	}
	return &amqpPublisher{conn: conn, channel: channel}, channel.Confirm(false)
}

func (p *amqpPublisher) prepare(w workload, numbers []int, window int) func(context.Context) error {
	publishings := make([]amqp.Publishing, len(numbers))
	for i, n := range numbers {
		headers := amqp.Table{sinks.HeaderKey: w.key(n)}
		for _, h := range w.headers(n) {
			headers[h.Name] = h.Value
		}
		publishings[i] = amqp.Publishing{
			DeliveryMode: amqp.Persistent, MessageId: idOf(n), Timestamp: time.Now(), Headers: headers, Body: w.body(n),
		}
	}
	return func(ctx context.Context) error {
		for _, publishing := range publishings {
			if err := p.confirmAllBut(ctx, window-1); err != nil {
				return err
			}
			// A returned message would be missing from the ledger.
			confirm, err := p.channel.PublishWithDeferredConfirm(exchange, topic, true, false, publishing)
			if err != nil {
				return err
			}
			p.unconfirmed = append(p.unconfirmed, confirm)
		}
		return nil
	}
}

func (p *amqpPublisher) confirmAllBut(ctx context.Context, newest int) error {
	for ; len(p.unconfirmed) > newest; p.unconfirmed = p.unconfirmed[1:] {
		if acked, err := p.unconfirmed[0].WaitContext(ctx); !acked {
			return errors.Join(errors.New("RabbitMQ did not confirm a message"), err)
		}
	}
	return nil
}

func (p *amqpPublisher) flush(ctx context.Context) error { return p.confirmAllBut(ctx, 0) }

func (p *amqpPublisher) close() { hangUp(p.conn) }
