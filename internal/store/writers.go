package store

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// nextval keeps this lock to the end of the top transaction. A prepared
// transaction has no pid, but keeps its virtual id.
const writersSQL = `
	SELECT coalesce(array_agg(virtualtransaction), '{}') FROM pg_locks
	WHERE relation = 'outbox.messages_seq_seq'::regclass AND mode = 'RowExclusiveLock'
	  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`

// A snapshot lists open top-level transactions only, so this leaves out savepoints.
const transactionsSQL = `
	SELECT virtualtransaction, x::text::bigint FROM pg_locks, pg_snapshot_xip(pg_current_snapshot()) x
	WHERE virtualtransaction = ANY ($1::text[]) AND transactionid = x::xid AND mode = 'ExclusiveLock' AND granted`

// Transactions returns the transaction ids of those writers that are open and
// older than some finished transaction.
func (s *Store) Transactions(ctx context.Context, writers []string) (map[string]uint64, error) {
	ids := map[string]uint64{}
	return ids, s.transact(ctx, func(b *pgx.Batch) {
		var writer string
		var id uint64
		eachRow(b.Queue(transactionsSQL, writers), []any{&writer, &id}, func() { ids[writer] = id })
	})
}

const stillOpenSQL = `
	SELECT coalesce(array_agg(id), '{}') FROM unnest($1::bigint[]) id
	WHERE id = ANY (ARRAY(SELECT x::text::bigint FROM pg_snapshot_xip(pg_current_snapshot()) x))`

func queueStillOpen(b *pgx.Batch, ids []uint64, open *[]uint64) {
	if len(ids) > 0 {
		oneRow(b.Queue(stillOpenSQL, ids), open)
	}
}
