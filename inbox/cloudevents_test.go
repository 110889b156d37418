package inbox

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
)

func TestOtherProducersEventsAreKnownBySourceAndID(t *testing.T) {
	events := []Message{{
		ContentType: "application/cloudevents+json; charset=UTF-8",
		Body:        []byte(`{"specversion":"1.0","id":"7","source":"/shop","type":"paid","retries":3,"subject":null,"data":{"n": 1}}`),
	}}
	for _, prefix := range []string{"ce_", "ce-", "cloudEvents:", "cloudEvents_", ""} {
		events = append(events, Message{Body: []byte(`{"n": 1}`), Headers: map[string]string{
			prefix + "specversion": "1.0", prefix + "id": "7", prefix + "source": "/shop", prefix + "type": "paid", prefix + "retries": "3",
			"x-tenant": "a",
		}})
	}
	for _, event := range events {
		d, refusal := new(Inbox).admit(event)
		require.Nil(t, refusal)
		assert.Equal(t, []string{"/shop 7", "paid", `{"n": 1}`, "3"}, []string{d.ID, d.Type, string(d.Body), d.Headers["ce_retries"]})
		assert.NotContains(t, d.Headers, "ce_subject")
		assert.NotContains(t, d.Headers, "ce_x-tenant")
	}
}

func TestADamagedEventIsParkedWhole(t *testing.T) {
	for name, m := range map[string]Message{
		"cut short":    {Body: []byte(`{"specversion":"1.0"`)},
		"not an event": {Body: []byte(`null`)},
		"bad base64":   {Body: []byte(`{"specversion":"1.0","data_base64":"!"}`)},
		"wrong digest": {Body: []byte(`{"specversion":"1.0"}`), Headers: map[string]string{"outbox-sha256": "00"}},
	} {
		m.ID, m.ContentType = "1", "application/cloudevents+json"
		d, refusal := new(Inbox).admit(m)
		require.NotNil(t, refusal, name)
		assert.Equal(t, retry.Corrupt, refusal.Reason, name)
		assert.Equal(t, m, d.Message, name)
	}
}
