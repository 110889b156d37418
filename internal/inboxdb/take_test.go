package inboxdb

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// everyTake takes two messages of one key through receive, take, fail and finish.
// With a backlog that may run, take gives one of those instead.
func (m meter) everyTake(round int, step func(name string, do func() error)) {
	var receipt string
	call := func(name, statement string, args ...any) {
		step(name, func() error { _, err := m.pool.Exec(m.Context(), statement, args...); return err })
	}
	take := func() {
		step("take", func() error {
			return m.pool.QueryRow(m.Context(), `SELECT receipt FROM inbox.take('billing')`).Scan(&receipt)
		})
	}
	for _, id := range []string{"first", "second", "first"} {
		call("receive", `SELECT inbox.receive('billing', $1, 'body', 'free')`, fmt.Sprint(id, round))
	}
	take()
	call("fail", `SELECT inbox.fail($1, 'declined')`, receipt)
	for range 2 {
		take()
		call("finish", `SELECT 1 / inbox.finish($1)::int`, receipt)
	}
	call("idle take", `SELECT FROM inbox.take('idle')`)
}

func (m meter) requireCheapTake(name string, do func() error) {
	rowsBefore, pagesBefore := m.readSoFar()
	require.NoError(m, do(), name)
	rows, pages := m.readSoFar()
	assert.Less(m, rows-rowsBefore, 50, "rows read by %s", name)
	assert.Positive(m, pages-pagesBefore, name)
	assert.Less(m, pages-pagesBefore, 120, "pages read by %s", name)
}

func newTakeMeter(t *testing.T) meter {
	t.Parallel()
	m := newMeter(t)
	m.exec(`ALTER TABLE inbox.ready SET (autovacuum_enabled = off); SELECT inbox.configure('billing', retry_min => '0')`)
	return m
}

func TestRowsReadByTakeDoNotFollowTheBacklog(t *testing.T) {
	const analyze = `ANALYZE inbox.parked, inbox.claims, inbox.ready;`
	for shape, fill := range map[string]string{
		"behind a parked one": backlog(`'billing'`, `'a'`, `n > 1`),
		"of one key":          backlog(`'billing'`, `'a'`, `true`),
		"of many keys":        backlog(`'billing'`, `n::text`, `true`),
		"another consumer's":  backlog(`'stock'`, `n::text`, `true`),
	} {
		for statistics, steps := range map[string]struct{ before, after string }{
			"fresh":             {``, analyze},
			"of empty tables":   {analyze, ``},
			"of emptied tables": {``, `UPDATE pg_class SET reltuples = 0, relpages = 100 WHERE relnamespace = 'inbox'::regnamespace AND relname ~ '^(parked|claims|ready)'`},
		} {
			t.Run(shape+", statistics "+statistics, func(t *testing.T) {
				m := newTakeMeter(t)
				m.exec(steps.before)
				for round := range 6 {
					m.everyTake(round, func(_ string, do func() error) { require.NoError(t, do()) })
				}
				m.exec(fill + steps.after)
				m.everyTake(6, m.requireCheapTake)
			})
		}
	}
}

func TestRowsReadByTakeDoNotFollowWhatPassedAnOpenTransaction(t *testing.T) {
	for holder, statement := range map[string]string{"snapshot": `SELECT 1`, "writer": `SELECT pg_current_xact_id()`} {
		for shape, key := range map[string]string{"one key": `'a'`, "many keys": `n::text`} {
			t.Run(holder+", "+shape, func(t *testing.T) {
				m := newTakeMeter(t)
				old, err := pgx.ConnectConfig(t.Context(), m.pool.Config().ConnConfig)
				require.NoError(t, err)
				defer func() { _ = old.Close(context.Background()) }()
				_, err = old.Exec(t.Context(), `BEGIN ISOLATION LEVEL REPEATABLE READ; `+statement)
				require.NoError(t, err)

				m.exec(backlog(`'billing'`, key, `true`))
				m.exec(`DO $$ BEGIN FOR n IN 1..500 LOOP
					ASSERT (SELECT inbox.finish(receipt) FROM inbox.take('billing'));
					COMMIT;
				END LOOP; END $$`)
				// A connection starts over each minute, which a slow machine could otherwise reach here.
				m.exec(`RESET ALL; SELECT inbox.finish(receipt) FROM inbox.take('billing')`)
				m.everyTake(0, m.requireCheapTake)
			})
		}
	}
}

