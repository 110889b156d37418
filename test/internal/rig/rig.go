// Package rig runs the relay command against real servers, keeps the writers'
// own log, and judges a test by what the broker holds.
package rig

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
)

// Rig is one test's outbox, topic and evidence.
type Rig struct {
	T           *testing.T
	Kind        string // of the shared broker, if it uses one
	DatabaseURL string
	DB          *pgxpool.Pool
	Broker      broker.Broker
	Topic       string
	Relays      []*Relay
	// MemoryCap is the most bytes that the system gives each later relay, if above zero.
	MemoryCap int

	Log      audit.Log
	Arrivals []audit.Arrival
	Removed  map[string]string // the statuses of rows that the test deleted

	binary    string
	workspace *testenv.Workspace
}

// New makes a rig on the shared Postgres and the shared broker of a kind.
func New(t *testing.T, kind string) *Rig {
	t.Helper()
	r := On(t, testenv.SharedPostgres(t).NewOutbox(t), SharedBroker(t, kind))
	r.Kind = kind
	return r
}

// On makes a rig on the given outbox and broker.
func On(t *testing.T, databaseURL string, b broker.Broker) *Rig {
	t.Helper()
	r := &Rig{T: t, Broker: b, binary: testenv.RelayBinary(t), Topic: "orders." + rand.Text(), Removed: map[string]string{}}
	r.UseDatabase(databaseURL)
	t.Cleanup(func() { r.DB.Close() })
	t.Cleanup(b.Close)
	require.NoError(t, b.AddTopic(t.Context(), r.Topic))
	var err error
	r.workspace, err = testenv.NewWorkspace("e2e")
	require.NoError(t, err)
	t.Cleanup(r.workspace.Close)
	t.Cleanup(r.explainFailure)
	return r
}

// UseDatabase points the writers, the audit and later relays at a database.
func (r *Rig) UseDatabase(databaseURL string) {
	r.T.Helper()
	config, err := pgxpool.ParseConfig(databaseURL)
	require.NoError(r.T, err)
	config.MaxConns = 8
	db, err := pgxpool.NewWithConfig(r.T.Context(), config)
	require.NoError(r.T, err)
	if r.DB != nil {
		r.DB.Close()
	}
	r.DatabaseURL, r.DB = databaseURL, db
}

func (r *Rig) explainFailure() {
	if !r.T.Failed() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	var table string
	err := r.DB.QueryRow(ctx, `SELECT coalesce(string_agg(s::text, E'\n'), '') FROM (
		SELECT status, attempts, count(*), left(min(last_error), 300) FROM outbox.messages GROUP BY 1, 2) s`).Scan(&table)
	r.T.Logf("rows by status and attempts (error: %v):\n%s", err, table)
	for _, relay := range r.Relays[max(0, len(r.Relays)-3):] {
		log := relay.Log()
		r.T.Logf("%s:\n%s", relay.Role, log[max(0, len(log)-2000):])
	}
}

// Exec runs SQL that must succeed.
func (r *Rig) Exec(sql string, args ...any) {
	r.T.Helper()
	_, err := r.DB.Exec(r.T.Context(), sql, args...)
	require.NoError(r.T, err)
}

// Value returns the one value that a query gives.
func Value[T any](r *Rig, sql string, args ...any) (v T) {
	r.T.Helper()
	require.NoError(r.T, r.DB.QueryRow(r.T.Context(), sql, args...).Scan(&v))
	return v
}

// Count counts the messages that meet a condition.
func (r *Rig) Count(where string) int {
	r.T.Helper()
	return Value[int](r, `SELECT count(*) FROM outbox.messages WHERE `+where)
}

// AwaitRows waits until exactly n messages meet a condition.
func (r *Rig) AwaitRows(n int, where string) {
	r.T.Helper()
	Await(r.T, fmt.Sprint(n, " rows with ", where), func() bool { return r.Count(where) == n })
}

func (r *Rig) read(each func(broker.Message)) {
	r.T.Helper()
	ctx, cancel := context.WithTimeout(r.T.Context(), Patience)
	defer cancel()
	require.NoError(r.T, r.Broker.Read(ctx, func(m broker.Message) {
		r.Arrivals = append(r.Arrivals, m.Arrival())
		each(m)
	}))
}

// Messages returns, by id, what arrived since the last look.
func (r *Rig) Messages() map[string]broker.Message {
	r.T.Helper()
	byID := map[string]broker.Message{}
	r.read(func(m broker.Message) { byID[m.ID] = m })
	return byID
}

// Audit waits until all rows but the given number are sent, and requires that
// the broker bears that out and that the rest are visibly parked.
func (r *Rig) Audit(parked int) audit.Verdict {
	r.T.Helper()
	Await(r.T, fmt.Sprint("all but ", parked, " parked rows to be sent"), func() bool {
		return Value[bool](r, `SELECT count(*) <= $1 AND count(*) FILTER (WHERE status = 'pending') = 0
			FROM outbox.messages WHERE status <> 'sent'`, parked)
	})
	statuses := Value[map[string]string](r, `SELECT coalesce(json_object_agg(id, status), '{}') FROM outbox.messages WHERE status <> 'sent'`)
	maps.Copy(statuses, r.Removed)
	r.read(func(broker.Message) {})
	verdict := audit.Judge(&r.Log, r.Arrivals, statuses)
	require.NoError(r.T, verdict.Err())
	require.Equal(r.T, parked+len(r.Removed), verdict.Parked, verdict.String())
	require.Positive(r.T, verdict.Arrived)
	return verdict
}
