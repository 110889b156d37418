//go:build faults

package faults

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestAMemoryAlarmIsReportedAndChargesNothing(t *testing.T) {
	t.Parallel()
	node := own(t, testenv.StartRabbitMQ)
	setWatermark := func(fraction string) {
		_, err := node.Ctl(t.Context(), "set_vm_memory_high_watermark", fraction)
		require.NoError(t, err)
	}
	r := on(t, broker.NewRabbitMQ(node.URL()))
	relay := r.Start(with(fewAttempts, shortClaims)...)
	flow(r)

	setWatermark("0")
	rig.Await(t, "the relay to report the block", func() bool {
		r.Commit(rig.Spread(10, "k", 10)...)
		return relay.Metric("outbox_relay_sink_blocked") == 1
	})
	r.Commit(rig.Spread(200, "k", 50)...)
	time.Sleep(6 * time.Second) // past the claim timeout, and many retry schedules
	relay.AwaitUnready("blocked.*memory")
	assert.True(t, relay.OK("/healthz"))
	assert.GreaterOrEqual(t, r.Count(`status <> 'sent'`), 200)

	setWatermark("0.6")
	flow(r)
	assert.Zero(t, r.Count(`attempts > 0`))
	relay.AwaitMetric(0, "outbox_relay_sink_blocked")
	relay.AwaitReady()
}

func TestAFullQueueKeepsItsOrderAndSparesAHealthyOne(t *testing.T) {
	t.Parallel()
	for _, queueType := range []string{amqp.QueueTypeClassic, amqp.QueueTypeQuorum} {
		t.Run(queueType, func(t *testing.T) {
			t.Parallel()
			r := rig.New(t, rig.RabbitMQ)
			channel, full := amqpChannel(t, rig.SharedRabbitMQ(t).URL()), r.Topic+".full"
			_, err := channel.QueueDeclare(full, true, false, false, false,
				amqp.Table{amqp.QueueTypeArg: queueType, "x-max-length": 5, "x-overflow": "reject-publish"})
			require.NoError(t, errors.Join(err, channel.QueueBind(full, full, "outbox", false, nil)))
			rows := rig.Spread(300, "slow", 10)
			for i := range rows {
				rows[i].Topic = full
			}
			r.Commit(rows...)
			relay := r.Start(fewAttempts...)
			awaitTrue(r, "more pushbacks than a row has attempts", `SELECT max(pushbacks) > 5 FROM outbox.messages`)

			r.Commit(rig.Spread(1000, "k", 50)...)
			awaitArrivals(r, 1000)
			relay.AwaitReady()

			// Each look takes only what the queue holds, and the pauses let it fill again.
			drained := map[string]bool{}
			rig.Await(t, "the full queue's rows", func() bool {
				for range 10 {
					d, ok, err := channel.Get(full, true)
					require.NoError(t, err)
					if ok {
						drained[d.MessageId] = true
						r.Arrivals = append(r.Arrivals, audit.Arrival{
							ID: d.MessageId, Key: fmt.Sprint(d.Headers["outbox-key"]), Digest: sha256.Sum256(d.Body), Stream: full,
						})
					}
				}
				return len(drained) == len(rows)
			})
			r.Audit(0)
			assert.Zero(t, r.Count(`attempts > 0`))
		})
	}
}

func TestFiftyRoundsOfBrokenChannelsLeakNothing(t *testing.T) {
	t.Parallel()
	node := rig.SharedRabbitMQ(t)
	vhost, proxy := node.NewVhost(t), testenv.NewProxy(t, node.Addr())
	r, channel := on(t, broker.NewRabbitMQ(vhost)), amqpChannel(t, vhost)
	relay := r.Start(with(endlessAttempts, "RELAY_RABBITMQ_URL="+testenv.Via(vhost, proxy.Addr()), "RELAY_WORKERS=2")...)
	refused := func(row rig.Row) string {
		id := r.Commit(row)[0]
		awaitTrue(r, "a refusal", `SELECT attempts > 0 FROM outbox.messages WHERE id = $1`, id)
		return id
	}
	round := func() {
		r.Commit(rig.Spread(20, "k", 10)...)
		proxy.Cut()
		// Publishing to a missing exchange closes the channel.
		r.Exec(`UPDATE outbox.messages SET exchange = NULL WHERE id = $1`, refused(rig.Row{Exchange: "missing", Key: "k0"}))
		r.AwaitRows(0, `status <> 'sent'`)
		require.NoError(t, channel.ExchangeDelete("outbox", false, false))
		refused(rig.Row{Key: "k1"})
		require.NoError(t, r.Broker.AddTopic(t.Context(), r.Topic))
		r.AwaitRows(0, `status <> 'sent'`)
	}
	for range 5 {
		round()
	}
	goroutines := relay.Metric("go_goroutines")
	for range 45 {
		round()
	}
	r.Audit(0)

	// One leak a round would add 45.
	rig.Await(t, "the goroutines to settle", func() bool { return relay.Metric("go_goroutines") < goroutines+20 })
	channels, err := node.Ctl(t.Context(), "list_channels", "vhost")
	require.NoError(t, err)
	open := len(slices.DeleteFunc(strings.Fields(channels), func(name string) bool { return node.URL()+name != vhost }))
	assert.Greater(t, open, 2, "two are the test's own")
	assert.Less(t, open, 20)
}
