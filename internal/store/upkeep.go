package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

const finalAt = `coalesce(sent_at, closed_at, created_at)`

// The outer test of the status counts when a row is revived meanwhile.
const purgeSQL = `
	WITH gone AS (
		DELETE FROM outbox.messages
		WHERE status || '' IN ('sent', 'discarded', 'expired', 'unconfirmed') AND ctid = ANY (ARRAY(
			SELECT ctid FROM outbox.messages
			WHERE destination = $1 AND status IN ('sent', 'discarded', 'expired', 'unconfirmed')
			  AND ` + finalAt + ` >= coalesce($2::timestamptz, '-infinity')
			  AND ` + finalAt + ` <= now() - $3::interval AND ` + myTurn + `
			ORDER BY ` + finalAt + ` LIMIT $4::int))
		RETURNING ` + finalAt + ` AS final_at
	)
	SELECT count(*), max(final_at) FROM gone`

// PurgeCursor lets a run of Purge calls skip the index entries of the rows
// that it has already deleted. The zero value starts at the oldest row.
type PurgeCursor struct{ from pgtype.Timestamptz }

// Purge deletes up to limit rows that have been final for longer than age.
func (s *Store) Purge(ctx context.Context, cursor *PurgeCursor, age time.Duration, limit int) (deleted int, err error) {
	err = s.transact(ctx, func(b *pgx.Batch) {
		s.takeTurn(b, lockRetention)
		oneRow(b.Queue(purgeSQL, s.destination, cursor.from, age, limit), &deleted, &cursor.from)
	})
	return deleted, err
}

// Each claim and doorbell carries its own limit in its name, so relays with
// different settings judge each other fairly.
const endOverdueSQL = `
	WITH overdue AS MATERIALIZED (
		SELECT pid FROM pg_stat_activity,
		     regexp_match(application_name, '^` + applicationName + ` (claim|doorbell) ([0-9]{1,9})ms$') name
		WHERE datname = current_database() AND usename = session_user
		  AND CASE name[1] WHEN 'claim' THEN xact_start ELSE query_start END
		      < now() - name[2]::int * interval '1.05 ms'
	)
	SELECT count(*) FILTER (WHERE pg_terminate_backend(pid)) FROM overdue`

// EndOverdue ends the claims and doorbells of this role's frozen relays, where
// the server's own timeouts could not, and returns how many.
func (s *Store) EndOverdue(ctx context.Context) (ended int, err error) {
	err = s.transact(ctx, func(b *pgx.Batch) { oneRow(b.Queue(endOverdueSQL), &ended) })
	return ended, err
}
