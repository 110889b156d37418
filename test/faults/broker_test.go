//go:build faults

package faults

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestNothingMarkedSentIsMissingAfterTheBrokerIsKilled(t *testing.T) {
	onEachOwnBroker(t, func(t *testing.T, s server, newRig func() *rig.Rig) {
		r := newRig()
		// Nothing reads before the kill, so all that was confirmed must come from the broker's disk.
		relay := r.Start(with(fewAttempts, "RELAY_BATCH_SIZE=100")...)
		rig.Await(t, "a stream", func() bool { r.KeepBacklog(); return r.Count(`status = 'sent'`) > 2000 })
		// The broker dies with messages in its sockets that it has never read.
		r.SuspendMidBatch(relay)
		require.NoError(t, errors.Join(s.Freeze(), relay.Thaw()))
		r.Commit(rig.Spread(200, "k", 50)...)
		time.Sleep(500 * time.Millisecond)
		require.NoError(t, s.Kill())
		relay.AwaitUnready("broker")
		require.GreaterOrEqual(t, r.Count(`status <> 'sent'`), 200)

		require.NoError(t, s.Start(t.Context()))
		t.Log(flow(r))
		assert.Zero(t, r.Count(`attempts > 0`))
	})
}
