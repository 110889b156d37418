package outboxdb

import (
	"context"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Target is a message that a repair has chosen.
type Target struct {
	ID   uuid.UUID
	Seq  int64
	Lane int
}

// Repair is a retry, discard or replay in one destination.
type Repair struct {
	store       Store
	destination string
	action      int64
	statuses    []string
	sql         string
}

// StartRepair puts an action on record. It changes only messages of the filter's statuses.
func (s Store) StartRepair(ctx context.Context, verb Verb, destination string, f Filter, by Operator) (*Repair, error) {
	// The verb's file defines the rows "changed".
	r := &Repair{store: s, destination: destination, statuses: f.Statuses, sql: `WITH ` + statement(string(verb)) + `
		UPDATE outbox.actions SET messages = messages + (SELECT count(*) FROM changed) WHERE id = $5::bigint
		RETURNING (SELECT count(*) FROM changed)`}
	return r, s.write(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(`INSERT INTO outbox.actions (destination, action, actor, reason, selection)
			VALUES ($1, $2, $3, nullif($4, ''), $5) RETURNING id`, destination, verb, by.Name, by.Reason, f), &r.action)
	})
}

// Change waits for the one lane that the targets share, and changes those that still qualify.
func (r *Repair) Change(ctx context.Context, targets []Target) (changed int64, err error) {
	ids, seqs := idsAndSeqs(targets)
	err = r.store.write(ctx, func(b *pgx.Batch) {
		r.store.db.waitForLane(b, r.destination, targets[0].Lane)
		// Someone else's lock on a row must not keep the lane from the relays for long.
		b.Queue(`SET LOCAL lock_timeout = '2s'`)
		oneRow(b.Queue(r.sql, r.destination, ids, seqs, r.statuses, r.action), &changed)
		r.store.db.ring(b)
	})
	return changed, err
}

// Unsent counts the targets that wait for a relay, and those that are dead.
func (r *Repair) Unsent(ctx context.Context, targets []Target) (waiting, dead int, err error) {
	ids, _ := idsAndSeqs(targets)
	err = r.store.read(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(`
			SELECT count(*) FILTER (WHERE status IN ('pending', 'retrying', 'held')), count(*) FILTER (WHERE status = 'dead')
			FROM outbox.messages WHERE id = ANY ($2::uuid[]) AND destination || '' = $1`, r.destination, ids), &waiting, &dead)
	})
	return waiting, dead, err
}

func idsAndSeqs(targets []Target) (ids []pgtype.UUID, seqs []int64) {
	for _, t := range targets {
		ids, seqs = append(ids, pgtype.UUID{Bytes: t.ID, Valid: true}), append(seqs, t.Seq)
	}
	return ids, seqs
}
