package outboxdb

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLookingForASetbackReadsNoBacklog(t *testing.T) {
	t.Parallel()
	db, floors := renamedOutbox(t), ZeroFloors()
	_, seqs, generations := columns(floors[:])
	exec := func(sql string) { run(t, db, db.bind(sql)) }
	exec(`ANALYZE outbox.messages`)
	exec(`INSERT INTO outbox.messages (topic, key, status) SELECT 't', n, ('{pending,held}'::text[])[n % 2 + 1] FROM generate_series(1, 10000) n`)
	const fetchedSQL = `SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relid = 'outbox.messages'::regclass`
	for _, statistics := range []string{"stale", "fresh"} {
		var before, after int64
		require.NoError(t, db.transact(t.Context(), func(b *pgx.Batch) {
			oneRow(b.Queue(fetchedSQL), &before)
			b.Queue(behindSQL, "default", nil)
			b.Queue(pollLanesSQL, "default", seqs, generations)
			oneRow(b.Queue(fetchedSQL), &after)
		}))
		assert.InDelta(t, 2*Lanes, after-before, Lanes, "with %s statistics, little more than each lane's first row", statistics)
		exec(`ANALYZE outbox.messages`)
	}
}
