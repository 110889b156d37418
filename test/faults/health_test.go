//go:build faults

package faults

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/relay"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// Liveness fails 30 s after a step's deadline. This outlasts that for the
// longest step on a frozen server, which is 20 s for a look at the broker.
const pastEveryDeadline = 55 * time.Second

// sitOutFreeze has one relay idle and one with work while a server is frozen.
// Both must name the cause and stay live, and then recover.
func sitOutFreeze(t *testing.T, s server, idle, busy *rig.Rig, giveWork func(), cause string) {
	rigs := []*rig.Rig{idle, busy}
	for _, r := range rigs {
		relay := r.Start(with(fewAttempts, "RELAY_CLAIM_TIMEOUT=10s")...)
		relay.AwaitReady()
		assert.True(t, relay.OK("/healthz"), "an empty outbox is healthy")
	}
	flow(busy)

	giveWork()
	end := time.Now().Add(pastEveryDeadline)
	for _, r := range rigs {
		r.Relays[0].AwaitUnready(cause)
	}
	for ; time.Now().Before(end); time.Sleep(time.Second) {
		for _, r := range rigs {
			status, body := r.Relays[0].Get("/healthz")
			require.Equal(t, http.StatusOK, status, "a restart would not help: %s", body)
		}
	}
	for _, r := range rigs {
		r.Relays[0].AwaitUnready(cause)
		assert.Equal(t, 1.0, r.Relays[0].Metric("outbox_relay_build_info"), "metrics are still served")
	}

	require.NoError(t, s.Thaw())
	for _, r := range rigs {
		flow(r)
		assert.Zero(t, r.Count(`attempts > 0`))
		r.Relays[0].AwaitReady()
	}
}

func TestAFrozenPostgresFailsReadinessButNotLiveness(t *testing.T) {
	t.Parallel()
	postgres := own(t, testenv.StartPostgres, "fsync=off")
	idle := rig.On(t, postgres.NewOutbox(t), rig.SharedBroker(t, rig.RabbitMQ))
	busy := rig.On(t, postgres.NewOutbox(t), rig.SharedBroker(t, rig.RabbitMQ))
	t.Cleanup(func() { assert.NoError(t, postgres.Thaw()) })
	sitOutFreeze(t, postgres, idle, busy, func() {
		busy.SuspendMidBatch(busy.Relays[0])
		require.NoError(t, errors.Join(postgres.Freeze(), busy.Relays[0].Thaw()))
	}, "database")
}

func TestAFrozenBrokerFailsReadinessButNotLiveness(t *testing.T) {
	onEachOwnBroker(t, func(t *testing.T, s server, newRig func() *rig.Rig) {
		idle, busy := newRig(), newRig()
		t.Cleanup(func() { assert.NoError(t, s.Thaw()) })
		sitOutFreeze(t, s, idle, busy, func() {
			require.NoError(t, s.Freeze())
			busy.Commit(rig.Spread(200, "k", 50)...)
		}, "broker")
	})
}

// wedgedSink ignores its deadline, as only a fault in a sink could make it.
type wedgedSink struct{ release <-chan struct{} }

func (wedgedSink) Ready(context.Context) error { return nil }
func (wedgedSink) Close() error                { return nil }

func (s wedgedSink) Publish(_ context.Context, batch []sinks.Message) []sinks.Result {
	<-s.release
	return make([]sinks.Result, len(batch))
}

func TestAStepThatNeverEndsFailsLiveness(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.Kafka)
	r.Commit(rig.Row{})
	engine, err := relay.New(relay.Config{
		DatabaseURL: r.DatabaseURL, Sink: wedgedSink{t.Context().Done()}, ClaimTimeout: 2 * time.Second, Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	var running errgroup.Group
	running.Go(func() error { return engine.Run(t.Context()) })
	t.Cleanup(func() { assert.NoError(t, running.Wait()) })

	rig.Await(t, "liveness to fail", func() bool { return engine.Live() != nil })
	assert.ErrorContains(t, engine.Live(), "publishing to the broker")
	assert.ErrorContains(t, engine.Ready(), "publishing to the broker")
}
