package outboxdb

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// Queue is one destination's part of an outbox, as a relay works on it.
type Queue struct {
	*DB
	destination  string
	policiesRead atomic.Pointer[time.Time]
}

// Queue returns the view of one destination.
func (db *DB) Queue(destination string) *Queue { return &Queue{DB: db, destination: destination} }

// CheckSchema fails as migrate.Check does if this build cannot work on the outbox.
func (db *DB) CheckSchema(ctx context.Context) error {
	tx, err := db.open(ctx, readCommitted, timeLeft(ctx), func(*pgx.Batch) {})
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	if err = migrate.Check(ctx, tx.conn, db.schema); errors.Is(err, migrate.ErrOutdated) {
		return err
	}
	return db.failed(err)
}

// Prepare checks the schema, and adds the destination's lanes and the epoch
// token where they are missing. It writes nothing when they are there.
// Like Poll, it fails with ErrHalted while a hazard forbids claims.
func (q *Queue) Prepare(ctx context.Context) error {
	if err := q.CheckSchema(ctx); err != nil {
		return err
	}
	err := q.transact(ctx, func(b *pgx.Batch) {
		b.Queue(`INSERT INTO outbox.epoch SELECT WHERE NOT EXISTS (SELECT FROM outbox.epoch) ON CONFLICT DO NOTHING`)
		b.Queue(`
			INSERT INTO outbox.lanes (destination, lane)
			SELECT $1::text, n FROM generate_series(0, $2::int - 1) n
			WHERE NOT EXISTS (SELECT FROM outbox.lanes WHERE destination = $1::text AND lane = n)
			ON CONFLICT DO NOTHING`, q.destination, Lanes)
	})
	const notAllowed = "42501" // which is also how row-level security refuses
	if err != nil && SQLState(err) != notAllowed {
		return err
	}
	return cmp.Or(q.check(ctx), err)
}

// The number goes on any lane that is in no claim.
const enlistSQL = `
	WITH known AS (SELECT FROM outbox.lanes WHERE destination = $1 AND $2::int = ANY (daemons) LIMIT 1), noted AS (
		UPDATE outbox.lanes SET daemons = $2::int || daemons[:15] WHERE destination = $1 AND NOT EXISTS (SELECT FROM known)
		AND lane = (SELECT lane FROM outbox.lanes WHERE destination = $1 AND lane >= 0 ORDER BY lane LIMIT 1 FOR UPDATE SKIP LOCKED)
		RETURNING 1)
	SELECT EXISTS (SELECT FROM known) OR EXISTS (SELECT FROM noted)`

// Enlist notes that the daemons with this number serve the destination, so that `relay status` counts those
// that are connected to the server. It reports false if all lanes were taken.
func (q *Queue) Enlist(ctx context.Context, daemon int32) (done bool, err error) {
	err = q.transact(ctx, func(b *pgx.Batch) { oneRow(b.Queue(enlistSQL, q.destination, daemon), &done) })
	return done, err
}

const spendSQL = `UPDATE outbox.messages SET status = 'unconfirmed', closed_at = statement_timestamp()
	WHERE destination = $1 AND id = ANY ($2::uuid[]) AND seq <= $3` + stillOpen

// Spend marks rows unconfirmed before their only publish, all of them or none.
// It commits by itself, while their claim stays open.
func (q *Queue) Spend(ctx context.Context, rows []*rules.Row) error {
	var ids []string
	var lastSeq int64
	var marked int
	for _, row := range rows {
		ids, lastSeq = append(ids, row.ID), max(lastSeq, row.Seq)
	}
	tx, err := q.open(ctx, readCommitted, timeLeft(ctx), func(b *pgx.Batch) {
		b.Queue(`SET LOCAL lock_timeout = '1s'`)
		countRows(b.Queue(spendSQL, q.destination, ids, lastSeq), &marked)
	})
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	if marked != len(rows) {
		return errors.New("someone else has changed a claimed row")
	}
	return tx.commit(ctx, &pgx.Batch{})
}

var endOverdueSQL = statement("end_overdue")

// EndOverdue ends the claims and doorbells of this role's frozen relays, where
// the server's own timeouts could not, and returns how many.
func (db *DB) EndOverdue(ctx context.Context) (ended int, err error) {
	err = db.transact(ctx, func(b *pgx.Batch) { oneRow(b.Queue(endOverdueSQL), &ended) })
	return ended, err
}
