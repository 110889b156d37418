package e2e

import (
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestPropertiesReachTheirBrokerOrMakeADeadLetter(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		enqueue := func(key, properties string, size int) string {
			return rig.Value[string](r, `SELECT outbox.enqueue($1, repeat('x', $4), key => $2, properties => $3::text::jsonb)::text`, r.Topic, key, properties, size)
		}
		const good = `{"priority": 3, "partition": 1, "reply_to": null, "timestamp": null}`
		bad := enqueue("bad", `{"priority": 300, "partition": 300}`, 1)
		enqueue("bad", good, 1)
		// A large row's content is read apart.
		ids := []string{enqueue("small", good, 1), enqueue("large", good, 500*rig.KiB)}
		r.Start()
		r.AwaitRows(2, `status = 'sent'`)
		r.AwaitRows(1, `status = 'held'`)
		r.AwaitRows(1, `status = 'dead' AND last_error ~ 'the property (priority|partition) '`)

		got := r.Messages()
		require.Len(t, got, 2)
		for _, id := range ids {
			if r.Kind == rig.Kafka {
				assert.EqualValues(t, 1, got[id].Raw.(*kgo.Record).Partition)
			} else {
				assert.EqualValues(t, 3, got[id].Raw.(amqp.Delivery).Priority)
			}
		}
		r.Exec(`UPDATE outbox.messages SET properties = NULL, status = 'pending' WHERE id = $1`, bad)
		r.AwaitRows(4, `status = 'sent'`)
	})
}

func TestKafkasTransactionsHonourProperties(t *testing.T) {
	r := newOnceRig(t)
	r.Exec(`INSERT INTO outbox.messages (topic, key, payload, properties) VALUES
		($1, 'partition', 'p', '{"partition": 300}'),
		($1, 'timestamp', 'p', jsonb_build_object('partition', 1, 'timestamp', now() + interval '1 year')),
		($1, 'key_base64', 'p', '{"key_base64": "?"}'),
		($1, 'good', 'p', jsonb_build_object('partition', 1, 'timestamp', now() - interval '1 day', 'key_base64', 'AP8='))`, r.Topic)
	r.start()
	r.AwaitRows(3, `status = 'dead' AND last_error ~ ('the property ' || key)`)
	r.AwaitRows(1, `status = 'sent'`)
	got := r.Messages()
	require.Len(t, got, 1)
	for _, m := range got {
		record := m.Raw.(*kgo.Record)
		assert.Equal(t, []any{int32(1), []byte{0, 255}}, []any{record.Partition, record.Key})
		assert.Greater(t, time.Since(record.Timestamp), 22*time.Hour)
	}
}
