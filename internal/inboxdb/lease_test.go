package inboxdb

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The search takes short cuts, so compare it with the plain statement of what it should find.
func TestALeaseTakesTheOldestMessageThatMayRun(t *testing.T) {
	ctx, pool := t.Context(), newPool(t, `SELECT`)
	conn, err := pool.Acquire(ctx)
	require.NoError(t, err)
	defer conn.Release()
	leases := 0
	for seed := range 40 {
		_, err := conn.Exec(ctx, `WITH gone AS (DELETE FROM inbox.parked) SELECT setseed($1::int / 100.0)`, seed)
		require.NoError(t, err)
		_, err = conn.Exec(ctx, `
			INSERT INTO inbox.parked (consumer, reason, key, run_after)
			SELECT (ARRAY['a', 'b', 'b', 'b', 'b', 'c'])[1 + floor(random() * 6)], 'failed',
			       int4send(nullif(floor(random() ^ 4 * 8)::int, 5)),
			       CASE WHEN n > 10 AND random() > 0.1 THEN now() + (random() - 0.9) * interval '1 day' END
			FROM generate_series(1, 100) n`)
		require.NoError(t, err)
		inOrder := seed%10 != 0
		for after := int64(0); ; leases++ {
			var want, got int64
			require.NoError(t, conn.QueryRow(ctx, `
				SELECT coalesce(min(id), 0) FROM inbox.parked p WHERE consumer = 'b' AND id > $1 AND run_after <= now()
				AND NOT EXISTS (SELECT FROM inbox.parked f WHERE $2 AND f.consumer = 'b' AND f.key = p.key AND f.id < p.id)`, after, inOrder).Scan(&want))
			require.NoError(t, conn.QueryRow(ctx, `SELECT coalesce((SELECT id FROM inbox.lease_parked('b', '1 min', $2, $1)), 0)`, after, inOrder).Scan(&got))
			require.Equal(t, want, got, "seed %d, after %d", seed, after)
			if after = got; got == 0 {
				break
			}
			_, err = conn.Exec(ctx, `SELECT inbox.unpark($1) WHERE random() < 0.7`, got)
			require.NoError(t, err)
		}
	}
	require.Greater(t, leases, 200)
}

func TestManyBlockedKeysCostAStepEachAndNotEachMessage(t *testing.T) {
	m := newMeter(t)
	m.exec(backlog(`'billing'`, `(n % 100)::text`, `n > 100`) + `ANALYZE inbox.parked; SELECT inbox.park('billing', 'waiting', key => 'free')`)
	before, _ := m.readSoFar()
	var key string
	require.NoError(t, m.pool.QueryRow(t.Context(), `SELECT encode(key, 'escape') FROM inbox.lease_parked('billing', '1 min')`).Scan(&key))
	require.Equal(t, "free", key)
	after, _ := m.readSoFar()
	require.Less(t, after-before, 600)
}
