//go:build faults

package faults

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// reads is how many rows and index entries of the outbox Postgres has read.
// A backend reports its counts at the latest when it exits, so all must.
func reads(r *rig.Rig) int {
	r.T.Helper()
	r.DB.Reset()
	awaitTrue(r, "the other backends to exit", `SELECT count(*) = 0 FROM pg_stat_activity
		WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()`)
	return rig.Value[int](r, `SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid)::bigint
		FROM pg_stat_user_tables t WHERE relid = 'outbox.messages'::regclass`)
}

// One count of the history would read more than the whole run may, so a
// longer history would show nothing else.
func TestNothingReadsTheHistoryOfSentRows(t *testing.T) {
	t.Parallel()
	const history, rounds, rowsPerRound = 300_000, 30, 20
	r := rig.New(t, rig.Kafka)
	r.Exec(`INSERT INTO outbox.messages (topic, key, status, sent_at)
		SELECT 'old', 'k' || n % 50, 'sent', now() FROM generate_series(1, $1::int) n`, history)
	r.Exec(`VACUUM ANALYZE outbox.messages`)
	before := reads(r)

	// The short poll makes the sweep come round often.
	relays := []*rig.Relay{r.Start("RELAY_POLL_INTERVAL=200ms"), r.Start(), r.Start()}
	for _, relay := range relays {
		relay.AwaitReady()
	}
	for range rounds {
		r.Commit(rig.Spread(rowsPerRound, "k", 50)...)
		for _, relay := range relays {
			relay.Metric("outbox_relay_backlog_messages")
		}
		time.Sleep(250 * time.Millisecond)
	}
	awaitArrivals(r, rounds*rowsPerRound)
	for _, relay := range relays {
		stop(relay)
	}
	after := reads(r)
	t.Logf("%d reads beside %d sent rows", after-before, history)
	assert.Greater(t, after-before, rounds*rowsPerRound, "the statistics are missing")
	assert.Less(t, after-before, history/4)

	r.Count(`status = 'sent'`)
	assert.GreaterOrEqual(t, reads(r)-after, history, "a count must show in the measure")
	r.Audit(0)
}

// A plan that read the backlog, or all that was sent since the snapshot, would
// take hundreds of reads a row at this size.
func TestClaimsStayCheapWithStaleStatisticsUnderAnOldSnapshot(t *testing.T) {
	t.Parallel()
	const rows = 50_000
	for name, keys := range map[string]int{"one key": 1, "30 keys": 30, "all distinct": rows} {
		t.Run(name, func(t *testing.T) {
			r := rig.New(t, rig.Kafka)
			r.Exec(`ALTER TABLE outbox.messages SET (autovacuum_enabled = off); CREATE TABLE other (n int)`)
			r.Exec(`VACUUM ANALYZE outbox.messages`)
			report, writer := r.Begin(), r.Begin()
			_, reportErr := report.Exec(t.Context(), `SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM other`)
			_, writerErr := writer.Exec(t.Context(), `INSERT INTO other VALUES (1)`)
			require.NoError(t, errors.Join(reportErr, writerErr))
			relay := r.Start("RELAY_BATCH_SIZE=200", "RELAY_POLL_INTERVAL=1h")
			awaitTrue(r, "the relay to sleep", doorbellHeldSQL)

			r.Commit(rig.Spread(rows, "k", keys)...)
			rig.Await(t, "the backlog to drain", func() bool { return sentBy(relay) >= rows })
			stop(relay)
			require.NoError(t, errors.Join(report.Rollback(t.Context()), writer.Rollback(t.Context())))
			perRow := float64(reads(r)) / rows
			t.Logf("%.1f reads a row", perRow)
			assert.Greater(t, perRow, 1.0, "the statistics are missing")
			assert.Less(t, perRow, 50.0)
			r.Audit(0)
		})
	}
}

func sentBy(relay *rig.Relay) float64 {
	return relay.Metric("outbox_relay_publishes_total", `outcome="confirmed"`)
}
