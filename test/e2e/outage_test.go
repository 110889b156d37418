package e2e

import (
	"context"
	"crypto/rand"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// With these settings, a row that was charged for an outage would die within 100 ms.
var fewAttempts = []string{"RELAY_MAX_ATTEMPTS=3", "RELAY_RETRY_MIN=20ms", "RELAY_RETRY_MAX=40ms", "RELAY_CLAIM_TIMEOUT=4s"}

// sitOutOutage commits rows that cannot be sent now, and lets many retry schedules pass.
func sitOutOutage(r *rig.Rig, relay *rig.Relay) {
	r.T.Helper()
	r.Commit(rig.Spread(100, "k", 10)...)
	relay.AwaitUnready("broker")
	relay.AwaitMetric(0, "outbox_relay_sink_up")
	time.Sleep(time.Second)
	assert.Equal(r.T, 100, r.Count(`status <> 'sent'`))
	assert.Zero(r.T, r.Count(`attempts > 0`))
	assert.True(r.T, relay.OK("/healthz"), "a restart would not help")
	rig.Await(r.T, "the backlog to age", func() bool { return relay.Metric("outbox_relay_oldest_pending_seconds") >= 1 })
}

// Restarting a broker is slow, so one outage serves relays that were running
// before it and relays that start during it.
func TestRelaysWaitOutAnOutageAndChargeNothing(t *testing.T) {
	var running, starting []*rig.Rig
	for _, kind := range rig.Kinds {
		running, starting = append(running, rig.New(t, kind)), append(starting, rig.New(t, kind))
	}
	postgres, rabbitServer, kafkaServer := testenv.SharedPostgres(t), rig.SharedRabbitMQ(t), rig.SharedKafka(t)
	startAll := func() error {
		var servers errgroup.Group
		for _, start := range []func(context.Context) error{postgres.Start, rabbitServer.Start, kafkaServer.Start} {
			servers.Go(func() error { return start(context.Background()) })
		}
		return servers.Wait()
	}
	t.Cleanup(func() { assert.NoError(t, startAll()) })

	for _, r := range running {
		r.Start(fewAttempts...)
		r.Commit(rig.Spread(20, "k", 10)...)
		r.AwaitRows(20, `status = 'sent'`)
	}
	var stops errgroup.Group
	stops.Go(rabbitServer.Stop)
	stops.Go(kafkaServer.Stop)
	require.NoError(t, stops.Wait())
	for _, r := range running {
		sitOutOutage(r, r.Relays[0])
	}

	var starts []func() *rig.Relay
	for _, r := range starting {
		r.Commit(rig.Spread(100, "k", 10)...)
		starts = append(starts, r.Prepare(fewAttempts...))
	}
	require.NoError(t, postgres.Stop())
	for _, start := range starts {
		relay := start()
		relay.AwaitUnready("database: .*connect")
		assert.True(t, relay.OK("/healthz"))
		assert.Zero(t, relay.Metric("outbox_relay_database_up"))
	}
	require.NoError(t, postgres.Start(t.Context()))
	for _, r := range starting {
		r.Relays[0].AwaitMetric(1, "outbox_relay_database_up")
		r.Relays[0].AwaitUnready("broker")
	}

	require.NoError(t, startAll())
	for _, r := range append(running, starting...) {
		r.DB.Reset()
		r.AwaitRows(0, `status NOT IN ('sent', 'dead', 'held')`)
		require.Zero(t, r.Count(`attempts > 0`), r.Kind)
		r.Audit(0)
		r.Relays[0].AwaitReady()
	}
}

func TestARevokedRabbitMQLoginChargesNothing(t *testing.T) {
	t.Parallel()
	r, server, user := rig.New(t, rig.RabbitMQ), rig.SharedRabbitMQ(t), rand.Text()
	api := func(method, path, body string) {
		_, err := server.API(t.Context(), method, path, body)
		require.NoError(t, err)
	}
	grant := func() {
		api(http.MethodPut, "users/"+user, `{"password":"secret","tags":""}`)
		api(http.MethodPut, "permissions/%2F/"+user, `{"configure":".*","write":".*","read":".*"}`)
	}
	grant()
	proxy := testenv.NewProxy(t, server.Addr())
	relay := r.Start(append([]string{"RELAY_RABBITMQ_URL=amqp://" + user + ":secret@" + proxy.Addr() + "/"}, fewAttempts...)...)
	r.Commit(rig.Spread(20, "k", 10)...)
	r.Audit(0)

	api(http.MethodDelete, "users/"+user, "")
	proxy.Cut() // the broker would close them too, but in its own time
	sitOutOutage(r, relay)

	grant()
	r.Audit(0)
	assert.Zero(t, r.Count(`attempts > 0`))
}
