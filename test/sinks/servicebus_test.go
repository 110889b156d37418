//go:build faults

package sinks

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/servicebustest"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestKilledRelaysLoseAndReorderNothingOnServiceBus(t *testing.T) {
	p := servicebustest.NewPeer(t, nil)
	link := testenv.NewProxy(t, p.Addr)
	r := rig.OnTopic(t, servicebustest.Queue, p.Drain, "RELAY_SINK=servicebus", "RELAY_SERVICEBUS_CONNECTION_STRING="+servicebustest.ConnectionString(link.Addr()))
	assert.Positive(t, r.SurviveKills(link).Duplicates)
}
