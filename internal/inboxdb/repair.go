package inboxdb

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// ErrChanged means that a message is not as it was seen.
var ErrChanged = errors.New("a message has changed since it was shown, so nothing was done")

// AsSeen returns a Store that repairs only these messages, and only if nothing has written to one since.
func (s Store) AsSeen(messages []Summary) Store {
	s.seen = map[int64]string{}
	for _, m := range messages {
		s.seen[m.ID] = m.Version
	}
	return s
}

// repair is transact for a retry or a discard. It spells out their grants for a role that lacks one.
func (s Store) repair(ctx context.Context, work func(context.Context, pgx.Tx) error) error {
	err := s.transact(ctx, work)
	var role string
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); !ok || pgErr.Code != "42501" ||
		s.pool.QueryRow(ctx, `SELECT quote_ident(current_user)`).Scan(&role) != nil {
		return err
	}
	return fmt.Errorf("%w\nHave the schema's owner run:\nGRANT %s TO %s;\nGRANT %s TO %[3]s;", err,
		inSchema(s.schema, `SELECT, INSERT ON inbox.claims`), role, inSchema(s.schema, `SELECT, INSERT, UPDATE, DELETE ON inbox.parked, inbox.ready`))
}

// lock locks the messages that match, so that a write which then changes fewer was
// cut short. It returns their ids and ctids, and fails if an id of f is not among them.
func (s Store) lock(ctx context.Context, tx pgx.Tx, f Filter) (ids []int64, rows []string, err error) {
	var id int64
	var row, version string
	found, _ := tx.Query(ctx, inSchema(s.schema, `SELECT id, ctid::text, xmin::text FROM inbox.parked p WHERE `+matches+` ORDER BY id FOR UPDATE`), f.args()...)
	if _, err := pgx.ForEachRow(found, []any{&id, &row, &version}, func() error {
		if s.seen != nil && s.seen[id] != version {
			return ErrChanged
		}
		ids, rows = append(ids, id), append(rows, row)
		return nil
	}); err != nil {
		return nil, nil, err
	}
	for _, id := range f.IDs {
		if _, ok := slices.BinarySearch(ids, id); !ok { // it may have run meanwhile
			return nil, nil, fmt.Errorf("%w %d, so nothing was changed: it may have run already", ErrNotFound, id)
		}
	}
	return ids, rows, nil
}

// Retried counts what Retry did.
type Retried struct {
	Retried int `json:"retried"`
	Behind  int `json:"behind"` // of those, how many follow a message that still waits for an operator
}

// Retry makes messages due now, with no attempts counted.
func (s Store) Retry(ctx context.Context, f Filter) (r Retried, err error) {
	err = s.repair(ctx, func(ctx context.Context, tx pgx.Tx) error {
		ids, rows, err := s.lock(ctx, tx, f)
		if err != nil {
			return err
		}
		tag, err := tx.Exec(ctx, inSchema(s.schema, `UPDATE inbox.parked SET run_after = now(), attempts = 0 WHERE ctid = ANY ($1::text[]::tid[])`), rows)
		if err != nil {
			return err
		}
		if r.Retried = int(tag.RowsAffected()); r.Retried < len(rows) {
			return skipped("UPDATE", "parked")
		}
		// Each key is searched once, and no further than its last retried message.
		return tx.QueryRow(ctx, inSchema(s.schema, `
			SELECT count(*)
			FROM (SELECT consumer, key, array_agg(id) AS ids, max(id) AS last
			      FROM (SELECT consumer, key, id FROM inbox.parked WHERE id = ANY ($1) ORDER BY id) retried GROUP BY 1, 2) p,
			LATERAL (SELECT f.id FROM inbox.parked f WHERE `+sameKey+` AND f.id < p.last AND f.run_after IS NULL`+inKeyOrder+` LIMIT 1) stuck,
			unnest(p.ids) retried (id)
			WHERE retried.id > stuck.id`), ids).Scan(&r.Behind)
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
	err = s.repair(ctx, func(ctx context.Context, tx pgx.Tx) error {
		// Claim first and delete second, as a consumer does, so that the two cannot deadlock.
		// With the digest in the claim, another body under this id is parked as a conflict.
		_, err := tx.Exec(ctx, inSchema(s.schema, `
			INSERT INTO inbox.claims (consumer, message_id, body_sha256)
			SELECT consumer, claim_id, sha256(coalesce(body, '')) FROM inbox.parked WHERE id = ANY ($1) AND `+ownsItsID+` ORDER BY id
			ON CONFLICT DO NOTHING`), ids)
		if err != nil {
			return err
		}
		_, rows, err := s.lock(ctx, tx, Filter{IDs: ids})
		if err != nil {
			return err
		}
		var unclaimed bool
		if err := tx.QueryRow(ctx, inSchema(s.schema, `
			SELECT EXISTS (SELECT FROM inbox.parked p WHERE ctid = ANY ($1::text[]::tid[]) AND `+ownsItsID+` AND NOT EXISTS (
				SELECT FROM inbox.claims c WHERE c.message_id = p.claim_id AND c.consumer = p.consumer OFFSET 0))`), rows).Scan(&unclaimed); err != nil {
			return err
		} else if unclaimed {
			return skipped("INSERT", "claims")
		}
		gone, _ := tx.Query(ctx, inSchema(s.schema, `
			WITH gone AS (DELETE FROM inbox.parked WHERE ctid = ANY ($1::text[]::tid[]) RETURNING id, reason, `+ownsItsID+`)
			SELECT * FROM gone ORDER BY id`), rows)
		if discarded.Messages, err = pgx.CollectRows(gone, pgx.RowToStructByPos[discard]); err == nil && len(discarded.Messages) < len(rows) {
			return skipped("DELETE", "parked")
		}
		return err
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
			if err := tx.QueryRow(ctx, inSchema(s.schema, `SELECT inbox.expire($1)`), expiryBatch).Scan(&deleted); err != nil {
				return err
			}
			return tx.QueryRow(ctx, inSchema(s.schema, `SELECT extract(epoch FROM retention)::bigint FROM inbox.settings`)).Scan(&e.RetentionSeconds)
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
