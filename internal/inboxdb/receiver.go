package inboxdb

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
)

// Receiver runs the statements with which `relay receive` fills a consumer's inbox.
type Receiver struct {
	Consumer
	pool *pgxpool.Pool
}

// NewReceiver does not connect.
func NewReceiver(pool *pgxpool.Pool, schema, consumer string) Receiver {
	return Receiver{OnPgx(pool, pgx.ReadCommitted, schema, consumer), pool}
}

// Arrival is a delivery to store. It has a Reason and an Error if it is damaged.
type Arrival struct {
	Row
	Time          sql.NullTime // from which its age counts
	Reason, Error string
}

// What Receive says of an arrival that it has not parked.
const (
	Waiting   = "waiting"
	Duplicate = "duplicate"
)

// Receive stores all of the arrivals in order, or none. It returns for each
// Waiting, Duplicate, or the reason for which it is parked.
func (r Receiver) Receive(ctx context.Context, arrivals []Arrival) ([]string, error) {
	statement := inSchema(r.schema, `
		SELECT inbox.receive($1, nullif($2, ''), $3, $4, nullif($5, ''), $6::text::jsonb, nullif($7, ''), nullif($8, ''),
			$9, nullif($10, ''), nullif($11, ''))`)
	outcomes := make([]string, len(arrivals))
	batch := &pgx.Batch{}
	for i, a := range arrivals {
		batch.Queue(statement, r.name, a.MessageID, a.Body, a.Key, a.Topic, a.Headers, a.Type, a.ContentType, a.Time, a.Reason, a.Error).
			QueryRow(func(row pgx.Row) error { return row.Scan(&outcomes[i]) })
	}
	return outcomes, r.transact(ctx, func(ctx context.Context, tx pgx.Tx) error { return tx.SendBatch(ctx, batch).Close() })
}

// Wake tells the workers that listen to look. It has a transaction of its own,
// since those that notify commit one at a time.
func (r Receiver) Wake(ctx context.Context) error {
	return r.run(ctx, `SELECT 1 FROM set_config('synchronous_commit', 'off', true), pg_notify($1, $2)`, []any{r.schema, r.name}, new(int))
}

// Count returns how many messages the consumer has in the inbox, up to limit.
func (r Receiver) Count(ctx context.Context, limit int) (n int, err error) {
	err = r.run(ctx, `
		SELECT count(*) FROM (SELECT FROM inbox.parked WHERE consumer = $1 LIMIT $2) messages
		WHERE inbox.require_every_row('inbox.parked', 'inbox.claims', 'inbox.settings')`, []any{r.name, limit}, &n)
	return n, err
}

// Rescue makes messages known to inbox.take that were loaded with the triggers off, and returns how many.
func (r Receiver) Rescue(ctx context.Context) (n int, err error) {
	err = r.run(ctx, `SELECT inbox.rescue($1)`, []any{r.name}, &n)
	return n, err
}

// InTurn runs step while no other receiver of the consumer is in one.
func (r Receiver) InTurn(ctx context.Context, step func() error) error {
	return r.transact(ctx, func(ctx context.Context, tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(1768841841, hashtext($1))`, r.name); err != nil {
			return err
		}
		return step()
	})
}

// The idle timeout frees the other receivers from one that froze with a lock.
func (r Receiver) transact(ctx context.Context, work func(context.Context, pgx.Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	begin := pgx.TxOptions{BeginQuery: `BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '20s'`}
	return pgerr.Explain(pgx.BeginTxFunc(ctx, r.pool, begin, func(tx pgx.Tx) error { return work(ctx, tx) }))
}
