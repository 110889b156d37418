package inboxdb

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// Subject says whose messages to erase.
type Subject struct {
	Key        []byte
	MessageIDs []string
	Numbers    []int64 // in inbox.parked
}

// Erasable is one consumer's copy of a message, or what is left of it.
type Erasable struct {
	ID        int64  `json:"id,omitempty"` // in inbox.parked, if it is there
	Consumer  string `json:"consumer"`
	MessageID string `json:"message_id"`
	Reason    string `json:"reason,omitempty"`
	Key       []byte `json:"-"`
	Aliased   bool   `json:"-"` // it runs as parked-ID
	// Processed means that it has a claim: it has had its effect, or was discarded.
	Processed bool `json:"processed"`
	Erased    bool `json:"-"` // by an earlier command
}

//go:embed sql/erasable.sql
var erasableSQL string

// Erasables returns up to most of a subject's messages, the oldest first.
func (s Store) Erasables(ctx context.Context, who Subject, most int) ([]Erasable, error) {
	return collect[Erasable](ctx, s, erasableSQL, who.Key, who.MessageIDs, who.Numbers, most)
}

// strayEntries ends a statement on the entries of inbox.ready that hold one of the digests $1, and lead to no message.
const strayEntries = ` FROM inbox.ready WHERE key_digest = ANY ($1::bytea[]) AND inbox.first_from(consumer, key_digest, 0) IS NULL
	AND inbox.require_every_row('inbox.ready')`

func digests(keys ...[]byte) (all [][]byte) {
	for _, key := range keys {
		digest := sha256.Sum256(key)
		all = append(all, digest[:])
	}
	return all
}

// StrayEntries counts the digests of a key that have outlasted its messages.
func (s Store) StrayEntries(ctx context.Context, key []byte) (n int, err error) {
	err = s.transact(ctx, func(ctx context.Context, tx pgx.Tx) error {
		return tx.QueryRow(ctx, inSchema(s.schema, `SELECT count(*)`+strayEntries), digests(key)).Scan(&n)
	})
	return n, err
}

// Erasure goes on record with its first change.
type Erasure struct {
	Actor, Reason string
	// Parked has the numbers of other messages that shared an erased id, and now wait for an operator.
	Parked []int64
	id     int64
}

// claimID is the name under which a consumer claims a message.
type claimID struct{ consumer, id string }

// claimIDs has two for a message that may run under a name of its own.
func (m Erasable) claimIDs() (ids []claimID) {
	if m.Aliased {
		ids = append(ids, claimID{m.Consumer, fmt.Sprint("parked-", m.ID)})
	}
	if m.MessageID != "" {
		ids = append(ids, claimID{m.Consumer, m.MessageID})
	}
	return ids
}

// The statements of an erasure take the consumers and the ids of its claims as $1 and $2.
const (
	claimIDs = `(SELECT DISTINCT * FROM unnest($1::text[], $2::text[])) e (consumer, id)`
	// This waits for a handler that is at work on the message.
	claimErased = `
		INSERT INTO inbox.claims (consumer, message_id, claimed_at) SELECT consumer, id, inbox.erased_time() FROM ` + claimIDs + `
		ORDER BY 1, 2 ON CONFLICT DO NOTHING`
	// Another body under an erased id would pass for a duplicate once the digest is gone, and be lost.
	setRivalsApart = `
		UPDATE inbox.parked SET reason = 'conflict', error = 'its id came before with a different body', run_after = NULL, receipt = NULL, claim_id = NULL
		WHERE id = ANY (ARRAY(
			SELECT p.id FROM ` + claimIDs + `,
			LATERAL (SELECT * FROM inbox.claims WHERE message_id = e.id AND consumer = e.consumer OFFSET 0) c,
			LATERAL (SELECT * FROM inbox.parked WHERE message_id = e.id AND (consumer = e.consumer AND claim_id = e.id) IS TRUE OFFSET 0) p
			WHERE p.id <> ALL ($3::bigint[]) AND (c.claimed_at = inbox.erased_time() OR c.body_sha256 <> sha256(coalesce(p.body, '')))))
		RETURNING id`
	// Consumers may delete and insert claims, but not update them.
	dropClaims = `
		DELETE FROM inbox.claims WHERE ctid = ANY (ARRAY(
			SELECT (SELECT ctid FROM inbox.claims WHERE message_id = e.id AND consumer = e.consumer AND claimed_at <> inbox.erased_time())
			FROM ` + claimIDs + `))
		RETURNING consumer, message_id`
	// A handler that had the message from the broker may have parked it since the preview.
	dropLateCopies = `
		DELETE FROM inbox.parked WHERE id = ANY (ARRAY(
			SELECT p.id FROM ` + claimIDs + `, LATERAL (SELECT id FROM inbox.parked WHERE message_id = e.id AND (consumer = e.consumer) IS TRUE OFFSET 0) p))`
	dropStarts = `
		DELETE FROM inbox.starts WHERE ctid = ANY (ARRAY(
			SELECT (SELECT ctid FROM inbox.starts WHERE message_id = e.id AND consumer = e.consumer) FROM ` + claimIDs + `))`
	anyUnerased = `
		SELECT EXISTS (SELECT FROM ` + claimIDs + ` WHERE NOT EXISTS (
		           SELECT FROM inbox.claims WHERE message_id = e.id AND consumer = e.consumer AND claimed_at = inbox.erased_time() OFFSET 0)),
		       EXISTS (SELECT FROM inbox.parked WHERE id = ANY ($3::bigint[]))`
)

