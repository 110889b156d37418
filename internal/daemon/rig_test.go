package daemon

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "8") // they mostly wait
	testenv.Main(m)
}

// memorySink stands in for a broker, so that a test can decide each outcome.
type memorySink struct {
	// before may hold a batch up, or give all of it another outcome than Confirmed.
	before func(context.Context, []sinks.Message) sinks.Outcome

	mu  sync.Mutex
	got []sinks.Message
}

func (*memorySink) Ready(context.Context) error { return nil }
func (*memorySink) Close() error                { return nil }

func (s *memorySink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	result := sinks.Result{Outcome: sinks.Confirmed}
	if s.before != nil {
		result.Outcome = s.before(ctx, batch)
	}
	if result.Outcome == sinks.Confirmed {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.got = append(s.got, batch...)
	} else {
		result.Err = assert.AnError
	}
	return slices.Repeat([]sinks.Result{result}, len(batch))
}

func (s *memorySink) of(topic string) []sinks.Message {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.got), func(m sinks.Message) bool { return m.Topic != topic })
}

// await waits for the n rows that write has put on a topic, and checks that each key's first came in order.
func (s *memorySink) await(t *testing.T, topic string, n int) {
	t.Helper()
	var inOrder bool
	eventually(t, fmt.Sprint(n, " of ", topic), func() bool {
		seen, last := map[string]bool{}, map[string]int{}
		inOrder = true
		for _, m := range s.of(topic) {
			if number, _ := strconv.Atoi(strings.TrimSpace(string(m.Body))); !seen[m.ID] {
				inOrder = inOrder && number >= last[m.Key]
				seen[m.ID], last[m.Key] = true, number
			}
		}
		return len(seen) == n
	})
	assert.True(t, inOrder, topic)
}

// silence holds up the batches that match until it is ended, as a broker that says nothing would.
func silence(topics string) (before func(context.Context, []sinks.Message) sinks.Outcome, end func()) {
	ended := make(chan struct{})
	return func(ctx context.Context, batch []sinks.Message) sinks.Outcome {
		if strings.HasPrefix(batch[0].Topic, topics) {
			select {
			case <-ended:
			case <-ctx.Done():
				return sinks.Unknown
			}
		}
		return sinks.Confirmed
	}, sync.OnceFunc(func() { close(ended) })
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waiting for %s", what)
	}
}

type session struct {
	*testing.T
	conn *pgx.Conn
}

func connect(t *testing.T, url string) session {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return session{t, conn}
}

func (s session) exec(sql string) {
	s.Helper()
	_, err := s.conn.Exec(s.Context(), sql)
	require.NoError(s, err)
}

func (s session) count(sql string) (n int) {
	s.Helper()
	require.NoError(s, s.conn.QueryRow(s.Context(), sql).Scan(&n))
	return n
}

// write adds n rows of 200 keys, whose bodies rise from one call to the next.
func (s session) write(schema, destination, topic string, n int) {
	s.Helper()
	_, err := s.conn.Exec(s.Context(), `INSERT INTO `+pgx.Identifier{schema, "messages"}.Sanitize()+` (destination, topic, key, payload)
		SELECT $1, $2, (i % 200)::text, (pg_current_xact_id()::text::bigint * 100000 + i)::text FROM generate_series(1, $3::int) i`, destination, topic, n)
	require.NoError(s, err)
}

// withSchemas returns a new database that has these outboxes.
func withSchemas(t *testing.T, schemas ...string) (url string, s session) {
	url = schematest.Add(t, testenv.SharedPostgres(t).NewDatabase(t), schemas...)
	return url, connect(t, url)
}

func selecting(url string, schemas ...string) outboxes.Selection {
	return outboxes.Selection{Address: outboxdb.Address{URL: url}, Schemas: schemas}
}

type running struct {
	*Daemon
	t    *testing.T
	stop func() error

	mu  sync.Mutex
	log bytes.Buffer
}

func (r *running) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *running) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.String()
}

func (r *running) awaitLog(parts ...string) {
	r.t.Helper()
	eventually(r.t, fmt.Sprint("a line with ", parts), func() bool {
		return slices.ContainsFunc(strings.Split(r.logged(), "\n"), func(line string) bool {
			return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) })
		})
	})
}

func start(t *testing.T, config Config, adjust ...func(*Daemon)) *running {
	r := &running{t: t}
	config.Log = slog.New(slog.NewTextHandler(r, nil))
	var err error
	r.Daemon, err = New(config)
	require.NoError(t, err)
	r.tick = 100 * time.Millisecond
	for _, change := range adjust {
		change(r.Daemon)
	}
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- r.Run(ctx) }()
	r.stop = sync.OnceValue(func() error { cancel(); return <-result })
	t.Cleanup(func() {
		if assert.NoError(t, r.stop()); t.Failed() {
			t.Log(r.logged())
		}
	})
	return r
}

func to(sink sinks.Sink) []engine.Config { return []engine.Config{{Sink: sink}} }

func (r *running) tenants() (all []*tenant) {
	for _, s := range r.currentServers() {
		s.update(func() {
			for _, d := range s.databases {
				for _, t := range d.currentTenants() {
					all = append(all, t)
				}
			}
		})
	}
	return all
}

// awaitSleep waits until there are n outboxes, whose engines have all had a visit and ended it.
func (r *running) awaitSleep(n int) {
	r.t.Helper()
	eventually(r.t, fmt.Sprint(n, " outboxes to sleep"), func() bool {
		all := r.tenants()
		return len(all) == n && !slices.ContainsFunc(all, func(t *tenant) bool {
			return slices.ContainsFunc(t.engines, func(e *engine.Tenant) bool {
				asleep, seen := e.Asleep()
				return !asleep || seen == nil
			})
		})
	})
}

// troubleOf returns what is wrong with the outbox whose name ends so.
func (r *running) troubleOf(suffix string) string {
	for _, o := range r.Outboxes() {
		if strings.HasSuffix(o.Name, suffix) && o.Err != nil {
			return o.Err.Error()
		} else if strings.HasSuffix(o.Name, suffix) {
			return fmt.Sprint(o.Engines[0].Ready())
		}
	}
	return "unknown"
}

func (r *running) awaitTrouble(suffix, part string) {
	r.t.Helper()
	eventually(r.t, suffix+" to have "+part, func() bool { return strings.Contains(r.troubleOf(suffix), part) })
}
