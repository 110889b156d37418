package broker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	exchange = "outbox"
	// markerApp tells a reader's own end markers from the relay's messages.
	markerApp = "end-marker"
	prefetch  = 500
)

type rabbitMQ struct {
	url, queue string
	conn       *amqp.Connection
	channel    *amqp.Channel
	deliveries <-chan amqp.Delivery
}

// NewRabbitMQ binds all its topics to one new quorum queue.
func NewRabbitMQ(url string) Broker { return &rabbitMQ{url: url, queue: "audit-" + rand.Text()} }

func (r *rabbitMQ) Env() []string {
	return []string{"RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL=" + r.url}
}

// connect also recovers from a restart of the server.
func (r *rabbitMQ) connect() (err error) {
	if r.channel != nil && !r.channel.IsClosed() {
		return nil
	}
	r.Close()
	if r.conn, err = amqp.Dial(r.url); err != nil {
		return err
	}
	r.deliveries = nil
	r.channel, err = r.conn.Channel()
	return err
}

func (r *rabbitMQ) AddTopic(_ context.Context, name string) error {
	if err := r.connect(); err != nil {
		return err
	}
	if err := r.channel.ExchangeDeclare(exchange, amqp.ExchangeTopic, true, false, false, false, nil); err != nil {
		return err
	}
	if _, err := r.channel.QueueDeclare(r.queue, true, false, false, false, amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum}); err != nil {
		return err
	}
	return r.channel.QueueBind(r.queue, name, exchange, false, nil)
}

// Read puts a marker at the end of the queue and reads up to it. The consumer
// stays for the next call, because cancelling it would requeue what it prefetched.
func (r *rabbitMQ) Read(ctx context.Context, each func(Message)) (err error) {
	if err := r.connect(); err != nil {
		return err
	}
	if r.deliveries == nil {
		if err := r.channel.Qos(prefetch, 0, false); err != nil {
			return err
		}
		if r.deliveries, err = r.channel.Consume(r.queue, "", false, false, false, false, nil); err != nil {
			return err
		}
	}
	marker := amqp.Publishing{AppId: markerApp, MessageId: rand.Text()}
	if err := r.channel.PublishWithContext(ctx, "", r.queue, false, false, marker); err != nil {
		return err
	}
	for {
		select {
		case <-ctx.Done():
			return fmt.Errorf("read the queue: %w", ctx.Err())
		case delivery, open := <-r.deliveries:
			if !open {
				return errors.New("read the queue: the channel closed")
			}
			if delivery.AppId != markerApp {
				each(r.message(delivery))
			}
			if delivery.MessageId == marker.MessageId {
				return delivery.Ack(true)
			}
			if delivery.DeliveryTag%(prefetch/2) == 0 {
				if err := delivery.Ack(true); err != nil {
					return err
				}
			}
		}
	}
}

func (r *rabbitMQ) message(d amqp.Delivery) Message {
	m := Message{
		ID: d.MessageId, Topic: d.RoutingKey, Type: d.Type, ContentType: d.ContentType,
		Body: d.Body, Headers: map[string]string{}, Stream: r.queue, Raw: d,
	}
	for name, value := range d.Headers {
		if name != "x-delivery-count" { // the quorum queue's own
			m.Headers[name] = fmt.Sprint(value)
		}
	}
	if key, ok := m.Headers["outbox-key"]; ok {
		m.Key = &key
	}
	return m
}

func (r *rabbitMQ) Close() {
	if r.conn != nil {
		_ = r.conn.CloseDeadline(time.Now().Add(10 * time.Second))
	}
}
