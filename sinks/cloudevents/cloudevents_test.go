package cloudevents

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func convert(config Config, m sinks.Message) inbox.Message {
	config.Source = "/shop"
	m.ID, m.Topic, m.CreatedAt = "1", "orders", time.Unix(0, 0)
	m.Headers = append(m.Headers, sinks.Header{Name: sinks.HeaderSHA256, Value: fmt.Sprintf("%x", sha256.Sum256(m.Body))})
	event := config.event(m)
	headers := map[string]string{}
	for _, h := range event.Headers {
		headers[h.Name] += h.Value // a repeated name would show
	}
	return inbox.Message{ID: event.ID, ContentType: event.ContentType, Body: event.Body, Headers: headers}
}

func FuzzTheInboxGetsTheWritersBytesBack(f *testing.F) {
	for _, contentType := range []string{"", "application/json", "text/plain; charset=utf-8", "text/json", "application/x+json", "image/png", ";"} {
		for _, body := range []string{"", "null", `"text"`, `{"b": "<\u0000>", "b": 12345678901234567890}`, " {}\n", "plain", "\xff\x00", "\"\xff\""} {
			f.Add(contentType, []byte(body))
		}
	}
	f.Fuzz(func(t *testing.T, contentType string, body []byte) {
		if mediaType(contentType) == envelopeType || string([]rune(contentType)) != contentType {
			t.Skip()
		}
		for _, config := range []Config{{Structured: true}, {Prefix: KafkaPrefix}, {Prefix: AMQPPrefix}, {Prefix: MQTTPrefix}} {
			m, err := convert(config, sinks.Message{ContentType: contentType, Body: append([]byte{}, body...)}).OpenEvent()
			require.NoError(t, err)
			require.NoError(t, m.Verify())
			assert.Equal(t, []string{string(body), contentType, "orders", "/shop"}, []string{string(m.Body), m.ContentType, m.Type, m.Headers["ce_source"]})
		}
	})
}

func TestWritersAddAttributesButCannotReplaceTheRelays(t *testing.T) {
	got := convert(Config{Prefix: MQTTPrefix}, sinks.Message{Key: "k", Type: "paid", Headers: []sinks.Header{
		{Name: "ce_subject", Value: "order-1"}, {Name: "ce_source", Value: "/till"}, {Name: "ce_id", Value: "forged"},
		{Name: "ce_data", Value: "forged"}, {Name: "type", Value: "forged"}, {Name: "tenant", Value: "a"},
	}}).Headers
	delete(got, sinks.HeaderSHA256)
	assert.Equal(t, map[string]string{
		"specversion": "1.0", "id": "1", "source": "/till", "type": "paid", "time": "1970-01-01T00:00:00Z",
		"partitionkey": "k", "subject": "order-1", "tenant": "a",
	}, got)
}

func TestTombstonesAndReadyMadeEventsKeepTheirBodies(t *testing.T) {
	config := Config{Structured: true, Prefix: KafkaPrefix}
	tombstone := convert(config, sinks.Message{})
	assert.Nil(t, tombstone.Body)
	assert.Equal(t, "1", tombstone.Headers["ce_id"])
	assert.Equal(t, "{}", string(convert(config, sinks.Message{ContentType: envelopeType, Body: []byte("{}")}).Body))
}

// Kafka sends such a header as the content type, when the row has none.
func TestAContentTypeInAHeaderDescribesTheData(t *testing.T) {
	withHeader := func(contentType string) sinks.Message {
		return sinks.Message{Body: []byte("12"), Headers: []sinks.Header{{Name: "content-type", Value: contentType}}}
	}
	config := Config{Structured: true}
	assert.Contains(t, string(convert(config, withHeader("text/plain")).Body), `"data":"12","datacontenttype":"text/plain"`)
	assert.NotContains(t, convert(config, withHeader("text/plain")).Headers, "content-type")
	readyMade := convert(config, withHeader(envelopeType))
	assert.Equal(t, []string{"12", envelopeType}, []string{string(readyMade.Body), readyMade.ContentType})

	both := withHeader("text/plain")
	both.ContentType = "application/json"
	assert.Contains(t, string(convert(config, both).Body), `"datacontenttype":"application/json"`)
}

func TestTheSourceMustBeAURI(t *testing.T) {
	for _, source := range []string{"", "my shop", "%zz"} {
		_, err := Wrap(nil, Config{Source: source})
		assert.Error(t, err, source)
	}
}

func TestABodyWithAContentEncodingGetsNoEnvelope(t *testing.T) {
	for encoding, contentType := range map[string]string{`"gzip"`: "", `"UTF-8"`: envelopeType} {
		m := sinks.Message{Body: []byte("body"), Properties: map[string]json.RawMessage{"content_encoding": []byte(encoding)}}
		assert.Equal(t, contentType, convert(Config{Structured: true, Prefix: AMQPPrefix}, m).ContentType)
		assert.Equal(t, envelopeType, convert(Config{Structured: true, Prefix: KafkaPrefix}, m).ContentType)
	}
}
