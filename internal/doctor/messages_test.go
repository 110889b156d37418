package doctor

import (
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/stdout"
)

// routeRecorder keeps the routes that it was asked about.
type routeRecorder struct {
	sinks.Sink
	routes []sinks.Route
}

func (r *routeRecorder) Inspect(_ context.Context, routes []sinks.Route) []sinks.Finding {
	r.routes = routes
	return nil
}

func TestRoutesAndFailuresComeFromTheRows(t *testing.T) {
	p, admin := newPatient(t)
	recorder := &routeRecorder{}
	p.Destinations[0].Sink, p.Topics = recorder, []string{"named"}
	assert.Regexp(t, `^ok: .* no messages`, said(t, p, "messages"))

	exec(t, admin, `
		INSERT INTO outbox.messages (topic, status, last_error)
		SELECT s, s, 'NO_ROUTE' FROM unnest('{sent,discarded,expired,scheduled,held,retrying,dead,dead}'::text[]) s`,
		`INSERT INTO outbox.messages (topic, exchange, destination) VALUES ('pending', 'shop', 'default'), ('elsewhere', NULL, 'other')`)
	assert.Regexp(t, `^warning: topic "dead" has at least 2 dead messages: NO_ROUTE .*relay retry.*\n`+
		`warning: topic "retrying" has at least 1 retrying message: NO_ROUTE .*$`, said(t, p, "messages"))
	assert.Equal(t, []sinks.Route{{Topic: "named"}, {Topic: "dead"}, {Topic: "retrying"}, {Topic: "held"},
		{Topic: "pending", Exchange: "shop"}, {Topic: "scheduled"}, {Topic: "sent"}}, recorder.routes)

	exec(t, admin, `INSERT INTO outbox.messages (topic) SELECT 't' || n FROM generate_series(1, 200) n`)
	assert.Contains(t, said(t, p, "messages"), "over 100 routes")
	assert.Len(t, recorder.routes, maxRoutes)

	exec(t, admin, `INSERT INTO outbox.pauses VALUES ('other')`)
	assert.Regexp(t, `^ok: `, said(t, p, "pause"))
	exec(t, admin, `INSERT INTO outbox.pauses VALUES ('default')`)
	assert.Regexp(t, `^failure: destination "default" has been paused .*relay resume`, said(t, p, "pause"))
}

func TestTheSampleReadsABoundedNumberOfRows(t *testing.T) {
	p, admin := newPatient(t)
	exec(t, admin, `ANALYZE outbox.messages`, `
		INSERT INTO outbox.messages (topic, status)
		SELECT 't', s FROM unnest('{sent,pending,scheduled,held,retrying,dead}'::text[]) s, generate_series(1, 3000)`)
	pool, err := p.Database.DoctorPool()
	require.NoError(t, err)
	defer pool.Close()
	e := &exam{Patient: p, destination: "default", routes: map[string][]sinks.Route{}, db: outboxdb.New(pool, outboxdb.DefaultSchema)}
	require.True(t, e.run(t.Context(), "messages", e.messages))
	_, err = pool.Exec(t.Context(), `SELECT pg_stat_force_next_flush()`)
	require.NoError(t, err)
	var read int
	require.NoError(t, pool.QueryRow(t.Context(),
		`SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relid = 'outbox.messages'::regclass`).Scan(&read))
	assert.InDelta(t, 3*500+32*50+500+1000, read, 100)
}

func TestASinkWithoutChecksIsAskedWhetherItIsReady(t *testing.T) {
	sink := stdout.New(io.Discard)
	assert.Regexp(t, `^ok: `, said(t, Patient{Destinations: []Destination{{Sink: sink}}}, "login"))
	require.NoError(t, sink.Close())
	assert.Regexp(t, `^failure: `, said(t, Patient{Destinations: []Destination{{Sink: sink}}}, "login"))
}
