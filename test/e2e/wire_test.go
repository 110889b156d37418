package e2e

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestWireFormat(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		const traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
		due := time.Now().Add(-time.Second).Truncate(time.Microsecond)
		rows := []rig.Row{{
			Key: "kunde-ü", Type: "order.created", ContentType: "application/json", Text: new(`{"total": 1}`),
			Headers: map[string]any{
				"traceparent": traceparent, "count": 3, "urgent": true, "tags": []string{"a"}, "absent": nil,
				"id": "forwarded", "outbox-seq": "forwarded", "outbox-key": "forwarded", "outbox-replay": "forwarded",
			},
		}, {Text: new("bare")}, {Text: new("scheduled"), DeliverAt: due}}
		ids := r.Commit(rows...)
		r.Exec(`UPDATE outbox.messages SET created_at = deliver_at - interval '1 hour' WHERE deliver_at IS NOT NULL`)
		r.Start("TZ=Asia/Tokyo")
		r.AwaitRows(len(rows), `status = 'sent'`)
		got := r.Messages()
		require.Len(t, got, len(rows))

		for i, id := range ids {
			m := got[id]
			want := map[string]string{
				"outbox-seq":    rig.Value[string](r, `SELECT seq::text FROM outbox.messages WHERE id = $1`, id),
				"outbox-sha256": fmt.Sprintf("%x", sha256.Sum256(rows[i].Body())),
			}
			if r.Kind == rig.Kafka {
				want["id"] = id
				assert.Len(t, m.Raw.(*kgo.Record).Headers, len(m.Headers), "a header is repeated")
				assert.GreaterOrEqual(t, m.Raw.(*kgo.Record).ProducerID, int64(0), "the producer is idempotent")
			} else {
				assert.Equal(t, amqp.Persistent, m.Raw.(amqp.Delivery).DeliveryMode)
				assert.Equal(t, "outbox", m.Raw.(amqp.Delivery).Exchange)
			}
			if rows[i].Key == "" {
				assert.Nil(t, m.Key)
			} else {
				maps.Copy(want, map[string]string{"traceparent": traceparent, "count": "3", "urgent": "true", "tags": `["a"]`})
				maps.Copy(want, map[string]map[string]string{
					rig.RabbitMQ: {"outbox-key": "kunde-ü", "id": "forwarded"},
					rig.Kafka:    {"type": "order.created", "content-type": "application/json"},
				}[r.Kind])
			}
			takeTime(t, m.Headers, "outbox-created-at", rig.Value[time.Time](r, `SELECT created_at FROM outbox.messages WHERE id = $1`, id))
			if !rows[i].DeliverAt.IsZero() {
				takeTime(t, m.Headers, "outbox-due-at", due)
			}
			assert.Equal(t, want, m.Headers)
			assert.Equal(t, []string{r.Topic, rows[i].Type, rows[i].ContentType}, []string{m.Topic, m.Type, m.ContentType})
		}
		r.Audit(0)
	})
}

// takeTime checks a header that holds a time in UTC, and removes it.
func takeTime(t *testing.T, headers map[string]string, name string, want time.Time) {
	t.Helper()
	got, err := time.Parse(time.RFC3339, headers[name])
	require.NoError(t, err, name)
	assert.Equal(t, want.UTC(), got, name)
	delete(headers, name)
}

func TestBytesOutEqualBytesIn(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		rows := []rig.Row{
			{Text: new(`{"b": 1,  "a":2, "b":3}`)},
			{Text: new(`{"zero":"\u0000"}`)},
			{Text: new(`C:\new\\table \x41 \101 "\"`)},
			{Text: new(`{"n":12345678901234567890,"f":1.10}`)},
			{Text: new("\ufeffé e\u0301 🧾\r\n\t ")},
			{Binary: []byte("\xff\xfe\x00\xc3\x28\\x00")},
			{Text: new("")},
			{Binary: []byte{}},
			{Key: "tombstone"},
		}
		ids := r.Commit(rows...)
		require.Equal(t, 1, r.Count(`payload IS NULL AND payload_binary IS NULL`))
		r.Start()
		r.AwaitRows(len(rows), `status = 'sent'`)
		got := r.Messages()
		for i, id := range ids {
			assert.Equal(t, string(rows[i].Body()), string(got[id].Body))
			if r.Kind == rig.Kafka {
				assert.Equal(t, rows[i].Key == "tombstone", got[id].Body == nil, "only NULL is a tombstone, but see row %d", i)
			}
		}
		r.Audit(0)
	})
}
