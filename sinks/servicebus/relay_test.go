//go:build faults

package servicebus

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/e2e/rig"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestKilledRelaysLoseAndReorderNothing(t *testing.T) {
	p := newPeer(t, nil)
	link := testenv.NewProxy(t, p.addr)
	r := rig.OnTopic(t, queue, p.drain, "RELAY_SINK=servicebus", "RELAY_SERVICEBUS_CONNECTION_STRING="+connectionString(link.Addr()))
	assert.Positive(t, r.SurviveKills(link).Duplicates)
}
