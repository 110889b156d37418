package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/audit"
	"github.com/outboxrelay/outbox-relay/internal/e2e/broker"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// rig is one test's outbox, topic and evidence.
type rig struct {
	t           *testing.T
	kind        string
	binary      string
	databaseURL string
	db          *pgxpool.Pool
	broker      broker.Broker
	topic       string
	workspace   *testenv.Workspace
	relays      []*relay

	log      audit.Log
	arrivals []audit.Arrival
	removed  map[string]string // the statuses of rows that the test deleted
}

func newRig(t *testing.T, kind string) *rig {
	t.Helper()
	r := &rig{t: t, kind: kind, binary: testenv.RelayBinary(t), topic: "orders." + rand.Text(), removed: map[string]string{}}
	r.databaseURL = testenv.SharedPostgres(t).NewOutbox(t)
	var err error
	r.db, err = pgxpool.New(t.Context(), r.databaseURL)
	require.NoError(t, err)
	t.Cleanup(r.db.Close)
	r.broker = brokers[kind](t)
	t.Cleanup(r.broker.Close)
	require.NoError(t, r.broker.AddTopic(t.Context(), r.topic))
	r.workspace, err = testenv.NewWorkspace("e2e")
	require.NoError(t, err)
	t.Cleanup(r.workspace.Close)
	t.Cleanup(r.explainFailure)
	return r
}

func (r *rig) explainFailure() {
	if !r.t.Failed() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	var table string
	err := r.db.QueryRow(ctx, `SELECT coalesce(string_agg(s::text, E'\n'), '') FROM (
		SELECT status, attempts, count(*), left(min(last_error), 300) FROM outbox.messages GROUP BY 1, 2) s`).Scan(&table)
	r.t.Logf("rows by status and attempts (error: %v):\n%s", err, table)
	for _, relay := range r.relays[max(0, len(r.relays)-3):] {
		log := relay.Log()
		r.t.Logf("%s:\n%s", relay.name, log[max(0, len(log)-2000):])
	}
}

// row is what a writer inserts. Zero values are NULL, or the rig's topic.
type row struct {
	topic, key, kind, contentType string
	text                          *string
	binary                        []byte
	headers                       map[string]any
	deliverAt                     time.Time
}

func (w row) body() []byte {
	if w.text != nil {
		return []byte(*w.text)
	}
	return w.binary
}

// spread returns n small rows that take turns among some keys.
func spread(n int, keyPrefix string, keys int) []row {
	rows := make([]row, n)
	for i := range rows {
		rows[i] = row{key: fmt.Sprint(keyPrefix, i%keys), text: new(fmt.Sprintf(`{"n":%d}`, i))}
	}
	return rows
}

// following returns n small rows of one key.
func following(n int, key string) []row {
	rows := spread(n, "", 1)
	for i := range rows {
		rows[i].key = key
	}
	return rows
}

// writer is a transaction that logs what it does.
type writer struct {
	pgx.Tx
	log   *audit.Tx
	topic string
}

func (r *rig) tryBegin(ctx context.Context) (*writer, error) {
	tx, err := r.db.Begin(ctx)
	return &writer{Tx: tx, log: r.log.Begin(), topic: r.topic}, err
}

func (r *rig) begin() *writer {
	r.t.Helper()
	w, err := r.tryBegin(r.t.Context())
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = w.Rollback(context.Background()) })
	return w
}

func (w *writer) insert(ctx context.Context, rows ...row) (ids []string, err error) {
	values := make([][]any, len(rows))
	for i, row := range rows {
		id := uuid.New()
		ids = append(ids, id.String())
		w.log.Add(id.String(), row.key, row.body())
		values[i] = []any{
			[16]byte(id), cmp.Or(row.topic, w.topic), zeronull.Text(row.key), zeronull.Text(row.kind),
			zeronull.Text(row.contentType), row.text, row.binary, row.headers, zeronull.Timestamptz(row.deliverAt),
		}
	}
	_, err = w.CopyFrom(ctx, pgx.Identifier{"outbox", "messages"},
		[]string{"id", "topic", "key", "type", "content_type", "payload", "payload_binary", "headers", "deliver_at"},
		pgx.CopyFromRows(values))
	return ids, err
}

func (w *writer) end(ctx context.Context, fate audit.Fate) error {
	end := w.Commit
	if fate == audit.RolledBack {
		end = w.Rollback
	}
	if err := end(ctx); err != nil {
		return err
	}
	w.log.End(fate)
	return nil
}

func (r *rig) insert(w *writer, rows ...row) []string {
	r.t.Helper()
	ids, err := w.insert(r.t.Context(), rows...)
	require.NoError(r.t, err)
	return ids
}

// commit writes rows in one transaction and returns their ids.
func (r *rig) commit(rows ...row) []string {
	r.t.Helper()
	w := r.begin()
	ids := r.insert(w, rows...)
	require.NoError(r.t, w.end(r.t.Context(), audit.Committed))
	return ids
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	_, err := r.db.Exec(r.t.Context(), sql, args...)
	require.NoError(r.t, err)
}

func value[T any](r *rig, sql string, args ...any) (v T) {
	r.t.Helper()
	require.NoError(r.t, r.db.QueryRow(r.t.Context(), sql, args...).Scan(&v))
	return v
}

func (r *rig) count(where string) int {
	r.t.Helper()
	return value[int](r, `SELECT count(*) FROM outbox.messages WHERE `+where)
}

func (r *rig) awaitRows(n int, where string) {
	r.t.Helper()
	await(r.t, fmt.Sprint(n, " rows with ", where), func() bool { return r.count(where) == n })
}

func (r *rig) read(each func(broker.Message)) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	require.NoError(r.t, r.broker.Read(ctx, func(m broker.Message) {
		r.arrivals = append(r.arrivals, m.Arrival())
		each(m)
	}))
}

// messages returns, by id, what arrived since the last look.
func (r *rig) messages() map[string]broker.Message {
	r.t.Helper()
	byID := map[string]broker.Message{}
	r.read(func(m broker.Message) { byID[m.ID] = m })
	return byID
}

// audit waits until all rows but the given number are sent, and requires that
// the broker bears that out and that the rest are visibly parked.
func (r *rig) audit(parked int) audit.Verdict {
	r.t.Helper()
	await(r.t, fmt.Sprint("all but ", parked, " parked rows to be sent"), func() bool {
		return value[bool](r, `SELECT count(*) <= $1 AND count(*) FILTER (WHERE status = 'pending') = 0
			FROM outbox.messages WHERE status <> 'sent'`, parked)
	})
	statuses := value[map[string]string](r, `SELECT coalesce(json_object_agg(id, status), '{}') FROM outbox.messages WHERE status <> 'sent'`)
	maps.Copy(statuses, r.removed)
	r.read(func(broker.Message) {})
	verdict := audit.Judge(&r.log, r.arrivals, statuses)
	require.NoError(r.t, verdict.Err())
	require.Equal(r.t, parked+len(r.removed), verdict.Parked, verdict.String())
	require.Positive(r.t, verdict.Arrived)
	return verdict
}
