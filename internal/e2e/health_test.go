package e2e

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestMetricsAndHealthDescribeTheOutbox(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		relay := r.start("RELAY_RETRY_MIN=1h", "RELAY_RETRY_MAX=1h")
		relay.awaitReady()
		assert.True(t, relay.ok("/healthz"))
		assert.Equal(t, 1.0, relay.metric("outbox_relay_build_info"))
		assert.Zero(t, relay.metric("outbox_relay_publishes_total"))

		r.commit(spread(30, "customer", 10)...)
		r.commit(row{topic: overlongName, key: "customer-dead"}, row{topic: r.topic + ".missing"}, row{deliverAt: time.Now().Add(time.Hour)})
		r.commit(following(4, "customer-dead")...)
		r.audit(7)

		for outcome, n := range map[string]float64{"confirmed": 30, "invalid": 1, "refused": 1} {
			relay.awaitMetric(n, "outbox_relay_publishes_total", `outcome="`+outcome+`"`)
		}
		for status, n := range map[string]float64{"pending": 0, "scheduled": 1, "retrying": 1, "held": 4, "dead": 1} {
			relay.awaitMetric(n, "outbox_relay_backlog_messages", `status="`+status+`"`)
		}
		for name, n := range map[string]float64{
			"delivery_seconds_count": 30, "oldest_pending_seconds": 0, "database_up": 1, "sink_up": 1, "sink_blocked": 0, "listening": 1,
		} {
			relay.awaitMetric(n, "outbox_relay_"+name, `destination="default"`)
		}
		assert.Positive(t, relay.metric("outbox_relay_delivery_seconds_sum"))
		assert.GreaterOrEqual(t, relay.metric("outbox_relay_batch_rows_sum"), 32.0)
		_, page := relay.get("/metrics")
		assert.NotRegexp(t, "customer|"+r.topic, page, "no label may come from a message")

		relay.awaitReady() // parked rows are no reason to take a relay out of service
		assert.True(t, relay.ok("/healthz"))
	})
}
