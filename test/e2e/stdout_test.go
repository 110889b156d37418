package e2e

import (
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestARelayKilledAfterPrintingLosesAndReordersNothing(t *testing.T) {
	t.Parallel()
	var r *rig.Rig
	seen := 0
	r = rig.OnTopic(t, "t", func(context.Context) ([]sinks.Message, error) {
		fresh := printed(r.Relays)[seen:]
		seen += len(fresh)
		return fresh, nil
	}, "RELAY_SINK=stdout")
	const rows = 20
	r.Commit(rig.Spread(rows, "k", 5)...)
	lock := r.Begin()
	_, err := lock.Exec(t.Context(), `SELECT FROM outbox.messages FOR UPDATE`) // keeps the relay from marking
	require.NoError(t, err)

	relay := r.Start()
	rig.Await(t, "a printed message", func() bool { return len(printed(r.Relays)) > 0 })
	r.KillWithSessions(relay)
	require.NoError(t, lock.Rollback(t.Context()))
	require.Equal(t, rows, r.Count(`status = 'pending'`))

	r.Start()
	assert.Positive(t, r.Audit(0).Duplicates)
}

// printed picks the messages from among the relays' log lines.
func printed(relays []*rig.Relay) (messages []sinks.Message) {
	for _, relay := range relays {
		for text := range strings.Lines(relay.Log()) {
			var line struct{ ID, Topic, Key, Payload string }
			if json.Unmarshal([]byte(text), &line) == nil && line.Topic != "" {
				messages = append(messages, sinks.Message{ID: line.ID, Topic: line.Topic, Key: line.Key, HasKey: true, Body: []byte(line.Payload)})
			}
		}
	}
	return messages
}
