package admin

import (
	"flag"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

var (
	fewRows  = flag.Int("few", 50_000, "retained rows in BenchmarkRetainedRows's smaller table")
	manyRows = flag.Int("many", 5_000_000, "retained rows in its larger table")
)

// fill writes sent rows, ten a key and a hundred a batch. Then come 100 dead
// rows, 1,000 held behind them, 1,000 pending and 10 discarded.
func (r *rig) fill(retained int) {
	r.exec(`INSERT INTO outbox.messages (topic, key, payload, status, created_at, sent_at)
		SELECT 't' || n % 5, 'k' || n / 10, repeat('x', 100), 'sent', at, at
		FROM generate_series(1, $1::int) n, LATERAL (SELECT now() - ($1::int - n) / 100 * interval '1s') t (at)`, retained)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload, status, last_error, closed_at)
		SELECT 't0', 'k' || i % 100, 'x', status, CASE status WHEN 'dead' THEN 'reason ' || i % 3 END,
		       CASE status WHEN 'discarded' THEN now() - interval '1 day' END
		FROM (VALUES ('dead', 100), ('held', 1000), ('pending', 1000), ('discarded', 10)) v (status, n), generate_series(1, n) i`)
}

// reads returns what the commands and the dashboard's pages ask for.
func (r *rig) reads() map[string]func() error {
	ctx := r.t.Context()
	var id string
	require.NoError(r.t, r.db.QueryRow(ctx, `SELECT id FROM outbox.messages WHERE status = 'dead' LIMIT 1`).Scan(&id))
	list := func(f Filter) func() error { return func() error { _, err := r.List(ctx, f, "", 0); return err } }
	return map[string]func() error{
		"status":         func() error { _, err := r.Status(ctx, ""); return err },
		"trace":          func() error { _, err := r.Trace(ctx, id, ""); return err },
		"dead-letters":   func() error { _, err := r.Groups(ctx, Filter{}, false, 0, 0); return err },
		"blocked-keys":   func() error { _, _, err := r.BlockedKeys(ctx, "", 0); return err },
		"preview":        func() error { _, err := r.Preview(ctx, Retry, Filter{}); return err },
		"list":           list(Filter{}),
		"list-id":        list(Filter{IDs: []string{id}}),
		"list-id-start":  list(Filter{IDStart: id[:4]}),
		"list-key":       list(Filter{Key: new("k7")}),
		"list-discarded": list(Filter{Statuses: []string{"discarded"}}),
		"list-no-match":  list(Filter{Topic: "absent"}),
		"list-time":      list(Filter{Statuses: []string{"sent"}, Until: time.Now().Add(-time.Minute)}),
	}
}

func TestRowsReadDoNotFollowTheRetainedRows(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	pool := openPool(t, r.url, 1)
	r.Admin = New(outboxdb.New(pool, outboxdb.DefaultSchema))
	r.exec(`ALTER TABLE outbox.messages SET (autovacuum_enabled = off)`)
	r.exec(`VACUUM ANALYZE outbox.messages`)
	r.fill(40_000)

	// The flush happens when its statement ends. Only this connection's counts
	// can arrive late, as the other flushes before the measuring starts.
	const flush = `SELECT pg_stat_force_next_flush()`
	readSoFar := func() (n int64) {
		_, err := pool.Exec(t.Context(), flush)
		require.NoError(t, err)
		require.NoError(t, pool.QueryRow(t.Context(), `
			SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid)::bigint
			FROM pg_stat_user_tables t WHERE relid = 'outbox.messages'::regclass`).Scan(&n))
		return n
	}
	for _, statistics := range []string{"of an empty table", "fresh"} {
		work := r.reads()
		for verb, f := range map[Verb]Filter{Retry: {Key: new("k1")}, Discard: {Key: new("k2"), Statuses: []string{"held"}}} {
			work[string(verb)] = func() error { r.do(verb, f); return nil }
		}
		work["preview-replay"] = func() error { r.plan(Replay, Filter{Key: new("k3")}); return nil }
		r.exec(flush)
		for name, do := range work {
			before := readSoFar()
			require.NoError(t, do(), name)
			read, most := readSoFar()-before, int64(3000)
			if name == "status" || name == "list-no-match" {
				most = 16_000
			}
			t.Logf("%s read %d rows, with statistics %s", name, read, statistics)
			assert.Positive(t, read, name)
			assert.Less(t, read, most, "%s, with statistics %s", name, statistics)
		}
		r.exec(`UPDATE outbox.messages SET status = 'held' WHERE key = 'k2' AND status = 'discarded'`)
		r.exec(`ANALYZE outbox.messages`)
	}
}

// BenchmarkRetainedRows runs each read on a small and a large table in turn.
// many/few is the ratio of their times.
func BenchmarkRetainedRows(b *testing.B) {
	prepare := func(retained int) map[string]func() error {
		r := newRig(b)
		r.fill(retained)
		r.exec(`VACUUM ANALYZE outbox.messages`)
		return r.reads()
	}
	tables := []map[string]func() error{prepare(*fewRows), prepare(*manyRows)}
	for _, name := range slices.Sorted(maps.Keys(tables[0])) {
		b.Run(name, func(b *testing.B) {
			var spent [2]time.Duration
			for _, reads := range tables {
				require.NoError(b, reads[name]()) // connects, and warms the caches
			}
			for b.Loop() {
				for i, reads := range tables {
					started := time.Now()
					require.NoError(b, reads[name]())
					spent[i] += time.Since(started)
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(spent[0].Seconds()*1000/float64(b.N), "ms-few")
			b.ReportMetric(spent[1].Seconds()*1000/float64(b.N), "ms-many")
			b.ReportMetric(spent[1].Seconds()/spent[0].Seconds(), "many/few")
		})
	}
}
