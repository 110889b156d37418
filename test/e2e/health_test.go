package e2e

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestMetricsAndHealthDescribeTheOutbox(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		relay := r.Start("RELAY_RETRY_MIN=1h", "RELAY_RETRY_MAX=1h")
		relay.AwaitReady()
		assert.True(t, relay.OK("/healthz"))
		assert.Equal(t, 1.0, relay.Metric("outbox_relay_build_info"))
		assert.Zero(t, relay.Metric("outbox_relay_publishes_total"))

		r.Commit(rig.Spread(30, "customer", 10)...)
		r.Commit(rig.Row{Topic: overlongName, Key: "customer-dead"}, rig.Row{Topic: r.Topic + ".missing"}, rig.Row{DeliverAt: time.Now().Add(time.Hour)})
		r.Commit(rig.Following(4, "customer-dead")...)
		r.Audit(7)

		for outcome, n := range map[string]float64{"confirmed": 30, "invalid": 1, "refused": 1} {
			relay.AwaitMetric(n, "outbox_relay_publishes_total", `outcome="`+outcome+`"`)
		}
		for status, n := range map[string]float64{"pending": 0, "scheduled": 1, "retrying": 1, "held": 4, "dead": 1} {
			relay.AwaitMetric(n, "outbox_relay_backlog_messages", `status="`+status+`"`)
		}
		for name, n := range map[string]float64{
			"delivery_seconds_count": 30, "oldest_pending_seconds": 0, "database_up": 1, "sink_up": 1, "sink_blocked": 0, "listening": 1,
		} {
			relay.AwaitMetric(n, "outbox_relay_"+name, `destination="default"`)
		}
		assert.Positive(t, relay.Metric("outbox_relay_delivery_seconds_sum"))
		assert.GreaterOrEqual(t, relay.Metric("outbox_relay_batch_rows_sum"), 32.0)
		_, page := relay.Get("/metrics")
		assert.NotRegexp(t, "customer|"+r.Topic, page, "no label may come from a message")

		relay.AwaitReady() // parked rows are no reason to take a relay out of service
		assert.True(t, relay.OK("/healthz"))
	})
}
