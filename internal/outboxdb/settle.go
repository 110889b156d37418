package outboxdb

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

const maxErrorBytes = 2000

// Rows are found by their place, which takes no index.
const theseRows = `unnest($2::tid[], $3::bigint[]) r (place, seq) WHERE m.ctid = r.place AND m.seq = r.seq AND m.destination || '' = $1`

// A row that someone changed by hand meanwhile keeps that change, unless it was sent.
const stillOpen = ` AND status || '' IN ('pending', 'retrying')`

// setStatus counts only the rows that have the status afterwards, whatever a trigger did to them.
func setStatus(status rules.Status, more, condition string) string {
	return fmt.Sprintf(`WITH changed AS (UPDATE outbox.messages m SET status = '%[1]s'%[2]s FROM %[3]s RETURNING status = '%[1]s' AS took)
		SELECT count(*) FILTER (WHERE took) FROM changed`, status, more, theseRows+condition)
}

var (
	noteFailureSQL = statement("note_failure")
	settleSQL      = map[rules.Status]string{
		rules.Sent:    setStatus(rules.Sent, `, sent_at = statement_timestamp()`, ""),
		rules.Held:    setStatus(rules.Held, "", stillOpen),
		rules.Expired: setStatus(rules.Expired, `, closed_at = statement_timestamp()`, stillOpen),
	}
)

const deleteSentSQL = `DELETE FROM outbox.messages m USING ` + theseRows

// The rows themselves are not locked, so one may have moved since it was read,
// or be gone and its id used again. The newcomer has another seq.
const findAgainSQL = `
	SELECT r.i, m.ctid FROM unnest($2::uuid[], $3::bigint[], $4::int[]) r (id, seq, i), LATERAL (
		SELECT ctid FROM outbox.messages
		WHERE destination = $1 AND id = r.id AND seq + 0 = r.seq AND NOT xmin = pg_current_xact_id()::xid FOR UPDATE) m`

const stillDueSQL = `
	SELECT count(*) FROM unnest($2::uuid[], $3::bigint[], $4::boolean[]) r (id, seq, may_be_due), LATERAL (
		SELECT FROM outbox.messages WHERE destination = $1 AND id = r.id AND seq + 0 = r.seq
		AND (status || '' = 'pending' OR status || '' = 'retrying' AND next_attempt_at <= now()) LIMIT 1) m
	WHERE NOT r.may_be_due`

// Settle implements Tx.
func (c *openClaim) Settle(ctx context.Context, batch *rules.Batch, deleteSent bool) error {
	var judged []int
	for i := range batch.Verdicts {
		if batch.Verdicts[i].Status != rules.Unchanged {
			judged = append(judged, i)
		}
	}
	// In the order of the table, so that each page is visited once.
	slices.SortFunc(judged, func(i, j int) int { return cmp.Compare(batch.Rows[i].Place, batch.Rows[j].Place) })
	stored, err := c.store(ctx, batch, judged, deleteSent)
	if err == nil && stored < len(judged) {
		err = c.storeMoved(ctx, batch, judged, deleteSent)
	}
	if err != nil {
		return err
	}
	b := &pgx.Batch{}
	c.queueRelease(b, batch.Releases())
	c.queueOutage(b, batch)
	c.hold.queueRenewal(b)
	if c.lockTimeout != 0 {
		b.Queue(`SELECT pg_stat_force_next_flush()`) // or these marks would show in a later Stamp, as someone else's
	}
	return c.commit(ctx, b)
}

// store writes the verdicts of some rows, and returns how many it found to write to.
func (c *openClaim) store(ctx context.Context, batch *rules.Batch, indexes []int, deleteSent bool) (int, error) {
	byStatus := map[rules.Status][]int{}
	for _, i := range indexes {
		byStatus[batch.Verdicts[i].Status] = append(byStatus[batch.Verdicts[i].Status], i)
	}
	b, stored := &pgx.Batch{}, 0
	for status, indexes := range byStatus {
		places, seqs := locate(batch.Rows, indexes)
		args, n := []any{c.destination, places, seqs}, 0
		sql, plain := settleSQL[status]
		if !plain {
			sql, args = noteFailureSQL, append(args, failureColumns(batch.Verdicts, indexes)...)
		}
		if status == rules.Sent && deleteSent {
			countRows(b.Queue(deleteSentSQL, args...), &stored)
		} else {
			eachRow(b.Queue(sql, args...), []any{&n}, func() { stored += n })
		}
	}
	if b.Len() == 0 {
		return 0, nil
	}
	err := c.send(ctx, b)
	return stored, err
}

// storeMoved finds by their ids the rows that store missed, and fails if any
// is then still due, since it would be sent again and again.
func (c *openClaim) storeMoved(ctx context.Context, batch *rules.Batch, indexes []int, deleteSent bool) error {
	var (
		ids      []string
		seqs     []int64
		moved    []int
		mayBeDue []bool
		i        int
		place    pgtype.TID
	)
	for _, i := range indexes {
		ids, seqs = append(ids, batch.Rows[i].ID), append(seqs, batch.Rows[i].Seq)
		// Whoever has made a spent row pending again wants it sent again.
		mayBeDue = append(mayBeDue, batch.Verdicts[i].Status == rules.Unconfirmed)
	}
	b := &pgx.Batch{}
	eachRow(b.Queue(findAgainSQL, c.destination, ids, seqs, indexes), []any{&i, &place}, func() {
		batch.Rows[i].Place, moved = placeOf(place), append(moved, i)
	})
	if err := c.send(ctx, b); err != nil {
		return err
	}
	if _, err := c.store(ctx, batch, moved, deleteSent); err != nil {
		return err
	}
	var left int
	b = &pgx.Batch{}
	oneRow(b.Queue(stillDueSQL, c.destination, ids, seqs, mayBeDue), &left)
	if err := c.send(ctx, b); err != nil || left == 0 {
		return err
	}
	return ignoredChange(left, len(indexes))
}

func failureColumns(verdicts []rules.Verdict, indexes []int) []any {
	var (
		statuses, causes, outcomes []string
		attempts, pushbacks        []int
		waits                      []time.Duration
		awaitsRoute                []bool
	)
	for _, i := range indexes {
		v := &verdicts[i]
		statuses, causes, outcomes = append(statuses, string(v.Status)), append(causes, storable(v.Err)), append(outcomes, v.Outcome.String())
		attempts, pushbacks = append(attempts, v.Attempts), append(pushbacks, v.Pushbacks)
		waits, awaitsRoute = append(waits, v.Wait), append(awaitsRoute, v.AwaitsRoute)
	}
	return []any{statuses, attempts, pushbacks, causes, waits, outcomes, awaitsRoute}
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
