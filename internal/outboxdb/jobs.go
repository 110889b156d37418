package outboxdb

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// A row whose deliver_at someone has cleared is due.
const undatedSQL = `SELECT id FROM outbox.messages
	WHERE destination = $1 AND status = 'scheduled' AND deliver_at IS NULL ORDER BY deliver_at, seq`

const nextDueSQL = `
	SELECT least(greatest(now(), coalesce(
		(SELECT now() FROM (` + undatedSQL + ` LIMIT 1) undated),
		(SELECT deliver_at FROM outbox.messages WHERE destination = $1 AND status = 'scheduled' ORDER BY deliver_at LIMIT 1),
		'infinity')), now() + interval '1 day') - now()`

// NextDue is the time until the first scheduled row is due, a day at most.
func (q *Queue) NextDue(ctx context.Context) (wait time.Duration, err error) {
	err = q.transact(ctx, func(b *pgx.Batch) { oneRow(b.Queue(nextDueSQL, q.destination), &wait) })
	return wait, err
}

// takeTurn queues a lock that lets one relay at a time run a background job for the
// destination. The setting relay.turn says whether this one has it.
func (q *Queue) takeTurn(b *pgx.Batch, job int) {
	b.Queue(`SELECT set_config('relay.turn', pg_try_advisory_xact_lock($1::int + $2::int, hashtext($3::text))::text, true)`,
		q.lockSpace, job, q.destination)
}

const myTurn = `current_setting('relay.turn')::boolean`

const dueSQL = `
	SELECT id FROM (
		(` + undatedSQL + ` LIMIT $2::int)
		UNION ALL
		(SELECT id FROM outbox.messages
		 WHERE destination = $1 AND status = 'scheduled' AND deliver_at <= statement_timestamp()
		 ORDER BY deliver_at, seq LIMIT $2::int)
	) due WHERE ` + myTurn + ` LIMIT $2::int`

const isDue = `status || '' = 'scheduled' AND (deliver_at > statement_timestamp()) IS NOT TRUE`

const promoteSQL = `
	UPDATE outbox.messages SET status = 'pending', seq = DEFAULT
	WHERE destination = $1 AND id = $2 AND ` + isDue + ` RETURNING id, status = 'pending'`

// Promote makes up to limit due rows pending, each under a new seq, and
// returns how many. It takes a statement a row, because one statement for all
// would number them in the order of its plan.
func (q *Queue) Promote(ctx context.Context, limit int) (int, error) {
	promote, missed, promoted := &pgx.Batch{}, map[pgtype.UUID]bool{}, 0
	tx, err := q.open(ctx, readCommitted, timeLeft(ctx), func(b *pgx.Batch) {
		q.takeTurn(b, lockSchedule)
		var id pgtype.UUID
		var took bool
		eachRow(b.Queue(dueSQL, q.destination, limit), []any{&id}, func() {
			missed[id] = true
			eachRow(promote.Queue(promoteSQL, q.destination, id), []any{&id, &took}, func() {
				if took {
					delete(missed, id)
					promoted++
				}
			})
		})
	})
	if err != nil {
		return 0, err
	}
	err = tx.commit(ctx, promote)
	tx.End(ctx)
	if err != nil {
		return 0, err
	}
	return promoted, q.checkMissed(ctx, slices.Collect(maps.Keys(missed)), promoted, isDue)
}

var purgeSQL = statement("purge")

// PurgeCursor lets a run of Purge calls skip the index entries of the rows
// that it has already deleted. The zero value starts at the oldest row.
type PurgeCursor struct {
	from    pgtype.Timestamptz
	running bool
	// Runs start here for a while, since the rows below are erased ones, which stay.
	start      pgtype.Timestamptz
	startUntil time.Time
}

// skipErasedFor is how often many erased rows are read again.
const skipErasedFor = time.Hour

// Rewind ends a run.
func (c *PurgeCursor) Rewind() {
	if time.Now().After(c.startUntil) {
		*c = PurgeCursor{}
	}
	c.from, c.running = c.start, false
}

// Purge deletes up to limit rows that have been final for longer than age.
func (q *Queue) Purge(ctx context.Context, cursor *PurgeCursor, age time.Duration, limit int) (deleted int, err error) {
	var missed []pgtype.UUID
	var start pgtype.Timestamptz
	err = q.transact(ctx, func(b *pgx.Batch) {
		q.takeTurn(b, lockRetention)
		oneRow(b.Queue(purgeSQL, q.destination, cursor.from, age, limit, !cursor.running), &deleted, &cursor.from, &missed, &start)
	})
	if err != nil {
		return 0, err
	}
	if cursor.running = true; start.Valid {
		if !cursor.start.Valid {
			cursor.startUntil = time.Now().Add(skipErasedFor)
		}
		cursor.start = start
	}
	return deleted, q.checkMissed(ctx, missed, deleted, `status || '' IN ('sent', 'discarded', 'expired', 'unconfirmed')`)
}
