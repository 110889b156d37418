package engine

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// drain relays n new rows, and returns the index entries and table rows that
// Postgres read for each.
func (r *rig) drain(relay running, n int, key string) float64 {
	const readsSQL = `
		SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid)::bigint
		FROM pg_stat_user_tables t WHERE relid = 'outbox.messages'::regclass`
	r.exec(`INSERT INTO outbox.messages (topic, key) SELECT 't', `+key+` FROM generate_series(1, $1::int) n`, n)
	r.awaitArrivals(n)
	relay.stop()
	// A backend reports its counts at the latest when it exits.
	r.await("the relay's backends to exit", func() bool {
		return r.number(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'outbox-relay%'`) == 0
	})
	perRow := float64(r.number(readsSQL)) / float64(n)
	r.t.Logf("%.1f reads a row", perRow)
	assert.Greater(r.t, perRow, 1.0, "the statistics are missing")
	return perRow
}

// Without the floor, each claim walks all that was sent since the snapshot,
// which at this size is hundreds of reads a row. With it there are 10 to 30.
func TestReadsStayFlatUnderAnOldSnapshot(t *testing.T) {
	r := newRig(t)
	r.exec(`CREATE TABLE other (n int)`)
	r.begin(`SET TRANSACTION ISOLATION LEVEL REPEATABLE READ`, `SELECT FROM other`)
	r.begin(`INSERT INTO other VALUES (1)`)
	assert.Less(t, r.drain(r.start(Config{PollInterval: time.Second}), 500_000, `(n % 10000)::text`), 100.0)
}

// Plans from the empty table cost thousands of reads a row, and the right ones about 10.
func TestReadsFollowTheBatchWithStaleStatistics(t *testing.T) {
	for name, key := range map[string]string{"one key": `'K'`, "30 keys": `(n % 30)::text`, "all distinct": `n::text`} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(`ALTER TABLE outbox.messages SET (autovacuum_enabled = off)`)
			r.exec(`VACUUM ANALYZE outbox.messages`)
			relay := r.start(Config{BatchSize: 200})
			r.await("the relay to idle", relay.bell.armed.Load)
			assert.Less(t, r.drain(relay, 20_000, key), 100.0)
		})
	}
}
