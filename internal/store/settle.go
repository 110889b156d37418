package store

import (
	"context"
	"errors"
	"strings"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

const maxErrorBytes = 2000

// The rows themselves are not locked, so one may be deleted during its publish
// and its id used again. The newcomer has a higher seq than any that was read.
const theseRows = `destination = $1 AND id = ANY ($2::uuid[]) AND seq <= $3`

// A row that someone changed by hand meanwhile keeps that change. The
// concatenation stops the planner from scanning a partial index for it.
const stillOpen = ` AND status || '' IN ('pending', 'retrying')`

const (
	markSentSQL   = `UPDATE outbox.messages SET status = 'sent', sent_at = statement_timestamp() WHERE ` + theseRows
	deleteSentSQL = `DELETE FROM outbox.messages WHERE ` + theseRows
	holdSQL       = `UPDATE outbox.messages SET status = 'held' WHERE ` + theseRows + stillOpen
	expireSQL     = `UPDATE outbox.messages SET status = 'expired', closed_at = statement_timestamp() WHERE ` + theseRows + stillOpen

	// A row keeps its last ten failures.
	noteFailure = `
		UPDATE outbox.messages
		SET status = $4, attempts = $5, pushbacks = $6, last_error = $7,
		    next_attempt_at = least(statement_timestamp() + $8::interval, expires_at),
		    failures = jsonb_path_query_array(coalesce(failures, '[]'), '$[last - 8 to last]')
		        || jsonb_build_object('at', statement_timestamp(), 'outcome', $9::text, 'error', $7::text)
		WHERE ` + theseRows
	failSQL     = noteFailure + stillOpen
	failOnceSQL = noteFailure + ` AND status || '' = 'unconfirmed'`

	spendSQL = `UPDATE outbox.messages SET status = 'unconfirmed', closed_at = statement_timestamp() WHERE ` + theseRows + stillOpen
)

var failureSQL = map[rules.Status]string{rules.Retrying: failSQL, rules.Dead: failSQL, rules.Unconfirmed: failOnceSQL}

// Spend marks rows unconfirmed before their only publish, all of them or none.
// It commits by itself, while their claim stays open.
func (s *Store) Spend(ctx context.Context, rows []*rules.Row) error {
	var ids []string
	var lastSeq, marked int64
	for _, row := range rows {
		ids, lastSeq = append(ids, row.ID), max(lastSeq, row.Seq)
	}
	tx, err := s.open(ctx, timeLeft(ctx), func(b *pgx.Batch) {
		b.Queue(`SET LOCAL lock_timeout = '1s'`)
		b.Queue(spendSQL, s.destination, ids, lastSeq).Exec(func(tag pgconn.CommandTag) error {
			marked = tag.RowsAffected()
			return nil
		})
	})
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	if marked != int64(len(rows)) {
		return errors.New("someone else has changed a claimed row")
	}
	return tx.commit(ctx, &pgx.Batch{})
}

// Settle implements Settler.
func (tx *transaction) Settle(ctx context.Context, batch *rules.Batch, deleteSent bool) error {
	s := tx.store
	b := &pgx.Batch{}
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
		if sql, failed := failureSQL[v.Status]; failed {
			b.Queue(sql, s.destination, []pgtype.UUID{id}, row.Seq,
				string(v.Status), v.Attempts, v.Pushbacks, storable(v.Err), v.Wait, v.Outcome.String())
		} else {
			ids[v.Status] = append(ids[v.Status], id)
		}
	}
	queue := func(status rules.Status, sql string) {
		if len(ids[status]) > 0 {
			b.Queue(sql, s.destination, ids[status], lastSeq)
		}
	}
	if deleteSent {
		queue(rules.Sent, deleteSentSQL)
	} else {
		queue(rules.Sent, markSentSQL)
	}
	queue(rules.Expired, expireSQL)
	queue(rules.Held, holdSQL)
	s.queueRelease(b, batch.Releases())
	return tx.commit(ctx, b)
}

// IsLockTimeout reports whether Settle failed because someone else's open
// transaction has changed or locked one of the rows.
func IsLockTimeout(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == "55P03"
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
