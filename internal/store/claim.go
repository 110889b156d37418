package store

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// Request asks for a batch from some lanes.
type Request struct {
	Epoch  string
	Floors []Floor // the first is served first
	// Passed names the open transactions whose rows may lie below the floors.
	// If one has ended, the claim is empty.
	Passed []uint64
	// NoRetries is a bit set of the lanes whose retries are left for later.
	NoRetries uint32
	Rows      int
	Bytes     int64
	// Largest, unless zero, is the size of the largest row that may be read.
	Largest int64
	// Timeout is when the server, or else another relay, ends the claim.
	Timeout time.Duration
}

// Claim is an open transaction that holds lanes, with their first rows.
type Claim struct {
	Lanes uint32 // those locked, as a bit set
	Rows  []rules.Row
	Stuck map[rules.Key]rules.Stuck
	Full  bool      // a limit was reached, so more rows may wait
	Now   time.Time // by the database's clock
	// TooLarge means that the first row is over the request's Largest. Rows is then empty.
	TooLarge bool

	Settler
}

// Settler ends a claim.
type Settler interface {
	// Settle stores the batch's verdicts and commits. With deleteSent it
	// removes confirmed rows instead of marking them.
	Settle(ctx context.Context, batch *rules.Batch, deleteSent bool) error
	// End gives the lanes back. Whatever was not settled stays as it was.
	End(ctx context.Context)
}

// The server's idle timeout misses a backend that is stuck sending to a frozen
// relay. The TCP timeout ends that one, and where a socket or a pooler hides
// it, another relay finds the claim by this name: see EndOverdue.
const markClaimSQL = `
	SELECT set_config('lock_timeout', '1s', true), set_config('tcp_user_timeout', $1, true),
	       set_config('application_name', '` + applicationName + ` claim ' || $1, true)`

// A lane whose floor no longer holds is passed over like a locked one. The
// setting hands the list to the next statements within one round trip.
const lockSQL = `
	SELECT set_config('outbox.claimed', coalesce(array_agg(lane), '{}')::text, true)::int[], clock_timestamp()
	FROM (
		SELECT lane FROM outbox.lanes
		WHERE destination = $1 AND lane = ANY ($2::int[])
		  AND generation = ($3::bigint[])[array_position($2::int[], lane::int)] AND ` + epochSQL + ` = $4
		FOR UPDATE SKIP LOCKED
	) locked`

const rowColumns = `id, seq, lane, topic, exchange, key, payload, payload_binary, type, content_type, headers,
	created_at, deliver_at, expires_at, attempts, pushbacks, replays, size, status = 'retrying' AS is_retry`

// This is a later statement than the lock, so it sees all that the lanes' last
// holder did. Retries take half of a lane's rows at most. The byte limit cuts
// the list short, which leaves each lane an unbroken run from its start, and
// large values are only fetched for the rows that remain.
const readSQL = `
	SELECT id, seq, lane, topic, coalesce(exchange, ''), key, size > $8::bigint,
	       CASE WHEN size <= $8::bigint THEN coalesce(payload_binary, convert_to(payload, 'UTF8')) END,
	       coalesce(type, ''), coalesce(content_type, ''), headers::text, created_at, deliver_at,
	       coalesce(expires_at <= statement_timestamp(), false), attempts, pushbacks, replays, is_retry, coalesce(followed, false)
	FROM (
		SELECT m.*, sum(m.size) OVER run AS bytes, row_number() OVER run AS n, lead(true) OVER run AS followed
		FROM unnest($2::smallint[], $3::bigint[]) c (lane, floor), LATERAL (
			(SELECT ` + rowColumns + ` FROM outbox.messages
			 WHERE destination = $1 AND lane = c.lane AND status = 'retrying' AND next_attempt_at <= statement_timestamp()
			 ORDER BY next_attempt_at LIMIT CASE WHEN ($7::bigint >> c.lane) & 1 = 0 THEN ($4::int + 1) / 2 ELSE 0 END)
			UNION ALL
			(SELECT ` + rowColumns + ` FROM outbox.messages
			 WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= c.floor
			 ORDER BY seq LIMIT $4::int)
			LIMIT $4::int
		) m
		WHERE c.lane = ANY (current_setting('outbox.claimed')::smallint[])
		WINDOW run AS (ROWS UNBOUNDED PRECEDING)
	) batch
	WHERE n = 1 OR (bytes <= $5::bigint AND n <= $6::int)`

