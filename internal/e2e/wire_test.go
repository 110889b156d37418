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
)

func TestWireFormat(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		const traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
		due := time.Now().Add(-time.Second).Truncate(time.Microsecond)
		rows := []row{{
			key: "kunde-ü", kind: "order.created", contentType: "application/json", text: new(`{"total": 1}`),
			headers: map[string]any{
				"traceparent": traceparent, "count": 3, "urgent": true, "tags": []string{"a"}, "absent": nil,
				"id": "forwarded", "outbox-seq": "forwarded", "outbox-key": "forwarded", "outbox-replay": "forwarded",
			},
		}, {text: new("bare")}, {text: new("scheduled"), deliverAt: due}}
		ids := r.commit(rows...)
		r.start("TZ=Asia/Tokyo")
		r.awaitRows(len(rows), `status = 'sent'`)
		got := r.messages()
		require.Len(t, got, len(rows))

		for i, id := range ids {
			m := got[id]
			want := map[string]string{
				"outbox-seq":    value[string](r, `SELECT seq::text FROM outbox.messages WHERE id = $1`, id),
				"outbox-sha256": fmt.Sprintf("%x", sha256.Sum256(rows[i].body())),
			}
			if r.kind == kafka {
				want["id"] = id
				assert.Len(t, m.Raw.(*kgo.Record).Headers, len(m.Headers), "a header is repeated")
				assert.GreaterOrEqual(t, m.Raw.(*kgo.Record).ProducerID, int64(0), "the producer is idempotent")
			} else {
				assert.Equal(t, amqp.Persistent, m.Raw.(amqp.Delivery).DeliveryMode)
				assert.Equal(t, "outbox", m.Raw.(amqp.Delivery).Exchange)
			}
			if rows[i].key == "" {
				assert.Nil(t, m.Key)
			} else {
				maps.Copy(want, map[string]string{"traceparent": traceparent, "count": "3", "urgent": "true", "tags": `["a"]`})
				maps.Copy(want, map[string]map[string]string{
					rabbitMQ: {"outbox-key": "kunde-ü"},
					kafka:    {"type": "order.created", "content-type": "application/json"},
				}[r.kind])
			}
			takeTime(t, m.Headers, "outbox-created-at", value[time.Time](r, `SELECT created_at FROM outbox.messages WHERE id = $1`, id))
			if !rows[i].deliverAt.IsZero() {
				takeTime(t, m.Headers, "outbox-due-at", due)
			}
			assert.Equal(t, want, m.Headers)
			assert.Equal(t, []string{r.topic, rows[i].kind, rows[i].contentType}, []string{m.Topic, m.Type, m.ContentType})
		}
		r.audit(0)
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
	onEachBroker(t, func(t *testing.T, r *rig) {
		rows := []row{
			{text: new(`{"b": 1,  "a":2, "b":3}`)},
			{text: new(`{"zero":"\u0000"}`)},
			{text: new(`C:\new\\table \x41 \101 "\"`)},
			{text: new(`{"n":12345678901234567890,"f":1.10}`)},
			{text: new("\ufeffé e\u0301 🧾\r\n\t ")},
			{binary: []byte("\xff\xfe\x00\xc3\x28\\x00")},
			{text: new("")},
			{binary: []byte{}},
			{key: "tombstone"},
		}
		ids := r.commit(rows...)
		require.Equal(t, 1, r.count(`payload IS NULL AND payload_binary IS NULL`))
		r.start()
		r.awaitRows(len(rows), `status = 'sent'`)
		got := r.messages()
		for i, id := range ids {
			assert.Equal(t, string(rows[i].body()), string(got[id].Body))
			if r.kind == kafka {
				assert.Equal(t, rows[i].key == "tombstone", got[id].Body == nil, "only NULL is a tombstone, but see row %d", i)
			}
		}
		r.audit(0)
	})
}
