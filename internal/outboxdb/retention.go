package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

var purgeSQL = statement("purge")

// PurgeCursor lets a run of Purge calls skip the index entries of the rows
// that it has already deleted. The zero value starts at the oldest row.
type PurgeCursor struct{ from pgtype.Timestamptz }

// Purge deletes up to limit rows that have been final for longer than age.
func (q *Queue) Purge(ctx context.Context, cursor *PurgeCursor, age time.Duration, limit int) (deleted int, err error) {
	err = q.transact(ctx, func(b *pgx.Batch) {
		q.takeTurn(b, lockRetention)
		oneRow(b.Queue(purgeSQL, q.destination, cursor.from, age, limit), &deleted, &cursor.from)
	})
	return deleted, err
}
