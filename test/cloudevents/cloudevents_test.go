// Package cloudevents reads the relay's events with the official SDK. It is a
// module of its own, since the SDK's bindings need other client versions.
package cloudevents

import (
	"strings"
	"testing"
	"time"

	goamqp "github.com/Azure/go-amqp"
	sdkamqp "github.com/cloudevents/sdk-go/protocol/amqp/v2"
	sdkkafka "github.com/cloudevents/sdk-go/protocol/kafka_sarama/v2"
	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// asSDKMessage only moves the parts over. The SDK finds the event in them.
func asSDKMessage(kind string, m broker.Message) binding.Message {
	raw, properties := map[string][]byte{}, map[string]any{}
	for name, value := range m.Headers {
		raw[name], properties[name] = []byte(value), value
	}
	if kind == rig.Kafka {
		return sdkkafka.NewMessage(m.Body, m.Headers["content-type"], raw)
	}
	message := &goamqp.Message{Data: [][]byte{m.Body}, ApplicationProperties: properties}
	if m.ContentType != "" {
		message.Properties = &goamqp.MessageProperties{ContentType: &m.ContentType}
	}
	return sdkamqp.NewMessage(message, nil)
}

func TestTheSDKReadsBothModes(t *testing.T) {
	for format, encoding := range map[string]binding.Encoding{"cloudevents": binding.EncodingBinary, "cloudevents-json": binding.EncodingStructured} {
		t.Run(format, func(t *testing.T) {
			rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) { readBack(t, r, format, encoding) })
		})
	}
}

func readBack(t *testing.T, r *rig.Rig, format string, encoding binding.Encoding) {
	rows := []rig.Row{
		{Key: "k", Type: "order.paid", ContentType: "application/json", Text: new(`{"b": 1, "a": "<"}`), Headers: map[string]any{"ce_subject": "order-1"}},
		{ContentType: "text/plain", Text: new("grüße \"x\"")},
		{ContentType: "application/octet-stream", Binary: []byte{0xff, 0}},
		{Text: new(`{"bare": true}`)},
	}
	ids := r.Commit(rows...)
	r.Start("RELAY_FORMAT="+strings.ToUpper(format), "RELAY_CLOUDEVENTS_SOURCE=/shop")
	r.AwaitRows(len(rows), `status = 'sent'`)
	got := r.Messages()
	for i, id := range ids {
		message := asSDKMessage(r.Kind, got[id])
		require.Equal(t, encoding, message.ReadEncoding())
		event, err := binding.ToEvent(t.Context(), message)
		require.NoError(t, err)
		require.NoError(t, event.Validate())
		assert.Equal(t, []string{id, "/shop", rows[i].ContentType}, []string{event.ID(), event.Source(), event.DataContentType()})
		assert.Equal(t, rows[i].Body(), event.Data())
		assert.True(t, event.Time().Equal(rig.Value[time.Time](r, `SELECT created_at FROM outbox.messages WHERE id = $1`, id)))
		if i == 0 {
			assert.Equal(t, []any{"order.paid", "order-1", "k"}, []any{event.Type(), event.Subject(), event.Extensions()["partitionkey"]})
		} else {
			assert.Equal(t, got[id].Topic, event.Type())
		}
	}
}
