package admin

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// chunkRows is the most rows that one transaction changes under a lane's lock.
const chunkRows = 1000

// Result is what an action did. It counts what was committed, also beside an error.
type Result struct {
	Changed int64 `json:"changed"`
	// Skipped counts the messages that had moved on since the preview.
	Skipped int64 `json:"skipped"`
}

// Options adjusts Apply.
type Options struct {
	// Rate is the most messages a second that a replay sends. It has no default.
	Rate int
	// Progress, if set, is called after each step.
	Progress func(Result)
}

// The seq tells a row from a later one with its id. The concatenations leave
// the primary key as the only way in.
const (
	chosenRows = `, action_ids = action_ids || @action::bigint
		WHERE id = ANY (@ids::uuid[]) AND destination || '' = @destination AND seq = ANY (@seqs::bigint[])
		  AND status || '' = ANY (@statuses::text[])`
	notExpired = ` AND (expires_at <= statement_timestamp()) IS NOT TRUE`
	thisLane   = `destination = @destination AND lane = @lane::smallint`
	recordSQL  = `
		UPDATE outbox.actions SET messages = messages + (SELECT count(*) FROM changed) WHERE id = @action::bigint
		RETURNING (SELECT count(*) FROM changed)`
)

// reopen lowers the relays' floors to the rows that became pending.
func reopen(rows string) string {
	return `reopened AS (
		UPDATE outbox.lanes SET generation = generation + 1, reopened_seq = (SELECT min(seq) FROM ` + rows + `)
		WHERE ` + thisLane + ` AND EXISTS (SELECT FROM ` + rows + `))`
}

var changeSQL = map[Verb]string{
	// A retrying row goes on holding its key until it is sent.
	Retry: `WITH changed AS (
		UPDATE outbox.messages SET status = 'retrying', attempts = 0, pushbacks = 0, next_attempt_at = now()` +
		chosenRows + notExpired + ` RETURNING seq)` + recordSQL,

	// The next held row of each key becomes pending. A relay checks that row
	// again, and frees the others as it goes.
	Discard: `WITH changed AS (
		UPDATE outbox.messages SET status = 'discarded', closed_at = statement_timestamp()` + chosenRows + ` RETURNING key, seq
	), freed AS (
		UPDATE outbox.messages SET status = 'pending'
		WHERE destination || '' = @destination AND status || '' = 'held' AND id = ANY (ARRAY(
			SELECT first.id FROM (SELECT key, min(seq) AS first FROM changed GROUP BY key) k, LATERAL (
				SELECT id FROM outbox.messages
				WHERE ` + thisLane + ` AND status = 'held' AND key = k.key AND seq > k.first AND seq <> ALL (@seqs::bigint[])
				ORDER BY seq LIMIT 1) first))
		RETURNING seq
	), ` + reopen("freed") + recordSQL,

	Replay: `WITH changed AS (
		UPDATE outbox.messages SET status = 'pending', replays = replays + 1, first_sent_at = coalesce(first_sent_at, sent_at),
		       sent_at = NULL, attempts = 0, pushbacks = 0, next_attempt_at = now()` + chosenRows + notExpired + ` RETURNING seq
	), ` + reopen("changed") + recordSQL,
}

// Apply carries out a plan in short transactions, beside running relays. Each
// holds one lane's lock, and so waits for a claim in flight.
func (a *Admin) Apply(ctx context.Context, p *Plan, by Operator, options Options) (Result, error) {
	if err := by.check(p.Verb); err != nil {
		return Result{}, err
	}
	for _, destination := range slices.Sorted(maps.Keys(p.targets)) {
		if p.Verb == Replay {
			if err := a.checkReplay(ctx, destination, options.Rate); err != nil {
				return Result{}, err
			}
		}
	}
	w := &work{Admin: a, plan: p, options: options}
	for _, w.destination = range slices.Sorted(maps.Keys(p.targets)) {
		err := a.transact(ctx, writing, func(b *pgx.Batch) {
			oneRow(b.Queue(`INSERT INTO outbox.actions (destination, action, actor, reason, selection)
				VALUES ($1, $2, $3, nullif($4, ''), $5) RETURNING id`, w.destination, p.Verb, by.Name, by.Reason, p.filter), &w.action)
		})
		if err != nil {
			return w.result, err
		}
		if p.Verb == Replay {
			err = w.replay(ctx, p.targets[w.destination])
		} else {
			err = w.change(ctx, p.targets[w.destination])
		}
		if err != nil {
			return w.result, err
		}
	}
	return w.result, nil
}

// work is a plan being carried out.
type work struct {
	*Admin
	plan        *Plan
	options     Options
	destination string
	action      int64
	result      Result
}

// change takes targets in seq order.
func (w *work) change(ctx context.Context, targets []target) error {
	var byLane [outboxdb.Lanes][]target
	for _, t := range targets {
		byLane[t.lane] = append(byLane[t.lane], t)
	}
	for lane, targets := range byLane {
		// Discarding a key's first row would let the next, also to be discarded, go out.
		if w.plan.Verb == Discard {
			slices.Reverse(targets)
		}
		for chunk := range slices.Chunk(targets, chunkRows) {
			if err := ctx.Err(); err != nil {
				return err
			}
			// An interrupt waits for the commit, so that the result is true.
			changed, err := w.changeChunk(context.WithoutCancel(ctx), lane, chunk)
			if err != nil {
				return err
			}
			w.result.Changed += changed
			w.result.Skipped += int64(len(chunk)) - changed
			if w.options.Progress != nil {
				w.options.Progress(w.result)
			}
		}
	}
	return nil
}

func (w *work) changeChunk(ctx context.Context, lane int, chunk []target) (changed int64, err error) {
	args := w.args(chunk)
	args["lane"], args["action"], args["statuses"] = lane, w.action, w.plan.filter.Statuses
	err = w.transact(ctx, writing, func(b *pgx.Batch) {
		b.Queue(`SELECT FROM outbox.lanes WHERE `+thisLane+` FOR UPDATE`, args)
		// Someone else's lock on a row must not keep the lane from the relays for long.
		b.Queue(`SET LOCAL lock_timeout = '2s'`)
		oneRow(b.Queue(changeSQL[w.plan.Verb], args), &changed)
		b.Queue(`NOTIFY outbox`)
	})
	return changed, err
}

func (w *work) args(chunk []target) pgx.NamedArgs {
	ids, seqs := make([]pgtype.UUID, len(chunk)), make([]int64, len(chunk))
	for i, t := range chunk {
		ids[i], seqs[i] = pgtype.UUID{Bytes: t.id, Valid: true}, t.seq
	}
	return pgx.NamedArgs{"destination": w.destination, "ids": ids, "seqs": seqs}
}
