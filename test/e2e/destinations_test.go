package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestABrokerThatIsDownHoldsUpOnlyItsOwnDestination(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.Kafka)
	rabbit, addr := rig.SharedBroker(t, rig.RabbitMQ), rig.SharedRabbitMQ(t).Addr()
	require.NoError(t, rabbit.AddTopic(t.Context(), r.Topic))
	link := testenv.NewProxy(t, addr)
	link.Freeze()
	settings := []string{"RELAY_DESTINATIONS=default, audit-log", "RELAY_CLAIM_TIMEOUT=4s"}
	for _, entry := range rabbit.Env() {
		settings = append(settings, "RELAY_TO_AUDIT_LOG_"+strings.TrimPrefix(strings.Replace(entry, addr, link.Addr(), 1), "RELAY_"))
	}
	const audits = 20
	r.Exec(`INSERT INTO outbox.messages (destination, topic, key, payload)
		SELECT 'audit-log', $1, 'k-' || n % 10, n::text FROM generate_series(1, $2::int) n`, r.Topic, audits)

	relay := r.Start(settings...)
	r.Commit(rig.Spread(50, "k", 10)...)
	r.AwaitRows(50, `destination = 'default' AND status = 'sent'`)
	assert.Len(t, r.Messages(), 50)
	relay.AwaitUnready(`destination "audit-log"`)
	relay.AwaitMetric(1, "outbox_relay_sink_up", `destination="default"`)
	relay.AwaitMetric(0, "outbox_relay_sink_up", `destination="audit-log"`)
	relay.AwaitMetric(1, "outbox_relay_backlog_up", `destination="audit-log"`)
	relay.AwaitMetric(audits, "outbox_relay_backlog_messages", `destination="audit-log"`, `status="pending"`)
	assert.True(t, relay.OK("/healthz"))
	_, scrape := relay.Get("/metrics")
	assert.NotContains(t, scrape, `outbox="`, "there is only one")

	link.Thaw()
	r.AwaitRows(audits, `destination = 'audit-log' AND status = 'sent' AND attempts = 0`)
	arrived := 0
	require.NoError(t, rabbit.Read(t.Context(), func(broker.Message) { arrived++ }))
	assert.Equal(t, audits, arrived)
	assert.Empty(t, r.Messages(), "each broker has only its own")
	relay.AwaitReady()
}
