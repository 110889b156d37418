package engine

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const unroutedRows = 5 * routeAllowance

// unroutedRig has rows of distinct keys for the topic "lost", which the sink has no route for.
func unroutedRig(t *testing.T) *rig {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, key) SELECT 'lost', n::text FROM generate_series(1, $1::int) n`, unroutedRows)
	r.sink.setDecide(func(_ context.Context, m sinks.Message) sinks.Result {
		if m.Topic == "lost" {
			return sinks.Result{Outcome: sinks.Refused, Err: fmt.Errorf("nothing is bound: %w", sinks.ErrNoRoute)}
		}
		return sinks.Result{Outcome: sinks.Confirmed}
	})
	return r
}

func TestRowsWithoutARouteDieOnTimeWithoutARewriteForEachAttempt(t *testing.T) {
	r := unroutedRig(t)
	relay := r.start(Config{RetryMin: 100 * time.Millisecond, RetryMax: 100 * time.Millisecond})
	r.awaitRows(unroutedRows, `status = 'dead' AND attempts = 20 AND last_error LIKE 'nothing is bound%'`)
	assert.Less(t, relay.State().Publishes[sinks.Refused], uint64(3*unroutedRows))
	assert.Zero(t, r.number(`SELECT count(*) FROM outbox.messages WHERE (failures->-1->>'at')::timestamptz < created_at + '1.9 s'`))
}

func TestRowsThatAwaitARouteHoldTheirKeysAndGoWhenAProbeDoes(t *testing.T) {
	r := unroutedRig(t)
	relay := r.start(Config{RetryMin: time.Hour})
	r.awaitRows(unroutedRows-routeAllowance, `route_deadline > now() + '18 h' AND status = 'retrying'`)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload) SELECT 'other', min(key), 'behind' FROM outbox.messages WHERE route_deadline IS NOT NULL`)
	r.awaitRows(1, `status = 'held'`)
	relay.stop()
	config := Config{RetryMin: 50 * time.Millisecond}
	relay = r.start(config)
	r.await("probes of different rows", func() bool {
		return r.number(`SELECT count(*) FROM outbox.messages WHERE jsonb_array_length(failures) > 1 AND attempts = 1`) >= 3
	})

	relay.stop()
	r.sink.setDecide(nil)
	r.start(config)
	r.awaitRows(unroutedRows-routeAllowance+1, `status = 'sent'`)
}
