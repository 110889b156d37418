package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// RabbitMQ 4 closes the connection over this exchange's name.
func TestRowsThatBreakTheConnectionDieAndAreNoOutage(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.RabbitMQ)
	r.Exec(`INSERT INTO outbox.messages (topic, exchange, key, payload) SELECT $1, $2, 'bad' || n, '' FROM generate_series(1, 1000) n`,
		r.Topic, strings.Repeat("é", 127))
	ids := r.Commit(rig.Spread(100, "other", 100)...)
	p := r.Start("RELAY_MAX_ATTEMPTS=2", "RELAY_RETRY_MIN=100ms")
	r.AwaitRows(1000, `status = 'dead'`)
	r.AwaitRows(100, `status = 'sent'`)
	arrived := r.Messages()
	for _, id := range ids {
		assert.Contains(t, arrived, id)
	}
	assert.Zero(t, p.Metric("outbox_relay_publishes_total", `outcome="unknown"`))
	assert.True(t, p.OK("/readyz"))
}
