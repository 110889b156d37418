package engine

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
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

// Entries that a scan checks and rejects are in no count of rows, so this counts pages.
// A walk of the backlog's index reads some 500, and a descent for each of two lanes 6.
func TestALookDoesNotWalkTheBacklog(t *testing.T) {
	r := newRig(t)
	const backlog, looks = 100_000, 200
	r.exec(`ALTER TABLE outbox.messages SET (autovacuum_enabled = off)`)
	pool, err := outboxdb.Address{URL: r.url}.Pool(outboxdb.DefaultSchema, "default", 1)
	require.NoError(t, err)
	defer pool.Close()
	queue := outboxdb.New(pool, outboxdb.DefaultSchema).Queue("default")
	require.NoError(t, queue.Prepare(t.Context()))
	// A backend reports its counts at the latest when it exits.
	pages := func() int64 {
		pool.Reset()
		r.await("its backend to exit", func() bool {
			return r.number(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'outbox-relay%'`) == 0
		})
		return r.number(`SELECT idx_blks_hit + idx_blks_read FROM pg_statio_user_indexes WHERE indexrelname = 'messages_pending'`)
	}
	_, err = pool.Exec(t.Context(), `INSERT INTO outbox.messages (topic) SELECT 't' FROM generate_series(1, $1::int)`, backlog)
	require.NoError(t, err)
	poll, err := queue.Poll(t.Context(), outboxdb.PollRequest{})
	require.NoError(t, err)
	before := pages()

	claim, err := queue.Claim(t.Context(), outboxdb.Request{Epoch: poll.Epoch, Floors: []outboxdb.Floor{poll.Lanes[0].Floor, poll.Lanes[1].Floor}, Timeout: time.Minute})
	require.NoError(t, err)
	for range looks {
		found, err := claim.Look(t.Context(), outboxdb.Look{Lanes: []int{0, 1}, First: backlog - 31, Limits: outboxdb.Limits{Rows: 100, Bytes: 1000}})
		assert.NoError(t, err)
		assert.Len(t, found.Rows, 2)
	}
	claim.End(t.Context())
	assert.InDelta(t, 11, (pages()-before)/looks, 9, "index pages a look")
}
