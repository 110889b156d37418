package inboxdb

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// requireAll fails if an id was not found, for instance because it has run meanwhile.
func requireAll(ids, found []int64) error {
	slices.Sort(found)
	for _, id := range ids {
		if _, ok := slices.BinarySearch(found, id); !ok {
			return fmt.Errorf("%w %d, so nothing was changed", ErrNotFound, id)
		}
	}
	return nil
}

// Retried counts what Retry did.
type Retried struct {
	Retried int `json:"retried"`
	Behind  int `json:"behind"` // of those, how many follow a message that still waits for an operator
}

// Retry makes messages due now, with no attempts counted.
func (s Store) Retry(ctx context.Context, f Filter) (r Retried, err error) {
	err = s.transact(ctx, func(ctx context.Context, tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, inSchema(s.schema, `UPDATE inbox.parked p SET run_after = now(), attempts = 0 WHERE `+matches+` RETURNING id`),
			f.IDs, f.Consumer, f.Reason)
		found, err := pgx.CollectRows(rows, pgx.RowTo[int64])
		if err != nil {
			return err
		}
		if err := requireAll(f.IDs, found); err != nil {
			return err
		}
		r.Retried = len(found)
		return tx.QueryRow(ctx, inSchema(s.schema, `
			SELECT count(*) FROM inbox.parked p
			JOIN (SELECT consumer, key, min(id) AS id FROM inbox.parked WHERE run_after IS NULL GROUP BY 1, 2) stuck USING (consumer, key)
			WHERE p.id = ANY ($1) AND stuck.id < p.id`), found).Scan(&r.Behind)
	})
	return r, err
}

// Discarded lists the messages that Discard deleted.
type Discarded struct {
	Messages []discard `json:"discarded"`
}

type discard struct {
	ID         int64  `json:"id"`
	Reason     string `json:"reason"`
	CopiesDone bool   `json:"later_copies_done"`
}

// ownsItsID holds for a parked message whose id Discard may claim, so that later
// copies count as done. It does not if there is no id, if another body has taken
// the id, or if the body is corrupt, since a sound copy may still come.
const ownsItsID = `coalesce(claim_id = message_id AND reason <> 'corrupt', false)`

// Discard deletes the messages, all or none, and claims the ids that they own.
func (s Store) Discard(ctx context.Context, ids []int64) (discarded Discarded, err error) {
	err = s.transact(ctx, func(ctx context.Context, tx pgx.Tx) error {
		// Claim first and delete second, as a consumer does, so that the two cannot deadlock.
		// With the digest in the claim, another body under this id is parked as a conflict.
		_, err := tx.Exec(ctx, inSchema(s.schema, `
			INSERT INTO inbox.claims (consumer, message_id, body_sha256)
			SELECT consumer, claim_id, sha256(coalesce(body, '')) FROM inbox.parked WHERE id = ANY ($1) AND `+ownsItsID+` ORDER BY id
			ON CONFLICT DO NOTHING`), ids)
		if err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, inSchema(s.schema, `
			WITH gone AS (DELETE FROM inbox.parked WHERE id = ANY ($1) RETURNING id, reason, `+ownsItsID+`)
			SELECT * FROM gone ORDER BY id`), ids)
		if discarded.Messages, err = pgx.CollectRows(rows, pgx.RowToStructByPos[discard]); err != nil {
			return err
		}
		var found []int64
		for _, d := range discarded.Messages {
			found = append(found, d.ID)
		}
		return requireAll(ids, found)
	})
	return discarded, err
}

// expiryBatch is how many old claims one transaction deletes.
const expiryBatch = 1000

// Expired counts what Expire did.
type Expired struct {
	Deleted          int64 `json:"deleted"`
	RetentionSeconds int64 `json:"retention_seconds"`
}

// Expire deletes the old claims in batches, and after each rests as long as it
// took. It stops early if it meets a consumer that is doing the same.
func (s Store) Expire(ctx context.Context) (e Expired, err error) {
	for {
		start, deleted := time.Now(), int64(0)
		err := s.transact(ctx, func(ctx context.Context, tx pgx.Tx) error {
			return tx.QueryRow(ctx, inSchema(s.schema, `SELECT inbox.expire($1), extract(epoch FROM retention)::bigint FROM inbox.settings`), expiryBatch).
				Scan(&deleted, &e.RetentionSeconds)
		})
		if err != nil {
			return e, err
		}
		if e.Deleted += deleted; deleted < expiryBatch {
			return e, nil
		}
		_ = wait.For(ctx, time.Since(start)) // the next batch reports an ended context
	}
}
