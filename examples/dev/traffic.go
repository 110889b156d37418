package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"
)

const timeout = time.Minute

// subscribe binds a queue to the topics that start with its name. Nothing
// reads it, so it keeps only the newest messages.
func subscribe(url, queue string) error {
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	if err := channel.ExchangeDeclare("outbox", "topic", true, false, false, false, nil); err != nil {
		return err
	}
	if _, err := channel.QueueDeclare(queue, true, false, false, false, amqp.Table{"x-max-length": 10_000}); err != nil {
		return err
	}
	return channel.QueueBind(queue, queue+".#", "outbox", false, nil)
}

// Five invoices have no queue, two refunds name an exchange that does not
// exist, and one order has a header that RabbitMQ cannot take.
const troubleSQL = `
	INSERT INTO outbox.messages (topic, exchange, key, headers, content_type, payload)
	SELECT topic, exchange, 'order-' || n, headers::jsonb, 'application/json',
	       json_build_object('order', n, 'total', 1995 + n, 'currency', 'EUR')
	FROM (VALUES (1, 'orders.placed',    NULL,      '{"source": "checkout"}', 41, 48),
	             (2, 'invoices.created', NULL,      '{"source": "billing"}',  41, 45),
	             (3, 'refunds.issued',   'billing', '{"source": "billing"}',  46, 47),
	             (4, 'orders.paid',      NULL,      '{"CC": "accounts"}',     48, 48),
	             (5, 'orders.packed',    NULL,      NULL,                     41, 42),
	             (6, 'orders.shipped',   NULL,      NULL,                     41, 46)
	     ) steps (step, topic, exchange, headers, first, last), generate_series(first, last) n
	ORDER BY step, n;
	INSERT INTO outbox.messages (topic, key, payload, deliver_at)
	SELECT 'orders.reminder', 'order-' || n, json_build_object('order', n), now() + interval '1 day'
	FROM generate_series(1, 12) n`

// stageDeadLetters writes messages that cannot be sent, and waits until they are dead.
func stageDeadLetters(ctx context.Context, db *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := db.Exec(ctx, troubleSQL)
	for moving := true; moving && err == nil; time.Sleep(100 * time.Millisecond) {
		err = db.QueryRow(ctx, `SELECT EXISTS (SELECT FROM outbox.messages WHERE status IN ('pending', 'retrying'))`).Scan(&moving)
	}
	if err != nil {
		return fmt.Errorf("stage the dead letters: %w", err)
	}
	return nil
}

// writeOrders writes a few orders, more or fewer as the minutes pass.
func writeOrders(ctx context.Context, db *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	tide := 3 + 1.5*math.Sin(float64(time.Now().Unix())/25)
	_, err := db.Exec(ctx, `
		INSERT INTO outbox.messages (topic, key, type, content_type, payload)
		SELECT 'orders.' || step, 'order-' || $1::int + n, 'order.' || step, 'application/json',
		       json_build_object('order', $1::int + n, 'status', step)
		FROM generate_series(1, $2::int) n, unnest('{placed,paid,shipped}'::text[]) WITH ORDINALITY s (step, place)
		ORDER BY n, place`, 1000+rand.IntN(1_000_000), int(tide+rand.Float64()))
	return err
}
