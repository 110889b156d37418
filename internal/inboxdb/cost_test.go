package inboxdb

import (
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// backlog parks 10,000 messages that may not run. Its arguments are expressions of their number, n.
func backlog(consumer, key, waits string) string {
	return fmt.Sprintf(`INSERT INTO inbox.parked (consumer, key, reason, run_after, message_id, claim_id)
		SELECT %[1]s, convert_to(%[2]s, 'UTF8'), CASE WHEN %[3]s THEN 'waiting' ELSE 'failed' END, CASE WHEN %[3]s THEN now() END, n, n
		FROM generate_series(1, 10000) n;
		INSERT INTO inbox.claims (consumer, message_id, claimed_at) SELECT 'billing', 'old ' || n, '2000-01-01Z' FROM generate_series(1, 10000) n;`,
		consumer, key, waits)
}

func TestRowsReadDoNotFollowTheBacklog(t *testing.T) {
	const analyze, empty = `ANALYZE inbox.parked, inbox.claims;`, `TRUNCATE inbox.parked, inbox.claims;`
	oneKey := backlog(`'billing'`, `'a'`, `n > 1`)
	for shape, fill := range map[string]string{
		"one blocked key":      oneKey,
		"two blocked keys":     backlog(`'billing'`, `(n / 5001)::text`, `n NOT IN (1, 5001)`),
		"many failed keys":     backlog(`'billing'`, `least(n, 9990)::text`, `n > 9990`),
		"many failed, keyless": backlog(`'billing'`, `CASE WHEN n >= 9990 THEN 'a' END`, `n > 9990`),
		"another consumer's":   backlog(`'stock'`, `n::text`, `true`),
	} {
		for statistics, steps := range map[string]struct{ before, after string }{
			"fresh":           {``, analyze},
			"of empty tables": {analyze, ``},
			"of other rows":   {backlog(`'mail'`, `'z'`, `false`) + analyze + empty, ``},
			// A vacuum leaves this when it finds no row and cannot give the pages back.
			"of emptied tables": {``, `UPDATE pg_class SET reltuples = 0, relpages = 100 WHERE relnamespace = 'inbox'::regnamespace AND relname ~ '^(parked|claims)'`},
		} {
			t.Run(shape+", statistics "+statistics, func(t *testing.T) {
				t.Parallel()
				m := newMeter(t)
				m.exec(steps.before)
				m.exec(`VACUUM inbox.parked, inbox.claims`)
				for round := range 6 { // Postgres keeps a statement's sixth plan
					m.everyStatement(round, func(_ string, do func() error) { require.NoError(t, do()) })
				}
				m.exec(fill + steps.after)
				m.everyStatement(6, m.requireCheap)
			})
		}
	}
}

// meter counts what one connection reads.
type meter struct {
	*testing.T
	pool *pgxpool.Pool
}

func newMeter(t *testing.T) meter {
	pool, err := pgxpool.New(t.Context(), testenv.SharedPostgres(t).NewOutbox(t)+"&pool_max_conns=1")
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	m := meter{t, pool}
	m.exec(`ALTER TABLE inbox.parked SET (autovacuum_enabled = off); ALTER TABLE inbox.claims SET (autovacuum_enabled = off)`)
	return m
}

func (m meter) exec(statements string) {
	_, err := m.pool.Exec(m.Context(), statements)
	require.NoError(m, err)
}

// Pages count too, since a scan of a whole index reports only the rows that match.
func (m meter) readSoFar() (rows, pages int) {
	m.exec(`SELECT pg_stat_force_next_flush()`)
	require.NoError(m, m.pool.QueryRow(m.Context(), `
		SELECT sum(pg_stat_get_tuples_returned(oid)), sum(pg_stat_get_blocks_fetched(oid))
		FROM pg_class WHERE relnamespace = 'inbox'::regnamespace`).Scan(&rows, &pages))
	return rows, pages
}

func (m meter) requireCheap(name string, do func() error) {
	rowsBefore, pagesBefore := m.readSoFar()
	require.NoError(m, do(), name)
	rows, pages := m.readSoFar()
	assert.Less(m, rows-rowsBefore, 200, "rows read by %s", name)
	assert.Positive(m, pages-pagesBefore, name)
	most := 50
	if name == "lease" || name == "idle lease" || name == "expire" {
		most = 250
	}
	assert.Less(m, pages-pagesBefore, most, "pages read by %s", name)
}

// everyStatement takes two messages of one key through all that a consumer and an operator do.
func (m meter) everyStatement(round int, step func(name string, do func() error)) {
	ctx, store, consumer := m.Context(), New(m.pool, DefaultSchema), OnPgx(m.pool, pgx.ReadCommitted, DefaultSchema, "billing")
	key, digest := []byte("free"), fmt.Sprintf("%064d", 0)
	name := func(s string) string { return fmt.Sprint(s, round) }
	claim := func(id, want string, then func(Tx) error) func() error {
		return func() error {
			tx, state, err := consumer.Claim(ctx, name(id), digest, sql.NullTime{Time: time.Now(), Valid: true}, key, time.Minute)
			require.NoError(m, err)
			assert.Equal(m, want, state)
			return then(tx)
		}
	}
	commit := func(tx Tx) error { return tx.Commit(ctx) }
	step("claim", claim("done", "new", commit))
	step("claim of a copy", claim("done", "duplicate", commit))
	step("park", func() error {
		return consumer.Park(ctx, Row{MessageID: name("first"), Key: key, Headers: "{}"}, "failed", "")
	})
	step("claim of a blocked key", claim("second", "waiting", func(tx Tx) error { return tx.Rollback(ctx) }))
	for _, which := range []string{"park behind", "park of a copy"} {
		step(which, func() error {
			return consumer.Park(ctx, Row{MessageID: name("second"), Key: key, Headers: "{}"}, "waiting", "")
		})
	}
	var first, second int64
	require.NoError(m, m.pool.QueryRow(ctx, `SELECT min(id), max(id) FROM inbox.parked WHERE key = $1`, key).Scan(&first, &second))

	step("idle lease", func() error {
		_, _, err := consumer.Lease(ctx, time.Minute, true, 0)
		assert.ErrorIs(m, err, sql.ErrNoRows)
		return nil
	})
	step("list", func() error { _, err := store.List(ctx, Filter{}, first-4, 5); return err })
	step("show", func() error { _, err := store.Get(ctx, second); return err })
	step("history", func() error { _, err := store.History(ctx, name("first")); return err })
	step("retry behind", func() error {
		retried, err := store.Retry(ctx, Filter{IDs: []int64{second}})
		assert.Equal(m, Retried{Retried: 1, Behind: 1}, retried)
		return err
	})
	step("retry", func() error { _, err := store.Retry(ctx, Filter{IDs: []int64{first}}); return err })
	step("lease", func() error {
		id, _, err := consumer.Lease(ctx, time.Minute, true, 0)
		assert.Equal(m, first, id)
		return err
	})
	step("refund", func() error { return consumer.Refund(ctx, first, 1) })
	step("repark", func() error { return consumer.Repark(ctx, first, "failed", "", sql.NullInt64{}) })
	step("unpark", claim("first", "waiting", func(tx Tx) error {
		require.NoError(m, consumer.Unpark(ctx, tx, first))
		return tx.Commit(ctx)
	}))
	step("discard", func() error { _, err := store.Discard(ctx, []int64{second}); return err })
	step("expire", func() error { _, err := m.pool.Exec(ctx, `SELECT inbox.expire(10)`); return err })
}
