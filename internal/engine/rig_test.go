package engine

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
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
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const patience = 90 * time.Second

// memorySink stands in for a broker, so that a test can decide each outcome.
// The tests on real brokers are in test/e2e.
type memorySink struct {
	mu     sync.Mutex
	got    []sinks.Message
	down   error
	decide func(context.Context, sinks.Message) sinks.Result
	polls  atomic.Int64 // the dispatcher calls Ready once after each
}

func (s *memorySink) Ready(context.Context) error {
	s.polls.Add(1)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.down
}

func (s *memorySink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	s.mu.Lock()
	decide := s.decide
	s.mu.Unlock()
	results := make([]sinks.Result, len(batch))
	for i, message := range batch {
		results[i].Outcome = sinks.Confirmed
		if decide != nil {
			results[i] = decide(ctx, message)
		}
		if results[i].Outcome == sinks.Confirmed {
			s.mu.Lock()
			s.got = append(s.got, message)
			s.mu.Unlock()
		}
	}
	return results
}

func (s *memorySink) Close() error { return nil }

func (s *memorySink) setDown(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.down = err
}

func (s *memorySink) setDecide(decide func(context.Context, sinks.Message) sinks.Result) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.decide = decide
}

// failTopic gives one topic's messages the outcome, and confirms the rest.
func (s *memorySink) failTopic(topic string, outcome sinks.Outcome) {
	s.setDecide(func(_ context.Context, m sinks.Message) sinks.Result {
		if m.Topic == topic {
			return sinks.Result{Outcome: outcome, Err: errors.New("no, thanks")}
		}
		return sinks.Result{Outcome: sinks.Confirmed}
	})
}

// stall makes publishes wait until resume is called, and tells when the first does.
func (s *memorySink) stall() (entered <-chan struct{}, resume func()) {
	in, out := make(chan struct{}), make(chan struct{})
	enter := sync.OnceFunc(func() { close(in) })
	s.setDecide(func(ctx context.Context, _ sinks.Message) sinks.Result {
		enter()
		select {
		case <-out:
			return sinks.Result{Outcome: sinks.Confirmed}
		case <-ctx.Done():
			return sinks.Result{Err: ctx.Err()}
		}
	})
	return in, func() { close(out) }
}

func (s *memorySink) messages() []sinks.Message {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.got)
}

func (s *memorySink) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.got)
}

func (s *memorySink) bodies() (bodies []string) {
	for _, m := range s.messages() {
		bodies = append(bodies, string(m.Body))
	}
	return bodies
}

// rig is a database of its own and a sink.
type rig struct {
	t    *testing.T
	url  string
	db   *pgxpool.Pool
	sink *memorySink
	wrap func(database) database // optional
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	return rigOn(t, testenv.SharedPostgres(t))
}

// newRigWithOwnServer is for tests that crash the server or need its settings.
func newRigWithOwnServer(t *testing.T, settings ...string) (*rig, *testenv.Postgres) {
	t.Parallel()
	server, err := testenv.StartPostgres(t.Context(), settings...)
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return rigOn(t, server), server
}

func rigOn(t *testing.T, server *testenv.Postgres) *rig {
	url := server.NewOutbox(t)
	db, err := pgxpool.New(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(db.Close)
	return &rig{t: t, url: url, db: db, sink: &memorySink{}}
}

// queue is the rig's outbox as a relay sees it.
func (r *rig) queue() *outboxdb.Queue {
	pool, err := outboxdb.Address{URL: r.url}.Pool(outboxdb.DefaultSchema, "default", 3)
	require.NoError(r.t, err)
	r.t.Cleanup(pool.Close)
	return outboxdb.New(pool, outboxdb.DefaultSchema).Queue("default")
}

// running is a started relay.
type running struct {
	*Engine
	rounds *rounds
	stop   func()
}

func (r *rig) start(config Config) running {
	if config.DatabaseURL == "" {
		config.DatabaseURL = r.url
	}
	if config.Sink == nil {
		config.Sink = r.sink
	}
	if config.PollInterval == 0 {
		config.PollInterval = 100 * time.Millisecond
	}
	config.Logger = slog.New(slog.NewTextHandler(r.t.Output(), nil))
	relay, err := New(config)
	require.NoError(r.t, err)
	counted := &rounds{database: relay.db}
	if r.wrap != nil {
		counted.database = r.wrap(relay.db)
	}
	relay = assemble(relay.config, counted, relay.closeDB)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- relay.Run(ctx) }()
	stop := sync.OnceFunc(func() {
		cancel()
		assert.NoError(r.t, <-done)
	})
	r.t.Cleanup(stop)
	return running{relay, counted, stop}
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	_, err := r.db.Exec(r.t.Context(), sql, args...)
	require.NoError(r.t, err)
}

func (r *rig) number(sql string, args ...any) (n int64) {
	r.t.Helper()
	require.NoError(r.t, r.db.QueryRow(r.t.Context(), sql, args...).Scan(&n))
	return n
}

const insertSQL = `INSERT INTO outbox.messages (topic, key, payload) VALUES ($1, $2, $3)`

func (r *rig) insert(topic, key, payload string) {
	r.t.Helper()
	r.exec(insertSQL, topic, key, payload)
}

// begin opens a transaction on a connection of its own and runs the statements.
func (r *rig) begin(statements ...string) pgx.Tx {
	r.t.Helper()
	conn, err := pgx.Connect(r.t.Context(), r.url)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close(context.Background()) })
	tx, err := conn.Begin(r.t.Context())
	require.NoError(r.t, err)
	for _, sql := range statements {
		_, err = tx.Exec(r.t.Context(), sql)
		require.NoError(r.t, err)
	}
	return tx
}

func (r *rig) await(what string, condition func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(10 * time.Millisecond) {
		require.True(r.t, time.Now().Before(deadline), "gave up waiting for %s", what)
	}
}

// awaitArrivals gives each 10,000 messages a deadline of their own, so that a slow machine gets through a long drain.
func (r *rig) awaitArrivals(n int) {
	r.t.Helper()
	for goal := 0; goal < n; {
		goal = min(goal+10_000, n)
		r.await("messages to arrive", func() bool { return r.sink.count() >= goal })
	}
}

func (r *rig) awaitRows(n int64, where string) {
	r.t.Helper()
	r.await("rows where "+where, func() bool {
		start := time.Now()
		got := r.number(`SELECT count(*) FROM outbox.messages WHERE ` + where)
		time.Sleep(4 * time.Since(start)) // leave the cores to the relay
		return got == n
	})
}

func (r *rig) awaitClosed(what string, c <-chan struct{}) {
	r.t.Helper()
	select {
	case <-c:
	case <-time.After(patience):
		r.t.Fatal("gave up waiting for " + what)
	}
}

func (r *rig) awaitFloorsAbove(relay running, seq int64) {
	r.t.Helper()
	r.await("the floors to rise", func() bool {
		for _, floor := range relay.dispatcher.sharedFloors.Load() {
			if floor.Seq <= seq {
				return false
			}
		}
		return true
	})
}

func header(m sinks.Message, name string) string {
	for _, h := range m.Headers {
		if h.Name == name {
			return h.Value
		}
	}
	return ""
}

func (r *rig) awaitUnready(relay running, reason string) {
	r.t.Helper()
	r.await("the relay to say "+reason, func() bool {
		err := relay.Ready()
		return err != nil && strings.Contains(err.Error(), reason)
	})
}
