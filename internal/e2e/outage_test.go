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
)

// With these settings, a row that was charged for an outage would die within 100 ms.
var fewAttempts = []string{"RELAY_MAX_ATTEMPTS=3", "RELAY_RETRY_MIN=20ms", "RELAY_RETRY_MAX=40ms", "RELAY_CLAIM_TIMEOUT=4s"}

// sitOutOutage commits rows that cannot be sent now, and lets many retry schedules pass.
func (r *rig) sitOutOutage(relay *relay) {
	r.t.Helper()
	r.commit(spread(100, "k", 10)...)
	relay.awaitUnready("broker")
	relay.awaitMetric(0, "outbox_relay_sink_up")
	time.Sleep(time.Second)
	assert.Equal(r.t, 100, r.count(`status <> 'sent'`))
	assert.Zero(r.t, r.count(`attempts > 0`))
	assert.True(r.t, relay.ok("/healthz"), "a restart would not help")
	await(r.t, "the backlog to age", func() bool { return relay.metric("outbox_relay_oldest_pending_seconds") >= 1 })
}

// Restarting a broker is slow, so one outage serves relays that were running
// before it and relays that start during it.
func TestRelaysWaitOutAnOutageAndChargeNothing(t *testing.T) {
	var running, starting []*rig
	for kind := range brokers {
		running, starting = append(running, newRig(t, kind)), append(starting, newRig(t, kind))
	}
	postgres, rabbitServer, kafkaServer := testenv.SharedPostgres(t), started(t, startRabbitMQ), started(t, startKafka)
	startAll := func() error {
		var servers errgroup.Group
		for _, start := range []func(context.Context) error{postgres.Start, rabbitServer.Start, kafkaServer.Start} {
			servers.Go(func() error { return start(context.Background()) })
		}
		return servers.Wait()
	}
	t.Cleanup(func() { assert.NoError(t, startAll()) })

	for _, r := range running {
		r.start(fewAttempts...)
		r.commit(spread(20, "k", 10)...)
		r.awaitRows(20, `status = 'sent'`)
	}
	var stops errgroup.Group
	stops.Go(rabbitServer.Stop)
	stops.Go(kafkaServer.Stop)
	require.NoError(t, stops.Wait())
	for _, r := range running {
		r.sitOutOutage(r.relays[0])
	}

	var starts []func() *relay
	for _, r := range starting {
		r.commit(spread(100, "k", 10)...)
		starts = append(starts, r.prepare(fewAttempts...))
	}
	require.NoError(t, postgres.Stop())
	for _, start := range starts {
		relay := start()
		relay.awaitUnready("database: .*connect")
		assert.True(t, relay.ok("/healthz"))
		assert.Zero(t, relay.metric("outbox_relay_database_up"))
	}
	require.NoError(t, postgres.Start(t.Context()))
	for _, r := range starting {
		r.relays[0].awaitMetric(1, "outbox_relay_database_up")
		r.relays[0].awaitUnready("broker")
	}

	require.NoError(t, startAll())
	for _, r := range append(running, starting...) {
		r.db.Reset()
		r.awaitRows(0, `status NOT IN ('sent', 'dead', 'held')`)
		require.Zero(t, r.count(`attempts > 0`), r.kind)
		r.audit(0)
		r.relays[0].awaitReady()
	}
}

func TestARevokedRabbitMQLoginChargesNothing(t *testing.T) {
	t.Parallel()
	r, server, user := newRig(t, rabbitMQ), started(t, startRabbitMQ), rand.Text()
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
	relay := r.start(append([]string{"RELAY_RABBITMQ_URL=amqp://" + user + ":secret@" + proxy.Addr() + "/"}, fewAttempts...)...)
	r.commit(spread(20, "k", 10)...)
	r.audit(0)

	api(http.MethodDelete, "users/"+user, "")
	proxy.Cut() // the broker would close them too, but in its own time
	r.sitOutOutage(relay)

	grant()
	r.audit(0)
	assert.Zero(t, r.count(`attempts > 0`))
}
