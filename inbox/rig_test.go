package inbox

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const patience = 60 * time.Second

// rig is a database with a table of effects.
type rig struct {
	t   *testing.T
	ctx context.Context
	url string
	db  *pgxpool.Pool
	log logBuffer
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	r := &rig{t: t, ctx: ctx, url: testenv.SharedPostgres(t).NewOutbox(t)}
	r.db = r.pool(r.url)
	r.exec(`CREATE TABLE effects (n serial, body text)`)
	return r
}

func (r *rig) pool(url string) *pgxpool.Pool {
	pool, err := pgxpool.New(r.ctx, url)
	require.NoError(r.t, err)
	r.t.Cleanup(pool.Close)
	return pool
}

const effectSQL = `INSERT INTO effects (body) VALUES ($1)`

func apply(ctx context.Context, tx pgx.Tx, m Message) error {
	_, err := tx.Exec(ctx, effectSQL, string(m.Body))
	return err
}

func (r *rig) config(c Config) Config {
	if c.Consumer == "" {
		c.Consumer = "billing"
	}
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 5) // healing has tests of its own
	c.RetryMin, c.RetryMax = time.Millisecond, time.Millisecond
	c.Logger = slog.New(slog.NewTextHandler(io.MultiWriter(r.t.Output(), &r.log), nil))
	return c
}

func (r *rig) inbox(c Config, handler Handler) *Inbox {
	in, err := New(r.db, r.config(c), handler)
	require.NoError(r.t, err)
	return in
}

// run does the inbox's upkeep until the test ends.
func (r *rig) run(in *Inbox) {
	ctx, cancel := context.WithCancel(r.ctx)
	done := make(chan error)
	go func() { done <- in.Run(ctx) }()
	r.t.Cleanup(func() {
		cancel()
		assert.NoError(r.t, <-done)
	})
}

func (r *rig) process(in *Inbox, messages ...Message) {
	r.t.Helper()
	for _, m := range messages {
		require.NoError(r.t, in.Process(r.ctx, m))
	}
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	_, err := r.db.Exec(r.ctx, sql, args...)
	require.NoError(r.t, err)
}

func (r *rig) column(sql string, args ...any) []string {
	r.t.Helper()
	rows, _ := r.db.Query(r.ctx, sql, args...)
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(r.t, err)
	return values
}

func (r *rig) effects() []string { return r.column(`SELECT body FROM effects ORDER BY n`) }
func (r *rig) reasons() []string { return r.column(`SELECT reason FROM inbox.parked ORDER BY id`) }

// retryParked does what `relay inbox retry` does.
func (r *rig) retryParked() {
	r.exec(`UPDATE inbox.parked SET run_after = now(), attempts = 0 WHERE run_after IS NULL`)
}

func (r *rig) await(condition string) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); len(r.column(`SELECT '' WHERE `+condition)) == 0; time.Sleep(20 * time.Millisecond) {
		require.True(r.t, time.Now().Before(deadline), "gave up waiting until %s", condition)
	}
}

const nothingParked = `NOT EXISTS (SELECT FROM inbox.parked)`

func message(id, key, body string) Message { return Message{ID: id, Key: key, Body: []byte(body)} }

func with(m Message, headers ...string) Message {
	m.Headers = map[string]string{}
	for i := 0; i < len(headers); i += 2 {
		m.Headers[headers[i]] = headers[i+1]
	}
	return m
}

func ago(d time.Duration) string { return time.Now().Add(-d).UTC().Format(time.RFC3339Nano) }
