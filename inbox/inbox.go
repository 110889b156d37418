// Package inbox gives each message one effect in the consumer's database,
// however often it is delivered. The handler runs in a transaction together with
// a claim of the message's id, so both commit or neither does.
//
// The packages rabbitmq and kafka below this one feed an Inbox from a broker.
package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/inbox/internal/metrics"
	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/inboxmetrics"
)

// Handler applies one message through tx, where it can also enqueue follow-up
// messages. It must not commit or roll back. An error or a panic undoes its
// work, and the message is tried again.
type Handler func(ctx context.Context, tx pgx.Tx, m Message) error

// SQLHandler is a Handler for database/sql.
type SQLHandler func(ctx context.Context, tx *sql.Tx, m Message) error

// ErrPermanent, wrapped in a handler's error, parks the message without more attempts.
var ErrPermanent = errors.New("permanent failure")

// Processor is what a broker's consumer feeds. An Inbox is one.
type Processor interface {
	// Process returns nil once the message may be acknowledged: it has had its
	// effect, now or before, or is safely parked. Until then it waits and
	// retries, so it fails only when ctx ends, and even then it finishes an
	// attempt that has begun. Call it concurrently for different keys, and in
	// order for one key.
	Process(ctx context.Context, m Message) error
	// Run does the background work until ctx ends, and then returns nil. An error means
	// that Process cannot work either.
	Run(ctx context.Context) error
}

type txHandler func(context.Context, inboxdb.Tx, Message) error

// Inbox is one consumer's handler and its record of claims.
type Inbox struct {
	config  Config
	db      inboxdb.Consumer
	handle  txHandler
	retry   *retry.Loop
	log     *slog.Logger
	metrics *metrics.Inbox
	alone   sync.RWMutex // held exclusively by a message that may kill the process; see enter
}

// New makes an inbox on pgx. It does not connect.
func New(pool *pgxpool.Pool, config Config, handler Handler) (*Inbox, error) {
	if pool == nil || handler == nil {
		return nil, errors.New("inbox: the pool and the handler must not be nil")
	}
	config = config.withDefaults()
	return newInbox(config, inboxdb.OnPgx(pool, config.Isolation, inboxdb.DefaultSchema, config.Consumer),
		func(ctx context.Context, tx inboxdb.Tx, m Message) error { return handler(ctx, tx.(pgx.Tx), m) })
}

// NewSQL makes an inbox on database/sql, with a driver whose errors have a
// SQLState method, such as pgx's or lib/pq.
func NewSQL(db *sql.DB, config Config, handler SQLHandler) (*Inbox, error) {
	if db == nil || handler == nil {
		return nil, errors.New("inbox: the database and the handler must not be nil")
	}
	config = config.withDefaults()
	return newInbox(config, inboxdb.OnSQL(db, sqlLevels[config.Isolation], inboxdb.DefaultSchema, config.Consumer),
		func(ctx context.Context, tx inboxdb.Tx, m Message) error {
			return handler(ctx, tx.(inboxdb.SQLTx).Tx, m)
		})
}

func newInbox(config Config, db inboxdb.Consumer, handle txHandler) (*Inbox, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	m, err := metrics.New(config.Consumer, config.Metrics, inboxmetrics.Backlog(config.Consumer, db.Backlog))
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	log := config.Logger.With("consumer", config.Consumer)
	return &Inbox{config: config, db: db, handle: handle, log: log, metrics: m, retry: &retry.Loop{
		MaxAttempts: config.MaxAttempts, Handler: retry.Backoff{Min: config.RetryMin, Max: config.RetryMax},
		Outage: retry.Backoff{Min: 50 * time.Millisecond, Max: 3 * time.Second}, Log: log, Warning: "waiting for the database",
	}}, nil
}

// Process implements Processor.
func (in *Inbox) Process(ctx context.Context, m Message) error {
	d, refusal := in.admit(m)
	if refusal != nil {
		return in.park(ctx, d, refusal)
	}
	cache := in.config.Cache
	if cache != nil {
		if digest, known := cache.Lookup(ctx, in.config.Consumer, d.ID); known && digest == d.digest {
			in.metrics.Duplicates.Inc()
			return nil
		}
	}
	refusal, attempts, err := in.retry.Run(ctx, func() (*retry.Refusal, error) {
		refusal, err := in.attempt(ctx, d)
		return refusal, d.named(err)
	})
	if d.attempts = attempts; refusal != nil {
		return in.park(ctx, d, refusal)
	}
	if err == nil && cache != nil {
		cache.Remember(ctx, in.config.Consumer, d.ID, d.digest)
	}
	return err
}
