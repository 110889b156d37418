// Package outbox adds messages to the outbox inside the caller's transaction,
// so that they are published if, and only if, that transaction commits.
//
// Use [Enqueue] with pgx and [EnqueueSQL] with database/sql. Neither accepts a
// pool or a bare connection, where a message would commit apart from the change
// that it announces.
package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

// Message is one message to publish. Only Topic is required; an empty string
// or a zero time leaves its field unset.
type Message struct {
	// Topic is the Kafka topic or the RabbitMQ routing key.
	Topic string
	// Key orders the message among others with the same key.
	Key string
	// Payload arrives byte for byte. Nil is a tombstone; empty is not.
	Payload []byte

	// Type names the kind of event, and ContentType the payload's format.
	Type, ContentType string
	// Headers pass unchanged, except "outbox-*", and "id" on brokers where it carries the message's id.
	// Without a "traceparent", they gain that of the context's OpenTelemetry span.
	Headers map[string]string
	// Properties are those of one broker, by their names in docs/producing.md, such as
	// "reply_to" or "partition". They are stored as JSON. A time.Time suits
	// "timestamp", a time.Duration "expiration_ms", and the key's own bytes "key_base64".
	Properties map[string]any

	// ID is a UUID. The default is a new, time-ordered one.
	ID string
	// Destination selects the relay that sends the message ("default").
	Destination string
	// Exchange replaces the relay's RabbitMQ exchange for this message.
	Exchange string

	// DeliverAt is the earliest time to send, and ExpiresAt the latest.
	DeliverAt, ExpiresAt time.Time

	// DedupKey derives the id from itself and Topic, in place of ID. While the
	// row is retained, a repeat adds nothing and returns the same id, or fails
	// with ErrDedupConflict if its payload differs.
	DedupKey string
	// LockKey makes other writers that lock the same Key wait until this
	// transaction ends, so that the key's order is the order of commits.
	// Transactions that lock several keys in different orders can deadlock.
	LockKey bool
}

// ErrDedupConflict means that a message with the same Topic and DedupKey has
// a different payload. Like any database error, it aborts the transaction.
var ErrDedupConflict = errors.New("outbox: dedup conflict")

// Tx is a pgx transaction, such as a [pgx.Tx]. Commit is never called: it is
// here so that passing a pool or a connection does not compile.
type Tx interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
	Commit(ctx context.Context) error
}

// SQLTx is a [*sql.Tx] of any PostgreSQL driver, or a type that embeds one.
// As with [Tx], Commit is never called.
type SQLTx interface {
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
	Commit() error
}

// Enqueue adds the messages to tx in the order given, and returns their ids in
// that order. One round trip carries up to 5,000 messages or about 8 MiB.
// After an error, roll tx back.
func Enqueue(ctx context.Context, tx Tx, messages ...Message) ([]string, error) {
	return Schema("").Enqueue(ctx, tx, messages...)
}

// EnqueueSQL is [Enqueue] for database/sql.
func EnqueueSQL(ctx context.Context, tx SQLTx, messages ...Message) ([]string, error) {
	return Schema("").EnqueueSQL(ctx, tx, messages...)
}

// Schema is the name of an outbox's schema, without quotes. Empty means "outbox".
type Schema string

// Enqueue is the package's [Enqueue] for the outbox in this schema.
func (s Schema) Enqueue(ctx context.Context, tx Tx, messages ...Message) ([]string, error) {
	return s.enqueue(withTrace(ctx, messages), func(sql string, rows []byte) pgx.Row { return tx.QueryRow(ctx, sql, rows) })
}

// EnqueueSQL is the package's [EnqueueSQL] for the outbox in this schema.
func (s Schema) EnqueueSQL(ctx context.Context, tx SQLTx, messages ...Message) ([]string, error) {
	return s.enqueue(withTrace(ctx, messages), func(sql string, rows []byte) pgx.Row { return tx.QueryRowContext(ctx, sql, rows) })
}

func (s Schema) enqueue(messages []Message, query func(sql string, rows []byte) pgx.Row) ([]string, error) {
	schema := cmp.Or(string(s), pgschema.Default)
	if err := pgschema.Check(schema); err != nil {
		return nil, fmt.Errorf("outbox: %w", err)
	}
	bound := pgschema.Binder(schema)(statementFor(messages))
	for i, m := range messages {
		if err := m.checkText(); err != nil {
			return nil, fmt.Errorf("outbox: message %d of %d: %w", i+1, len(messages), err)
		}
	}
	ids := make([]string, 0, len(messages))
	for len(messages) > 0 {
		rows, count, err := encodeChunk(messages)
		if err != nil {
			return nil, fmt.Errorf("outbox: %w", err)
		}
		var joined string
		if err := query(bound, rows).Scan(&joined); err != nil {
			// Drivers share no error type, but all pass on the schema's words.
			if strings.Contains(err.Error(), "already has this dedup_key") {
				return nil, fmt.Errorf("%w: %w", ErrDedupConflict, err)
			}
			return nil, fmt.Errorf("outbox: enqueue: %w", err)
		}
		ids = append(ids, strings.Split(joined, ",")...)
		messages = messages[count:]
	}
	return ids, nil
}
