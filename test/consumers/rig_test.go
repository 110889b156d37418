package consumers

import (
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const patience = 60 * time.Second

func await(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !happened(); time.Sleep(40 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "still waiting for %s", what)
	}
}

func awaitBacklog(t *testing.T, s source, want int) {
	t.Helper()
	await(t, fmt.Sprint("a backlog of ", want), func() bool { n, exact := s.backlog(); return exact && n == want })
}

// throughProxy returns a URL that reaches the same server by a new proxy.
func throughProxy(t *testing.T, address string) (string, *testenv.Proxy) {
	u, err := url.Parse(address)
	require.NoError(t, err)
	proxy := testenv.NewProxy(t, u.Host)
	u.Host = proxy.Addr()
	return u.String(), proxy
}

// rig is a database, and the consumer processes that work on it.
type rig struct {
	t         *testing.T
	source    source
	spec      spec // of the next process
	db        *pgxpool.Pool
	workspace *testenv.Workspace
	started   []*testenv.Process
}

func newRig(t *testing.T, s source) *rig {
	r := &rig{t: t, source: s, spec: s.spec()}
	database := testenv.SharedPostgres(t).NewOutbox(t)
	var err error
	r.db, err = pgxpool.New(context.Background(), database)
	require.NoError(t, err)
	t.Cleanup(r.db.Close)
	r.spec.Database = withPoolSize(t, database)
	r.exec(`CREATE TABLE effects (seq bigserial, id text, key text, redelivered boolean)`)
	r.workspace, err = testenv.NewWorkspace("consumers")
	require.NoError(t, err)
	t.Cleanup(func() {
		defer r.workspace.Close()
		for i, p := range r.started {
			log := p.Log()
			assert.False(t, strings.Contains(log, "DATA RACE"), "a data race in consumer %d", i)
			if t.Failed() {
				t.Logf("consumer %d:\n%.4000s", i, log)
			}
		}
	})
	return r
}

func withPoolSize(t *testing.T, database string) string {
	u, err := url.Parse(database)
	require.NoError(t, err)
	query := u.Query()
	query.Set("pool_max_conns", "6")
	u.RawQuery = query.Encode()
	return u.String()
}

func (r *rig) exec(sql string) {
	_, err := r.db.Exec(context.Background(), sql)
	require.NoError(r.t, err)
}

func column[T any](r *rig, sql string) []T {
	rows, _ := r.db.Query(context.Background(), sql)
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	require.NoError(r.t, err)
	return values
}

func (r *rig) count(from string) int { return column[int](r, `SELECT count(*) FROM `+from)[0] }

func (r *rig) effects() []string { return column[string](r, `SELECT id FROM effects ORDER BY seq`) }

func (r *rig) awaitCount(from string, least int) {
	r.t.Helper()
	await(r.t, fmt.Sprintf("%d rows in %s", least, from), func() bool { return r.count(from) >= least })
}

func (r *rig) start(todo script) *testenv.Process {
	s := r.spec
	s.Script = todo
	encoded, err := json.Marshal(s)
	require.NoError(r.t, err)
	self, err := os.Executable()
	require.NoError(r.t, err)
	cmd := exec.Command(self)
	cmd.Env = append(os.Environ(), specVariable+"="+string(encoded), "GORACE=atexit_sleep_ms=0")
	p, err := r.workspace.Spawn(fmt.Sprint("consumer", len(r.started)), cmd)
	require.NoError(r.t, err)
	r.started = append(r.started, p)
	r.awaitLog(p, "started")
	return p
}

func (r *rig) awaitLog(p *testenv.Process, text string) {
	r.t.Helper()
	await(r.t, text, func() bool { return strings.Contains(p.Log(), text) })
}

func exited(p *testenv.Process) bool {
	select {
	case <-p.Done():
		return true
	default:
		return false
	}
}

func (r *rig) awaitDeath(p *testenv.Process) {
	r.t.Helper()
	await(r.t, "the consumer's death", func() bool { return exited(p) })
	require.ErrorContains(r.t, p.Wait(context.Background()), "killed")
}

func (r *rig) stop(p *testenv.Process) {
	r.t.Helper()
	require.NoError(r.t, p.Stop(syscall.SIGTERM))
	require.NoError(r.t, p.Wait(context.Background()))
}

// finish returns when every message is acknowledged and no consumer runs.
func (r *rig) finish() {
	r.t.Helper()
	for range 10 {
		await(r.t, "an empty backlog", func() bool { n, _ := r.source.backlog(); return n == 0 })
		for _, p := range r.started {
			if !exited(p) {
				r.stop(p)
			}
		}
		var left int
		await(r.t, "the consumers to go", func() (exact bool) { left, exact = r.source.backlog(); return exact })
		if left == 0 {
			return
		}
		// RabbitMQ took back what was prefetched.
		p := r.start(nil)
		r.awaitLog(p, "consuming from")
		time.Sleep(500 * time.Millisecond)
	}
	r.t.Fatal("messages keep coming back")
}

// keyed makes messages from ids such as a1, whose key is their first letter.
func keyed(ids ...string) (messages []inbox.Message) {
	for _, id := range ids {
		messages = append(messages, inbox.Message{ID: id, Key: id[:1], Body: []byte("body of " + id)})
	}
	return messages
}

const keys = "abcdefghijklmnop"

// rounds makes one message of each key for each round from first up to end.
func rounds(first, end int) (messages []inbox.Message) {
	for round := first; round < end; round++ {
		for _, key := range keys {
			messages = append(messages, keyed(fmt.Sprintf("%c%04d", key, round))...)
		}
	}
	return messages
}

func inRound(round int, todo action) script {
	all := script{}
	for _, m := range rounds(round, round+1) {
		all[m.ID] = todo
	}
	return all
}

// finishInOrder requires one effect for each message of n rounds, each key's in order.
func (r *rig) finishInOrder(n int) {
	r.t.Helper()
	r.awaitCount("effects", n*len(keys))
	r.finish()
	want := column[string](r, `SELECT DISTINCT id FROM effects ORDER BY id`)
	require.Len(r.t, want, n*len(keys))
	require.Equal(r.t, want, column[string](r, `SELECT id FROM effects ORDER BY key, seq`))
	require.Zero(r.t, r.count("inbox.parked"))
}

// processor is a function with no upkeep.
type processor func(context.Context, inbox.Message) error

func (p processor) Process(ctx context.Context, m inbox.Message) error { return p(ctx, m) }
func (processor) Run(ctx context.Context) error                        { <-ctx.Done(); return nil }

// inBackground runs a consumer in this process until the test ends.
func inBackground(t *testing.T, consume func(context.Context) error) {
	result := make(chan error, 1)
	go func() { result <- consume(t.Context()) }()
	t.Cleanup(func() { assert.NoError(t, receive(t, result)) })
}

// collect consumes in this process, and hands over each message.
func collect(t *testing.T, s spec) <-chan inbox.Message {
	messages := make(chan inbox.Message, 100)
	inBackground(t, func(ctx context.Context) error {
		return s.consume(ctx, processor(func(_ context.Context, m inbox.Message) error { messages <- m; return nil }))
	})
	return messages
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		t.Fatal("nothing came")
	}
	return value
}
