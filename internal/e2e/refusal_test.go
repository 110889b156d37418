package e2e

import (
	"crypto/rand"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// overlongName fits the table, but neither broker.
var overlongName = strings.Repeat("n", 256)

// noise returns bytes that do not compress.
func noise(size int) []byte {
	body := make([]byte, size)
	_, _ = rand.Read(body)
	return body
}

// badRow is one that a broker can never take, with a pattern for the reason.
type badRow struct {
	name   string
	row    row
	reason string
}

// oversized returns a row over the client's limit, and one that only the broker refuses.
func oversized(kind string) []badRow {
	if kind == kafka {
		return []badRow{
			{"17 MiB body", row{binary: make([]byte, 17*mib)}, "relay's limit"},
			{"record over the topic's limit", row{binary: noise(kafkaTopicLimit + 100*kib)}, "MESSAGE_TOO_LARGE"},
		}
	}
	return []badRow{
		{"200 KiB header", row{headers: map[string]any{"trace": strings.Repeat("x", 200*kib)}}, "headers .* frames"},
		{"17 MiB body", row{binary: make([]byte, 17*mib)}, "larger than|max.message.size"},
	}
}

func (r *rig) requireDead(id string, bad badRow) {
	r.t.Helper()
	require.Regexp(r.t, "^dead 1 .*("+bad.reason+")",
		value[string](r, `SELECT concat_ws(' ', status, attempts, last_error) FROM outbox.messages WHERE id = $1`, id), bad.name)
}

func TestOnlyTheBadRowOfABatchIsCharged(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		bads := append(oversized(r.kind), badRow{"256-byte topic", row{topic: overlongName}, "topic"})
		if r.kind == rabbitMQ {
			bads = append(bads,
				badRow{"256-byte header name", row{headers: map[string]any{overlongName: "x"}}, "header name"},
				badRow{"CC header", row{headers: map[string]any{"CC": "elsewhere"}}, "CC"})
		}
		// One worker with room for all makes each commit one batch.
		r.start("RELAY_WORKERS=1", "RELAY_BATCH_BYTES=64MiB")
		for i, bad := range bads {
			bad.row.key = bad.name
			ids := r.commit(slices.Concat(spread(50, "before", 50), []row{bad.row}, spread(50, "after", 50))...)
			r.audit(i + 1)
			r.requireDead(ids[50], bad)
			require.Equal(t, i+1, r.count(`attempts > 0`), bad.name)
		}
	})
}

func TestAnOversizedMessageHoldsOnlyItsKey(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		r.start("RELAY_WORKERS=1", "RELAY_BATCH_BYTES=64MiB")
		for i, bad := range oversized(r.kind) {
			bad.row.key = bad.name
			ids := r.commit(slices.Concat([]row{bad.row}, following(1, bad.name), spread(10, "other", 10))...)
			assert.Equal(t, 10*(i+1), r.audit(2*(i+1)).Arrived)
			r.requireDead(ids[0], bad)
			assert.Equal(t, i+1, r.count(`status = 'held' AND attempts = 0`))
		}
	})
}

func TestGoodRowsFlowPastMoreBadOnesThanABatchHoldsAndTheRelayRests(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		bad := spread(600, "bad", 600)
		for i := range bad {
			bad[i].topic = []string{overlongName, r.topic + ".missing"}[i%2]
		}
		r.commit(bad...)
		r.commit(spread(100, "good", 20)...)
		relay := r.start("RELAY_BATCH_SIZE=50", "RELAY_RETRY_MIN=1h", "RELAY_RETRY_MAX=1h")
		r.audit(600)
		assert.Equal(t, 300, r.count(`status = 'dead' AND attempts = 1`))
		assert.Equal(t, 300, r.count(`status = 'retrying' AND attempts = 1`))

		// A busy machine can only lower the processor time that the relay gets.
		const window = 1500 * time.Millisecond
		start := time.Now()
		batches, cpu := relay.metric("outbox_relay_batch_rows_count"), relay.metric("process_cpu_seconds_total")
		time.Sleep(window)
		assert.Equal(t, batches, relay.metric("outbox_relay_batch_rows_count"))
		assert.Less(t, relay.metric("process_cpu_seconds_total")-cpu, time.Since(start).Seconds()/5)
	})
}

func TestRowsWithNowhereToGoAreNotSentUntilTheyHave(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		later := r.topic + ".later"
		rows := spread(1000, "k", 200)
		for i := 1; i < len(rows); i += 2 {
			rows[i].topic = later
		}
		r.commit(rows...)
		relay := r.start("RELAY_RETRY_MIN=100ms", "RELAY_RETRY_MAX=500ms", "RELAY_MAX_ATTEMPTS=100000")
		r.awaitRows(100, `status = 'retrying' AND attempts >= 2 AND last_error <> ''`)
		r.awaitRows(500, `status = 'sent'`)
		r.awaitRows(400, `status = 'held'`)
		assert.Len(t, r.messages(), 500)
		assert.Zero(t, r.count(`status = 'sent' AND topic LIKE '%.later'`))
		assert.Positive(t, relay.metric("outbox_relay_publishes_total", `outcome="refused"`))

		require.NoError(t, r.broker.AddTopic(t.Context(), later))
		assert.Equal(t, 1000, r.audit(0).Arrived)
	})
}
