package cloudevents

import (
	"bytes"
	"io"
	"testing"

	"github.com/cloudevents/sdk-go/v2/binding"
	sdkhttp "github.com/cloudevents/sdk-go/v2/protocol/http"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv/webhooktest"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestTheSDKReadsAWebhook(t *testing.T) {
	for mode, encoding := range map[string]binding.Encoding{"cloudevents": binding.EncodingBinary, "cloudevents-json": binding.EncodingStructured} {
		t.Run(mode, func(t *testing.T) {
			e := webhooktest.New(t, nil)
			r := rig.OnTopic(t, "orders", e.Drain, "RELAY_SINK=webhook", "RELAY_WEBHOOK_URL="+e.URL, "RELAY_WEBHOOK_SECRET="+e.Secret)
			row := rig.Row{Key: "k", Type: "order.paid", Text: new(`{"b": 1}`), Headers: map[string]any{"ce_subject": `5% "é"`, "CE-ID": "forged"}}
			id := r.Commit(row)[0]
			r.Start("RELAY_FORMAT="+mode, "RELAY_CLOUDEVENTS_SOURCE=/shop")
			r.AwaitRows(1, `status = 'sent'`)
			request := e.Requests()[0]
			message := sdkhttp.NewMessage(request.Header, io.NopCloser(bytes.NewReader(request.Payload)))
			require.Equal(t, encoding, message.ReadEncoding())
			event, err := binding.ToEvent(t.Context(), message)
			require.NoError(t, err)
			require.NoError(t, event.Validate())
			assert.Equal(t, []string{id, "/shop", "order.paid", *row.Text}, []string{event.ID(), event.Source(), event.Type(), string(event.Data())})
			if encoding == binding.EncodingBinary {
				assert.Equal(t, "5%25%20%22%C3%A9%22", request.Header.Get("ce-subject"))
			}
		})
	}
}
