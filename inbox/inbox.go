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
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/inbox/internal/metrics"
	"github.com/outboxrelay/outbox-relay/internal/rules"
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
	// Run does the upkeep until ctx ends, and then returns nil. An error means
	// that Process cannot work either.
	Run(ctx context.Context) error
}

// Inbox is one consumer's handler and its record of claims.
type Inbox struct {
	config  Config
	db      database
	log     *slog.Logger
	metrics *metrics.Inbox

	alone      sync.RWMutex // see enter
	lastOutage atomic.Int64 // when one was logged, in Unix seconds
}

// New makes an inbox on pgx. It does not connect.
func New(pool *pgxpool.Pool, config Config, handler Handler) (*Inbox, error) {
	if pool == nil || handler == nil {
		return nil, errors.New("inbox: the pool and the handler must not be nil")
	}
	config = config.withDefaults()
	return newInbox(config, pgxDatabase{pool, config.Isolation, handler})
}

// NewSQL makes an inbox on database/sql, with a driver whose errors have a
// SQLState method, such as pgx's or lib/pq.
func NewSQL(db *sql.DB, config Config, handler SQLHandler) (*Inbox, error) {
	if db == nil || handler == nil {
		return nil, errors.New("inbox: the database and the handler must not be nil")
	}
	config = config.withDefaults()
	return newInbox(config, sqlDatabase{db, sqlLevels[config.Isolation], handler})
}

func newInbox(config Config, db database) (*Inbox, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	m, err := metrics.New(config.Consumer, config.Metrics)
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	return &Inbox{config: config, db: db, log: config.Logger.With("consumer", config.Consumer), metrics: m}, nil
}

const (
	statementTimeout                      = 30 * time.Second
	shortestOutageWait, longestOutageWait = 50 * time.Millisecond, 3 * time.Second
)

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
	refusal, err := in.attemptUntilSettled(ctx, d)
	if refusal != nil {
		return in.park(ctx, d, refusal)
	}
	if err == nil && cache != nil {
		cache.Remember(ctx, in.config.Consumer, d.ID, d.digest)
	}
	return err
}

// attemptUntilSettled returns neither a parking nor an error when the message
// has had its effect.
func (in *Inbox) attemptUntilSettled(ctx context.Context, d *delivery) (*parking, error) {
	for outages := 0; ctx.Err() == nil; {
		refusal, err := in.attempt(ctx, d)
		switch {
		case err != nil:
			outages++
			in.pause(ctx, outages, err)
		case refusal == nil || refusal.reason != reasonFailed:
			return refusal, nil
		default:
			d.attempts++
			if in.givesUp(d, refusal) {
				return refusal, nil
			}
			sleep(ctx, in.retryWait(d))
		}
	}
	return nil, ctx.Err()
}

func (in *Inbox) givesUp(d *delivery, refusal *parking) bool {
	return d.attempts >= in.config.MaxAttempts || errors.Is(refusal.err, ErrPermanent)
}

func (in *Inbox) retryWait(d *delivery) time.Duration {
	return rules.Backoff(d.attempts, in.config.RetryMin, in.config.RetryMax, rand.Float64())
}

// pause waits after the nth error in a row that is not the message's fault.
func (in *Inbox) pause(ctx context.Context, n int, err error) {
	now := time.Now().Unix()
	if last := in.lastOutage.Load(); ctx.Err() == nil && now-last >= 30 && in.lastOutage.CompareAndSwap(last, now) {
		in.log.Warn("waiting for the database", "error", err)
	}
	sleep(ctx, rules.Backoff(n, shortestOutageWait, longestOutageWait, rand.Float64()))
}

// query runs one statement by itself. Once begun, it outlives ctx.
func (in *Inbox) query(ctx context.Context, sql string, args []any, dest ...any) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTimeout)
	defer cancel()
	return in.db.QueryRow(ctx, sql, args...).Scan(dest...)
}

// persist repeats a statement that returns a number until it succeeds or ctx ends.
func (in *Inbox) persist(ctx context.Context, sql string, args ...any) (result int, err error) {
	for n := 1; ; n++ {
		if err = in.query(ctx, sql, args, &result); err == nil {
			return result, nil
		}
		if in.pause(ctx, n, err); ctx.Err() != nil {
			return 0, ctx.Err()
		}
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