// Erase deletes messages, all or none, and leaves for each a claim that holds only its id. It
// waits for handlers that have them, and updates Processed. key is the subject's, if it has one.
// An interrupt waits for the commit, so that the result is true.
func (s Store) Erase(ctx context.Context, e *Erasure, messages []Erasable, key []byte) error {
	// Receivers queue behind its wait for a lock, so that is short, and they catch up in the pauses.
	const tries, pause = 8, 500 * time.Millisecond
	for try := 1; ; try++ {
		err := s.tryErase(context.WithoutCancel(ctx), e, messages, key)
		if SQLState(err) != "55P03" {
			return err
		} else if try == tries {
			return fmt.Errorf("another transaction that has stored or locked a message of the inbox stayed open through %d tries; "+
				"let it end, or find it in pg_stat_activity by its xact_start: %w", tries, err)
		}
		if err := wait.For(ctx, pause); err != nil {
			return err
		}
	}
}

func (s Store) tryErase(ctx context.Context, e *Erasure, messages []Erasable, key []byte) error {
	var consumers, ids, unstoredConsumers, unstoredIDs []string
	numbers, keys := []int64{}, [][]byte{key}
	for _, m := range messages {
		numbers, keys = append(numbers, m.ID), append(keys, m.Key)
		if m.ID == 0 {
			unstoredConsumers, unstoredIDs = append(unstoredConsumers, m.Consumer), append(unstoredIDs, m.MessageID)
		}
		for _, c := range m.claimIDs() {
			consumers, ids = append(consumers, c.consumer), append(ids, c.id)
		}
	}
	claimed := map[claimID]bool{}
	erasure, parked := e.id, []int64(nil)
	err := s.transact(ctx, func(ctx context.Context, tx pgx.Tx) error {
		if erasure == 0 {
			const record = `INSERT INTO inbox.erasures (actor, reason) VALUES ($1, nullif($2, '')) RETURNING id`
			if err := tx.QueryRow(ctx, inSchema(s.schema, record), e.Actor, e.Reason).Scan(&erasure); err != nil {
				return err
			}
		}
		b := &pgx.Batch{}
		queue := func(sql string, args ...any) *pgx.QueuedQuery { return b.Queue(inSchema(s.schema, sql), args...) }
		// The claims and then the rows, as a consumer locks them.
		queue(claimErased, consumers, ids)
		// From here on inbox.park waits, so nothing may take long.
		queue(`SET LOCAL lock_timeout = '250ms'`)
		queue(`SELECT pg_advisory_xact_lock(1768841839, 2)`)
		queue(dropLateCopies, unstoredConsumers, unstoredIDs)
		queue(setRivalsApart, consumers, ids, numbers).Query(func(rows pgx.Rows) (err error) {
			parked, err = pgx.CollectRows(rows, pgx.RowTo[int64])
			return err
		})
		queue(dropClaims, consumers, ids).Query(func(rows pgx.Rows) error {
			var c claimID
			_, err := pgx.ForEachRow(rows, []any{&c.consumer, &c.id}, func() error { claimed[c] = true; return nil })
			return err
		})
		queue(claimErased, consumers, ids)
		queue(`DELETE FROM inbox.parked WHERE id = ANY ($1::bigint[])`, numbers)
		queue(dropStarts, consumers, ids)
		queue(`DELETE`+strayEntries, digests(keys...))
		queue(`UPDATE inbox.erasures SET messages = messages + $2 WHERE id = $1`, erasure, len(messages))
		var unclaimed, stored bool
		queue(anyUnerased, consumers, ids, numbers).QueryRow(func(row pgx.Row) error { return row.Scan(&unclaimed, &stored) })
		switch err := tx.SendBatch(ctx, b).Close(); {
		case err != nil:
			return err
		case unclaimed:
			return skipped("a write", "claims")
		case stored:
			return skipped("DELETE", "parked")
		}
		return nil
	})
	if err != nil {
		return err
	}
	e.id, e.Parked = erasure, append(e.Parked, parked...)
	for i, m := range messages {
		messages[i].Processed = m.Processed || claimed[m.claimIDs()[0]]
	}
	return nil
}
