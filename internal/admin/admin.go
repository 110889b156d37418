// Package admin holds what operators do to an outbox, for both the commands
// and the dashboard. No call reads more of the retained rows than a fixed
// number, apart from the preview of a replay.
//
// Text in its results comes from writers and brokers, and is not escaped.
package admin

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// ErrInvalid is matched by the errors that the request itself caused.
var ErrInvalid = errors.New("invalid request")

type invalidError struct{ error }

func (invalidError) Is(target error) bool { return target == ErrInvalid }

func invalid(format string, args ...any) error { return invalidError{fmt.Errorf(format, args...)} }

// Admin works on one database. It is safe for concurrent use.
type Admin struct {
	pool *pgxpool.Pool
	// patience is how long a replay waits for a chunk that does not move.
	patience time.Duration
}

// New does not connect. Each call uses one connection at a time.
func New(pool *pgxpool.Pool) *Admin { return &Admin{pool: pool, patience: time.Minute} }

// Count is a number of rows that may not be exact.
type Count struct {
	N         int64 `json:"count"`
	Capped    bool  `json:"capped"`    // counting stopped here, so there may be more
	Estimated bool  `json:"estimated"` // from a sample, or the table's statistics
}

// String gives 1,200 or 10,000+ or ~52,000.
func (c Count) String() string {
	switch {
	case c.Estimated:
		return "~" + humanize.Comma(c.N)
	case c.Capped:
		return humanize.Comma(c.N) + "+"
	}
	return humanize.Comma(c.N)
}

// capped takes a count that stopped at one more than most.
func capped(n, most int64) Count { return Count{N: min(n, most), Capped: n > most} }

func sum(counts ...Count) (total Count) {
	for _, c := range counts {
		total = Count{total.N + c.N, total.Capped || c.Capped, total.Estimated || c.Estimated}
	}
	return total
}

// As in the engine, these leave the planner only ordered index scans, whatever
// its statistics say.
const settingsSQL = `
	SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
	       set_config('enable_sort', 'off', true), set_config('jit', 'off', true),
	       set_config('max_parallel_workers_per_gather', '0', true), set_config('statement_timeout', '60s', true)`

const (
	// One snapshot, so that a row which moves between statements shows once.
	reading = `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY`
	writing = `BEGIN ISOLATION LEVEL READ COMMITTED`
)

// transact sends a whole transaction at once, so an operator's stopped
// terminal cannot leave a lane locked.
func (a *Admin) transact(ctx context.Context, begin string, queue func(*pgx.Batch)) error {
	ctx, cancel := context.WithTimeout(ctx, 90*time.Second)
	defer cancel()
	b := &pgx.Batch{}
	b.Queue(begin)
	b.Queue(settingsSQL)
	queue(b)
	b.Queue(`COMMIT`)
	// After an error the pool closes the connection, which rolls back.
	err := a.pool.SendBatch(ctx, b).Close()
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		switch pgErr.Code {
		case "42501":
			return fmt.Errorf("%w; docs/schema.md lists the grants that readers and operators need", pgErr)
		case "55P03":
			return fmt.Errorf("%w; another transaction has locked one of the messages: end it, and try again", pgErr)
		case "57014":
			return fmt.Errorf("%w; `relay doctor` looks for long transactions and bloat", pgErr)
		}
		return pgErr
	}
	return err
}

// eachRow scans every row of a queued statement into dest and calls fn.
func eachRow(q *pgx.QueuedQuery, dest []any, fn func()) {
	q.Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, dest, func() error { fn(); return nil })
		return err
	})
}

func oneRow(q *pgx.QueuedQuery, dest ...any) { eachRow(q, dest, func() {}) }