const anyStuckSQL = `
	SELECT EXISTS (
		SELECT FROM unnest('{retrying,held,dead}'::text[]) s (status),
		            unnest(current_setting('outbox.claimed')::smallint[]) c (lane),
		LATERAL (SELECT FROM outbox.messages m
		         WHERE m.destination = $1 AND m.status = s.status AND m.lane = c.lane
		           AND m.status IN ('retrying', 'held', 'dead')
		         ORDER BY key LIMIT 1) one)`

// Claim locks those of the lanes that are free and reads a batch from them.
// Unless it fails, the caller must call End.
func (s *Store) Claim(ctx context.Context, r Request) (*Claim, error) {
	var (
		claim    Claim
		locked   []int
		anyStuck bool
		open     []uint64
	)
	lanes, seqs, generations := columns(r.Floors)
	perLane := max(1, r.Rows/len(lanes))
	tx, err := s.open(ctx, r.Timeout, func(b *pgx.Batch) {
		b.Queue(markClaimSQL, millis(r.Timeout))
		oneRow(b.Queue(lockSQL, s.destination, lanes, generations, r.Epoch), &locked, &claim.Now)
		claim.read(b.Queue(readSQL, s.destination, lanes, seqs, perLane, r.Bytes, r.Rows, int64(r.NoRetries),
			cmp.Or(r.Largest, math.MaxInt64)), perLane)
		oneRow(b.Queue(anyStuckSQL, s.destination), &anyStuck)
		queueStillOpen(b, r.Passed, &open) // after the read: what is open now was open then
	})
	if err != nil {
		return nil, err
	}
	if len(open) < len(r.Passed) {
		return &Claim{Settler: tx}, nil
	}
	claim.Settler = tx
	for _, lane := range locked {
		claim.Lanes |= 1 << lane
	}
	if anyStuck {
		b := &pgx.Batch{}
		claim.Stuck = s.queueStuck(b, keysOf(claim.Rows))
		if err := tx.send(ctx, b); err != nil {
			claim.End(ctx)
			return nil, err
		}
	}
	return &claim, nil
}

func (c *Claim) read(q *pgx.QueuedQuery, perLane int) {
	var (
		row      rules.Row
		key      pgtype.Text
		followed bool
		counts   [Lanes]int
		laneFull bool
		// These take infinity, as the zero time, where time.Time would fail the lane.
		createdAt, dueAt pgtype.Timestamptz
	)
	eachRow(q, []any{
		&row.ID, &row.Seq, &row.Lane, &row.Topic, &row.Exchange, &key, &c.TooLarge, &row.Body, &row.Type, &row.ContentType,
		&row.RawHeaders, &createdAt, &dueAt, &row.Expired, &row.Attempts, &row.Pushbacks, &row.Replays, &row.IsRetry, &followed,
	}, func() {
		if c.TooLarge {
			return
		}
		row.Key, row.HasKey, row.CreatedAt, row.DueAt = key.String, key.Valid, createdAt.Time, dueAt.Time
		if len(c.Rows) == cap(c.Rows) {
			// Rows are wide, and append's small steps would copy them many times.
			c.Rows = slices.Grow(c.Rows, max(4, 3*len(c.Rows)))
		}
		c.Rows = append(c.Rows, row)
		counts[row.Lane]++
		laneFull = laneFull || counts[row.Lane] == perLane
		c.Full = laneFull || followed
	})
}
