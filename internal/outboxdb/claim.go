package outboxdb

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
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

var lockLanesSQL, readBatchSQL, anyStuckSQL = statement("lock_lanes"), statement("read_batch"), statement("any_stuck")

// Claim locks those of the lanes that are free and reads a batch from them.
// Unless it fails, the caller must call End.
func (q *Queue) Claim(ctx context.Context, r Request) (*Claim, error) {
	var (
		claim    Claim
		locked   []int
		anyStuck bool
		open     []uint64
	)
	lanes, seqs, generations := columns(r.Floors)
	perLane := max(1, r.Rows/len(lanes))
	tx, err := q.open(ctx, readCommitted, r.Timeout, func(b *pgx.Batch) {
		b.Queue(markClaimSQL, millis(r.Timeout))
		oneRow(b.Queue(lockLanesSQL, q.destination, lanes, generations, r.Epoch), &locked, &claim.Now)
		// A later statement than the lock, so that it sees all that the lanes' last holder did.
		claim.read(b.Queue(readBatchSQL, q.destination, lanes, seqs, perLane, r.Bytes, r.Rows, int64(r.NoRetries),
			cmp.Or(r.Largest, math.MaxInt64)), perLane)
		oneRow(b.Queue(anyStuckSQL, q.destination), &anyStuck)
		queueStillOpen(b, r.Passed, &open) // after the read: what is open now was open then
	})
	if err != nil {
		return nil, err
	}
	if len(open) < len(r.Passed) {
		return &Claim{Settler: openClaim{q, tx}}, nil
	}
	claim.Settler = openClaim{q, tx}
	for _, lane := range locked {
		claim.Lanes |= 1 << lane
	}
	if anyStuck {
		b := &pgx.Batch{}
		claim.Stuck = q.queueStuck(b, keysOf(claim.Rows))
		if err := tx.send(ctx, b); err != nil {
			claim.End(ctx)
			return nil, err
		}
	}
	return &claim, nil
}

func (c *Claim) read(query *pgx.QueuedQuery, perLane int) {
	var (
		row      rules.Row
		key      pgtype.Text
		followed bool
		counts   [Lanes]int
		laneFull bool
		// These take infinity, as the zero time, where time.Time would fail the lane.
		createdAt, dueAt pgtype.Timestamptz
	)
	eachRow(query, []any{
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

const maxErrorBytes = 2000

// The rows themselves are not locked, so one may be deleted during its publish
// and its id used again. The newcomer has a higher seq than any that was read.
const theseRows = `destination = $1 AND id = ANY ($2::uuid[]) AND seq <= $3`

// A row that someone changed by hand meanwhile keeps that change.
const stillOpen = ` AND status || '' IN ('pending', 'retrying')`

const (
	markSentSQL   = `UPDATE outbox.messages SET status = 'sent', sent_at = statement_timestamp() WHERE ` + theseRows
	deleteSentSQL = `DELETE FROM outbox.messages WHERE ` + theseRows
	holdSQL       = `UPDATE outbox.messages SET status = 'held' WHERE ` + theseRows + stillOpen
	expireSQL     = `UPDATE outbox.messages SET status = 'expired', closed_at = statement_timestamp() WHERE ` + theseRows + stillOpen
	spendSQL      = `UPDATE outbox.messages SET status = 'unconfirmed', closed_at = statement_timestamp() WHERE ` + theseRows + stillOpen
)

var noteFailureSQL = statement("note_failure")

// failedFrom gives, for each status that follows a failure, those that the row may have before.
var failedFrom = map[rules.Status][]string{
	rules.Retrying: {"pending", "retrying"}, rules.Dead: {"pending", "retrying"}, rules.Unconfirmed: {"unconfirmed"},
}

type openClaim struct {
	queue *Queue
	*transaction
}

// Settle implements Settler.
func (c openClaim) Settle(ctx context.Context, batch *rules.Batch, deleteSent bool) error {
	q, b := c.queue, &pgx.Batch{}
	ids := map[rules.Status][]pgtype.UUID{}
	var lastSeq int64
	for i, v := range batch.Verdicts {
		row := &batch.Rows[i]
		parsed, err := uuid.Parse(row.ID)
		if err != nil {
			return err
		}
		id := pgtype.UUID{Bytes: parsed, Valid: true}
		lastSeq = max(lastSeq, row.Seq)
		if from, failed := failedFrom[v.Status]; failed {
			b.Queue(noteFailureSQL, q.destination, id, row.Seq,
				string(v.Status), v.Attempts, v.Pushbacks, storable(v.Err), v.Wait, v.Outcome.String(), from)
		} else {
			ids[v.Status] = append(ids[v.Status], id)
		}
	}
	queue := func(status rules.Status, sql string) {
		if len(ids[status]) > 0 {
			b.Queue(sql, q.destination, ids[status], lastSeq)
		}
	}
	if deleteSent {
		queue(rules.Sent, deleteSentSQL)
	} else {
		queue(rules.Sent, markSentSQL)
	}
	queue(rules.Expired, expireSQL)
	queue(rules.Held, holdSQL)
	q.queueRelease(b, batch.Releases())
	return c.commit(ctx, b)
}

// storable makes an error fit a text column, whatever the broker put in it.
func storable(err error) string {
	if err == nil {
		return "the sink gave no reason"
	}
	text := err.Error()
	if len(text) > maxErrorBytes {
		text = text[:maxErrorBytes] + "..."
	}
	return strings.ReplaceAll(strings.ToValidUTF8(text, "?"), "\x00", `\x00`)
}
