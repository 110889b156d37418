//go:build faults

package faults

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/e2e/rig"
)

func TestNothingMarkedSentIsMissingAfterTheBrokerIsKilled(t *testing.T) {
	onEachOwnBroker(t, func(t *testing.T, s server, newRig func() *rig.Rig) {
		r := newRig()
		// Nothing reads before the kill, so all that was confirmed must come from the broker's disk.
		relay := r.Start(with(fewAttempts, "RELAY_BATCH_SIZE=100")...)
		rig.Await(t, "a stream", func() bool { r.KeepBacklog(); return r.Count(`status = 'sent'`) > 2000 })
		r.Commit(rig.Spread(10_000, "backlog", 150)...)
		require.NoError(t, s.Kill())
		r.KeepBacklog()
		relay.AwaitUnready("broker")

		require.NoError(t, s.Start(t.Context()))
		t.Log(flow(r))
		assert.Zero(t, r.Count(`attempts > 0`))
	})
}