// Keys are few and their queues short, so that arrivals keep meeting handlers.
func TestRivalWorkersGiveOneEffectEachInOrder(t *testing.T) {
	const messages = 600
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead} {
		t.Run(string(level), func(t *testing.T) {
			t.Parallel()
			pool, err := pgxpool.New(t.Context(), testenv.SharedPostgres(t).NewOutbox(t)+"&pool_max_conns=8")
			require.NoError(t, err)
			defer pool.Close()
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			_, err = pool.Exec(ctx, `CREATE TABLE effects (turn serial, n int, key bytea); SELECT inbox.configure('billing', 1000, '0', '0')`)
			require.NoError(t, err)

			group, ctx := errgroup.WithContext(ctx)
			done := make(chan struct{}, 2*messages)
			working, stop := context.WithCancel(ctx)
			for range 4 {
				group.Go(func() error { return workCarelessly(ctx, working, pool, level, done) })
			}
			group.Go(func() error {
				defer stop()
				for n := range messages + 3 {
					if n >= 3 {
						select {
						case <-done:
						case <-ctx.Done():
							return fmt.Errorf("a message is stranded: %w", ctx.Err())
						}
					}
					for _, copyOf := range []int{n, max(0, n-2)} {
						if _, err := pool.Exec(ctx, `SELECT inbox.receive('billing', $1::int::text, '', ($1 % 5 / 3)::text::bytea) WHERE $1 < $2::int`, copyOf, messages); err != nil {
							return err
						}
					}
				}
				return nil
			})
			require.NoError(t, group.Wait())

			var effects, distinct, reordered, left int
			require.NoError(t, pool.QueryRow(t.Context(), `
				SELECT count(*), count(DISTINCT n), count(*) FILTER (WHERE n < before), (SELECT count(*) FROM inbox.parked)
				FROM (SELECT n, lag(n) OVER (PARTITION BY key ORDER BY turn) AS before FROM effects) e`).Scan(&effects, &distinct, &reordered, &left))
			assert.Equal(t, []int{messages, messages, 0, 0}, []int{effects, distinct, reordered, left})
		})
	}
}

// workCarelessly fails some attempts, abandons others, and has leases so short that it often loses them.
func workCarelessly(ctx, working context.Context, pool *pgxpool.Pool, level pgx.TxIsoLevel, done chan<- struct{}) error {
	for working.Err() == nil {
		var receipt, id string
		var key []byte
		err := pool.QueryRow(ctx, `SELECT receipt, message_id, key FROM inbox.take('billing', lease => $1)`,
			time.Duration(1+rand.IntN(20))*time.Millisecond).Scan(&receipt, &id, &key)
		if errors.Is(err, pgx.ErrNoRows) {
			time.Sleep(time.Millisecond)
			continue
		} else if err != nil {
			return err
		} else if rand.IntN(20) == 0 {
			continue
		}
		rollBack := errors.New("roll back")
		err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: level}, func(tx pgx.Tx) error {
			tag, err := tx.Exec(ctx, `INSERT INTO effects (n, key) SELECT $1::text::int, $2 WHERE (SELECT inbox.finish($3))`, id, key, receipt)
			if err == nil && (tag.RowsAffected() == 0 || rand.IntN(10) == 0) {
				return rollBack
			}
			return err
		})
		if err == nil {
			done <- struct{}{}
		} else if !errors.Is(err, rollBack) && SQLState(err) != "40001" {
			return err
		} else if _, err := pool.Exec(ctx, `SELECT inbox.fail($1, 'declined')`, receipt); err != nil {
			return err
		}
	}
	return nil
}
