package admin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/relay"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// topicSink lets each message's topic name its outcome.
type topicSink struct{ *rig }

func (topicSink) Publish(_ context.Context, batch []sinks.Message) (results []sinks.Result) {
	for _, m := range batch {
		results = append(results, map[string]sinks.Result{
			"full":     {Outcome: sinks.PushedBack, Err: errors.New("the queue is full")},
			"unrouted": {Outcome: sinks.Refused, Err: fmt.Errorf("%w", sinks.ErrNoRoute)},
			"invalid":  {Outcome: sinks.Invalid, Err: errors.New("too large")},
		}[m.Topic])
	}
	return results
}

func (r *rig) serveByTopic(config relay.Config) {
	config.DatabaseURL, config.Sink, config.Logger = r.url, topicSink{r}, slog.New(slog.DiscardHandler)
	config.RetryMin, config.RetryMax = time.Hour, time.Hour
	engine, err := relay.New(config)
	require.NoError(r.t, err)
	go func() { _ = engine.Run(context.Background()) }()
	r.t.Cleanup(func() { assert.NoError(r.t, engine.Close()) })
}

func (r *rig) traceOf(condition string) Trace {
	var id string
	require.NoError(r.t, r.db.QueryRow(r.t.Context(), `SELECT id FROM outbox.messages WHERE `+condition+` LIMIT 1`).Scan(&id))
	traces, err := r.Trace(r.t.Context(), id, "")
	require.NoError(r.t, err)
	return traces[0]
}

func TestWhatIsPushedBackForLongShows(t *testing.T) {
	t.Parallel()
	r, metrics := newRig(t), prometheus.NewRegistry()
	r.exec(`INSERT INTO outbox.messages (topic, created_at) VALUES ('full', now() - interval '2 hours')`)
	r.serveByTopic(relay.Config{Metrics: metrics})
	r.awaitRows(1, `status = 'retrying'`)
	assert.Regexp(t, `pushed_back 1 pushed back by the broker, and one has waited 2h`, fmt.Sprint(r.status().Problems))
	families, err := metrics.Gather()
	require.NoError(t, err)
	gauges := map[string]float64{}
	for _, family := range families {
		gauges[family.GetName()] = family.GetMetric()[0].GetGauge().GetValue()
	}
	assert.GreaterOrEqual(t, gauges["outbox_relay_oldest_retrying_seconds"], 7200.0)
}

func TestAWaitForAMissingRouteShows(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write(1, 300, `n::text`, `'unrouted'`)
	r.serveByTopic(relay.Config{})
	r.awaitRows(300, `status = 'retrying'`)
	assert.Regexp(t, `no_route \d+ waiting for a missing route`, fmt.Sprint(r.status().Problems))
	assert.Contains(t, fmt.Sprint(r.traceOf(`route_deadline IS NOT NULL`).Timeline), "waits for its missing route")
}

func TestASkippedDeadMessageIsNotNamedAsTheBlocker(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write(1, 3, `'k'`, `('{invalid,full,t}'::text[])[n]`)
	r.serveByTopic(relay.Config{SkipDead: true})
	r.awaitRows(3, `(payload, status) IN (('1', 'dead'), ('2', 'retrying'), ('3', 'held'))`)
	assert.Equal(t, "retrying", r.traceOf(`status = 'held'`).HeldBy.Status)
	assert.Zero(t, r.traceOf(`status = 'dead'`).Holds.N)
	assert.EqualValues(t, 1, r.traceOf(`status = 'retrying'`).Holds.N)
}
