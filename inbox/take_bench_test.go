package inbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const takeWorkers, takeRound = 4, 4000

// taker is a database whose messages workers take, count at a time.
type taker struct {
	*testing.B
	pool  *pgxpool.Pool
	count int
}

// store receives n messages in batches, as `relay receive` does. key is an expression of their number, n.
func (t taker) store(n int, key string) {
	for from := 0; from < n; from += 500 {
		_, err := t.pool.Exec(t.Context(), fmt.Sprintf(`
			SELECT count(inbox.receive('bench', gen_random_uuid()::text, body, (%s)::text::bytea, 'orders',
				jsonb_build_object('outbox-sha256', encode(sha256(body), 'hex'), 'outbox-created-at', now()), message_time => now()))
			FROM generate_series(%d, %d) n, decode(repeat('00', 256), 'hex') body`, key, from, min(from+500, n)-1))
		require.NoError(t, err)
	}
}

// work takes once, and returns how many messages it has finished.
func (t taker) work(ctx context.Context, handler Handler) (int, error) {
	rows, _ := t.pool.Query(ctx, `SELECT receipt, message_id, key, headers, body FROM inbox.take('bench', $1)`, t.count)
	taken, err := pgx.CollectRows(rows, pgx.RowToStructByPos[struct {
		Receipt, ID string
		Key         []byte
		Headers     map[string]string
		Body        []byte
	}])
	for _, m := range taken {
		err = errors.Join(err, pgx.BeginFunc(ctx, t.pool, func(tx pgx.Tx) error {
			var won bool
			if err := tx.QueryRow(ctx, `SELECT inbox.finish($1)`, m.Receipt).Scan(&won); err != nil || !won {
				return errors.Join(errors.New("finish failed"), err)
			}
			return handler(ctx, tx, Message{ID: m.ID, Key: string(m.Key), Headers: m.Headers, Body: m.Body})
		}))
	}
	return len(taken), err
}

// round stores some messages and works off as many. It returns the workers' rate, and that with the storing counted.
func (t taker) round(handler Handler) (working, whole float64) {
	start := time.Now()
	t.store(takeRound, fmt.Sprint("1 + n % ", accounts))
	stored := time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var done atomic.Int64
	var group errgroup.Group
	for range takeWorkers {
		group.Go(func() error {
			for done.Load() < takeRound {
				n, err := t.work(ctx, handler)
				if err != nil {
					return err
				}
				done.Add(int64(n))
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
	return takeRound / time.Since(stored).Seconds(), takeRound / time.Since(start).Seconds()
}

// BenchmarkTake alternates the Go inbox with workers on take and finish, in
// databases with different backlogs. Run it with -benchtime=9x.
func BenchmarkTake(b *testing.B) {
	server, err := testenv.StartPostgres(b.Context())
	require.NoError(b, err)
	b.Cleanup(server.Close)
	handler := benchHandler(benchHandlers["transfer"])
	in, err := New(benchPool(b, server), Config{Consumer: "bench"}, handler)
	require.NoError(b, err)
	newTaker := func(count int) taker { return taker{b, benchPool(b, server), count} }
	plain, byTen, million, blocked, old := newTaker(1), newTaker(10), newTaker(1), newTaker(1), newTaker(1)

	million.store(1_000_000, fmt.Sprint("1 + n % ", accounts))
	blocked.store(100_001, "0")
	_, err = blocked.pool.Exec(b.Context(), `SELECT inbox.fail(receipt, 'declined', true) FROM inbox.take('bench')`)
	require.NoError(b, err)
	snapshot, err := old.pool.BeginTx(b.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	require.NoError(b, err)
	defer func() { _ = snapshot.Rollback(b.Context()) }()
	_, err = snapshot.Exec(b.Context(), `SELECT 1`)
	require.NoError(b, err)
	for range 100_000 / takeRound {
		old.round(handler)
	}
	require.NoError(b, server.Exec(b.Context(), "postgres", "CHECKPOINT"))

	figures := map[string][]float64{}
	note := func(unit string, value float64) { figures[unit] = append(figures[unit], value) }
	for b.Loop() {
		inGo := rate(b, in.Process, takeWorkers, takeRound)
		working, whole := plain.round(handler)
		note("msg/s", working)
		note("of-go", working/inGo)
		note("of-go-with-storing", whole/inGo)
		inTens, _ := byTen.round(handler)
		note("of-go-by-ten", inTens/inGo)
		for unit, other := range map[string]taker{"kept-million": million, "kept-blocked": blocked, "kept-old-snapshot": old} {
			kept, _ := other.round(handler)
			note(unit, kept/working)
		}
	}
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}
