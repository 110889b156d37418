package e2e

import (
	"crypto/rand"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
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
	row    rig.Row
	reason string
}

// oversized returns a row over the client's limit, and one that only the broker refuses.
func oversized(kind string) []badRow {
	if kind == rig.Kafka {
		return []badRow{
			{"17 MiB body", rig.Row{Binary: make([]byte, 17*rig.MiB)}, "relay's limit"},
			{"record over the topic's limit", rig.Row{Binary: noise(rig.KafkaTopicLimit + 100*rig.KiB)}, "MESSAGE_TOO_LARGE"},
		}
	}
	return []badRow{
		{"200 KiB header", rig.Row{Headers: map[string]any{"trace": strings.Repeat("x", 200*rig.KiB)}}, "headers .* frames"},
		{"17 MiB body", rig.Row{Binary: make([]byte, 17*rig.MiB)}, "larger than|max.message.size"},
	}
}

func requireDead(r *rig.Rig, id string, bad badRow) {
	r.T.Helper()
	require.Regexp(r.T, "^dead 1 .*("+bad.reason+")",
		rig.Value[string](r, `SELECT concat_ws(' ', status, attempts, last_error) FROM outbox.messages WHERE id = $1`, id), bad.name)
}

func TestOnlyTheBadRowOfABatchIsCharged(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		bads := append(oversized(r.Kind), badRow{"256-byte topic", rig.Row{Topic: overlongName}, "topic"})
		if r.Kind == rig.RabbitMQ {
			bads = append(bads,
				badRow{"256-byte header name", rig.Row{Headers: map[string]any{overlongName: "x"}}, "header name"},
				badRow{"CC header", rig.Row{Headers: map[string]any{"CC": "elsewhere"}}, "CC"})
		}
		// One worker with room for all makes each commit one batch.
		r.Start("RELAY_WORKERS=1", "RELAY_BATCH_BYTES=64MiB")
		for i, bad := range bads {
			bad.row.Key = bad.name
			ids := r.Commit(slices.Concat(rig.Spread(50, "before", 50), []rig.Row{bad.row}, rig.Spread(50, "after", 50))...)
			r.Audit(i + 1)
			requireDead(r, ids[50], bad)
			require.Equal(t, i+1, r.Count(`attempts > 0`), bad.name)
		}
	})
}

func TestAnOversizedMessageHoldsOnlyItsKey(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		r.Start("RELAY_WORKERS=1", "RELAY_BATCH_BYTES=64MiB")
		for i, bad := range oversized(r.Kind) {
			bad.row.Key = bad.name
			ids := r.Commit(slices.Concat([]rig.Row{bad.row}, rig.Following(1, bad.name), rig.Spread(10, "other", 10))...)
			assert.Equal(t, 10*(i+1), r.Audit(2*(i+1)).Arrived)
			requireDead(r, ids[0], bad)
			assert.Equal(t, i+1, r.Count(`status = 'held' AND attempts = 0`))
		}
	})
}

func TestGoodRowsFlowPastMoreBadOnesThanABatchHoldsAndTheRelayRests(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		bad := rig.Spread(600, "bad", 600)
		for i := range bad {
			bad[i].Topic = []string{overlongName, r.Topic + ".missing"}[i%2]
		}
		r.Commit(bad...)
		r.Commit(rig.Spread(100, "good", 20)...)
		relay := r.Start("RELAY_BATCH_SIZE=50", "RELAY_RETRY_MIN=1h", "RELAY_RETRY_MAX=1h")
		r.Audit(600)
		assert.Equal(t, 300, r.Count(`status = 'dead' AND attempts = 1`))
		assert.Equal(t, 300, r.Count(`status = 'retrying' AND attempts = 1`))

		// A busy machine can only lower the processor time that the relay gets.
		const window = 1500 * time.Millisecond
		start := time.Now()
		batches, cpu := relay.Metric("outbox_relay_batch_rows_count"), relay.Metric("process_cpu_seconds_total")
		time.Sleep(window)
		assert.Equal(t, batches, relay.Metric("outbox_relay_batch_rows_count"))
		assert.Less(t, relay.Metric("process_cpu_seconds_total")-cpu, time.Since(start).Seconds()/5)
	})
}

func TestRowsWithNowhereToGoAreNotSentUntilTheyHave(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		later := r.Topic + ".later"
		rows := rig.Spread(1000, "k", 200)
		for i := 1; i < len(rows); i += 2 {
			rows[i].Topic = later
		}
		r.Commit(rows...)
		relay := r.Start("RELAY_RETRY_MIN=100ms", "RELAY_RETRY_MAX=500ms", "RELAY_MAX_ATTEMPTS=100000")
		r.AwaitRows(100, `status = 'retrying' AND attempts >= 2 AND last_error <> ''`)
		r.AwaitRows(500, `status = 'sent'`)
		r.AwaitRows(400, `status = 'held'`)
		assert.Len(t, r.Messages(), 500)
		assert.Zero(t, r.Count(`status = 'sent' AND topic LIKE '%.later'`))
		assert.Positive(t, relay.Metric("outbox_relay_publishes_total", `outcome="refused"`))

		require.NoError(t, r.Broker.AddTopic(t.Context(), later))
		assert.Equal(t, 1000, r.Audit(0).Arrived)
	})
}
