package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	pendingSample = 3000    // rows counted in a lane; the rest is estimated
	waitingCap    = 100_000 // rows counted in each other status
)

// Backlog counts a destination's unfinished rows, at a bounded cost.
type Backlog struct {
	Rows map[string]int64 // by status
	// OldestPending is the age of the oldest row that could be sent now.
	OldestPending time.Duration
	// OldestRetrying is that of the oldest of the retrying rows that were counted.
	OldestRetrying time.Duration
}

// Past the sample, a lane is taken to be as dense up to its last pending row.
// A replayed row waits from its replay, which sets next_attempt_at.
const pendingSQL = `
	SELECT coalesce(sum(CASE WHEN n < $4::int THEN n ELSE round(n * (last - first + 1.0) / (reached - first + 1)) END), 0)::bigint,
	       now() - greatest(least(min(since), now()), 'epoch')
	FROM unnest($2::smallint[], $3::bigint[]) c (lane, floor), LATERAL (
		SELECT count(*) AS n, min(seq) AS first, max(seq) AS reached, min(since) AS since
		FROM (SELECT seq, greatest(created_at, deliver_at, CASE WHEN replays > 0 THEN next_attempt_at END) AS since FROM outbox.messages
		      WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= c.floor
		      ORDER BY seq LIMIT $4::int) sample
	) counted, LATERAL (
		SELECT seq AS last FROM outbox.messages
		WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= counted.reached
		ORDER BY seq DESC LIMIT 1
	) tail`

const waitingSQL = `
	SELECT s.status, (SELECT count(*) FROM (
		SELECT FROM outbox.messages m
		WHERE destination = $1 AND m.status = s.status AND m.status IN ('retrying', 'held', 'dead')
		ORDER BY lane LIMIT $2::int) capped)
	FROM unnest('{retrying,held,dead}'::text[]) s (status)
	UNION ALL
	SELECT 'scheduled', count(*) FROM (
		SELECT FROM outbox.messages WHERE destination = $1 AND status = 'scheduled'
		ORDER BY deliver_at LIMIT $2::int) capped`

const oldestRetryingSQL = `
	SELECT now() - greatest(least(min(since), now()), 'epoch') FROM (
		SELECT greatest(created_at, deliver_at) AS since FROM outbox.messages
		WHERE destination = $1 AND status = 'retrying' ORDER BY lane LIMIT $2::int) capped`

// Backlog measures the rows at or above the floors.
func (q *Queue) Backlog(ctx context.Context, floors [Lanes]Floor) (Backlog, error) {
	backlog := Backlog{Rows: map[string]int64{}}
	lanes, seqs, _ := columns(floors[:])
	var pending int64
	err := q.transact(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(pendingSQL, q.destination, lanes, seqs, pendingSample), &pending, &backlog.OldestPending)
		oneRow(b.Queue(oldestRetryingSQL, q.destination, waitingCap), &backlog.OldestRetrying)
		var status string
		var n int64
		eachRow(b.Queue(waitingSQL, q.destination, waitingCap), []any{&status, &n}, func() { backlog.Rows[status] = n })
	})
	backlog.Rows["pending"] = pending
	return backlog, err
}

// ZeroFloors returns floors that hide nothing.
func ZeroFloors() (floors [Lanes]Floor) {
	for lane := range floors {
		floors[lane].Lane = lane
	}
	return floors
}
