package inbox

import (
	"context"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const accounts = 10_000

// Two handlers: the least that one can do, and a transfer with its ledger entry.
var benchHandlers = map[string][]string{
	"one-update": {`UPDATE accounts SET balance = balance + 1 WHERE id = $1::text::int`},
	"transfer": {
		`UPDATE accounts SET balance = balance - 1 WHERE id = $1::text::int`,
		`UPDATE accounts SET balance = balance + 1 WHERE id = -$1::text::int`,
		`INSERT INTO ledger (account, amount) VALUES ($1::text::int, 1)`,
	},
}

type deliverFunc func(context.Context, Message) error

func benchPool(b *testing.B, server *testenv.Postgres) *pgxpool.Pool {
	pool, err := pgxpool.New(b.Context(), server.NewOutbox(b)+"&pool_max_conns=8")
	require.NoError(b, err)
	b.Cleanup(pool.Close)
	_, err = pool.Exec(b.Context(), `
		CREATE TABLE accounts (id int PRIMARY KEY, balance bigint DEFAULT 0);
		CREATE TABLE ledger (n bigserial PRIMARY KEY, account int, amount bigint);
		INSERT INTO accounts SELECT generate_series(-10000, 10000);
		ANALYZE accounts`)
	require.NoError(b, err)
	return pool
}

func benchHandler(statements []string) Handler {
	return func(ctx context.Context, tx pgx.Tx, m Message) error {
		for _, sql := range statements {
			if _, err := tx.Exec(ctx, sql, m.Key); err != nil {
				return err
			}
		}
		return nil
	}
}

func benchSetUp(b *testing.B, statements []string) (bare, withInbox deliverFunc) {
	server, err := testenv.StartPostgres(b.Context()) // unlike the shared one, it syncs to disk
	require.NoError(b, err)
	b.Cleanup(server.Close)
	pool, handler := benchPool(b, server), benchHandler(statements)
	in, err := New(pool, Config{Consumer: "bench"}, handler)
	require.NoError(b, err)
	return func(ctx context.Context, m Message) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return handler(ctx, tx, m) })
	}, in.Process
}

// rate delivers n messages as the relay writes them, and returns how many a second.
func rate(b *testing.B, deliver deliverFunc, workers, n int) float64 {
	body := make([]byte, 256)
	headers := map[string]string{"outbox-sha256": hexDigest(body), "outbox-created-at": ago(0)}
	var next atomic.Int64
	var group errgroup.Group
	start := time.Now()
	for range workers {
		group.Go(func() error {
			for i := next.Add(1); i <= int64(n); i = next.Add(1) {
				m := Message{ID: uuid.Must(uuid.NewV7()).String(), Key: strconv.Itoa(1 + int(i)%accounts), Headers: headers, Body: body}
				if err := deliver(b.Context(), m); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(b, group.Wait())
	return float64(n) / time.Since(start).Seconds()
}

// BenchmarkCost alternates a handler in a bare transaction and in the inbox.
// Run it with -benchtime=9x: each iteration is one pair.
func BenchmarkCost(b *testing.B) {
	for _, name := range []string{"transfer", "one-update"} {
		for _, workers := range []int{1, 8} {
			b.Run(name+"/workers="+strconv.Itoa(workers), func(b *testing.B) {
				bare, withInbox := benchSetUp(b, benchHandlers[name])
				var rates, ratios []float64
				for b.Loop() {
					without, with := rate(b, bare, workers, 2000), rate(b, withInbox, workers, 2000)
					rates, ratios = append(rates, with), append(ratios, with/without)
				}
				slices.Sort(rates)
				slices.Sort(ratios)
				b.ReportMetric(rates[len(rates)/2], "msg/s")
				b.ReportMetric(ratios[len(ratios)/2], "of-bare-rate")
			})
		}
	}
}

// BenchmarkMemory compares the live heap after some messages and after ten times as many.
func BenchmarkMemory(b *testing.B) {
	_, withInbox := benchSetUp(b, benchHandlers["one-update"])
	heapAfter := func(n int) float64 {
		rate(b, withInbox, 8, n)
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // the second empties the pools
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	few := heapAfter(10_000)
	many := heapAfter(90_000)
	b.ReportMetric(many/(1<<20), "heap-MiB")
	b.ReportMetric(many/few, "of-heap-at-a-tenth")
}
