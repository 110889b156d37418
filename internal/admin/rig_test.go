package admin

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/relay"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// Short names for what the tests spell most.
type (
	Count    = outboxdb.Count
	Filter   = outboxdb.Filter
	Message  = outboxdb.Message
	Operator = outboxdb.Operator
	Page     = outboxdb.Page
	Verb     = outboxdb.Verb
)

const Retry, Discard, Replay, MaxBody = outboxdb.Retry, outboxdb.Discard, outboxdb.Replay, outboxdb.MaxBody

var ErrInvalid, Statuses, ParseID = outboxdb.ErrInvalid, outboxdb.Statuses, outboxdb.ParseID

func TestMain(m *testing.M) { testenv.Main(m) }

var ann = Operator{Name: "ann", Reason: "a test"}

// rig is a database of its own, and a sink that stands in for a broker.
type rig struct {
	*Admin
	t   testing.TB
	url string
	db  *pgxpool.Pool

	polls atomic.Int64 // a relay calls Ready once after each

	mu      sync.Mutex
	arrived map[string][]int // each key's bodies, which are numbers
	// decide may block, and refuses a message by returning an error.
	decide func(sinks.Message) error
}

func newRig(t testing.TB) *rig {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	return &rig{Admin: New(outboxdb.New(openPool(t, url, 2), outboxdb.DefaultSchema)), t: t, url: url, db: openPool(t, url, 4), arrived: map[string][]int{}}
}

// openPool sends statements as the commands do.
func openPool(t testing.TB, url string, conns int32) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(url)
	require.NoError(t, err)
	config.MaxConns, config.ConnConfig.DefaultQueryExecMode = conns, pgx.QueryExecModeCacheDescribe
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func (r *rig) Ready(context.Context) error { r.polls.Add(1); return nil }
func (*rig) Close() error                  { return nil }

func (r *rig) Publish(_ context.Context, batch []sinks.Message) (results []sinks.Result) {
	r.mu.Lock()
	decide := r.decide
	r.mu.Unlock()
	for _, m := range batch {
		if decide != nil {
			if err := decide(m); err != nil {
				results = append(results, sinks.Result{Outcome: sinks.Invalid, Err: err})
				continue
			}
		}
		n, _ := strconv.Atoi(string(m.Body))
		r.mu.Lock()
		r.arrived[m.Key] = append(r.arrived[m.Key], n)
		r.mu.Unlock()
		results = append(results, sinks.Result{Outcome: sinks.Confirmed})
	}
	return results
}

func (r *rig) setDecide(decide func(sinks.Message) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.decide = decide
}

func refuseBad(m sinks.Message) error {
	if m.Topic == "bad" {
		return errors.New("no, thanks")
	}
	return nil
}

// takeArrivals returns what has arrived since the last call.
func (r *rig) takeArrivals() map[string][]int {
	r.mu.Lock()
	defer r.mu.Unlock()
	arrived := r.arrived
	r.arrived = map[string][]int{}
	return arrived
}

// serve starts a relay. Its sweep comes too late to make up for a repair that
// forgets to free a key, to reopen a lane or to wake it.
func (r *rig) serve() {
	engine, err := relay.New(relay.Config{
		DatabaseURL: r.url, Sink: r, PollInterval: time.Hour, ClaimTimeout: 5 * time.Minute, Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(r.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- engine.Run(ctx) }()
	r.t.Cleanup(func() { cancel(); assert.NoError(r.t, <-done) })
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	_, err := r.db.Exec(r.t.Context(), sql, args...)
	require.NoError(r.t, err)
}

func (r *rig) number(sql string) (n int64) {
	r.t.Helper()
	require.NoError(r.t, r.db.QueryRow(r.t.Context(), sql).Scan(&n))
	return n
}

func (r *rig) await(want int64, sql string) {
	r.t.Helper()
	for deadline := time.Now().Add(90 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		got := r.number(sql)
		if got == want {
			return
		}
		require.False(r.t, time.Now().After(deadline), "%s gives %d, not %d", sql, got, want)
	}
}

func (r *rig) awaitRows(want int64, condition string) {
	r.t.Helper()
	r.await(want, `SELECT count(*) FROM outbox.messages WHERE `+condition)
}

// write inserts rows with the bodies from to to. key and topic are expressions of n.
func (r *rig) write(from, to int, key, topic string) {
	r.t.Helper()
	r.exec(`INSERT INTO outbox.messages (payload, key, topic) SELECT n, `+key+`, `+topic+` FROM generate_series($1::int, $2::int) n`, from, to)
}

func (r *rig) plan(verb Verb, f Filter) *Plan {
	r.t.Helper()
	plan, err := r.Preview(r.t.Context(), verb, f)
	require.NoError(r.t, err)
	return plan
}

func (r *rig) do(verb Verb, f Filter) Result {
	r.t.Helper()
	result, err := r.Apply(r.t.Context(), r.plan(verb, f), ann, Options{Rate: 1e6})
	require.NoError(r.t, err)
	return result
}

// byKey deals the numbers from to to out to keys, as the key n % keys does.
func byKey(from, to, keys int) map[string][]int {
	dealt := map[string][]int{}
	for n := from; n <= to; n++ {
		key := strconv.Itoa(n % keys)
		dealt[key] = append(dealt[key], n)
	}
	return dealt
}
