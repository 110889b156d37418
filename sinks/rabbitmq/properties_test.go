package rabbitmq_test

import (
	"encoding/json"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
)

func withProperties(t *testing.T, object string) sinks.Message {
	m := messages(1, "q")[0]
	require.NoError(t, json.Unmarshal([]byte(object), &m.Properties))
	return m
}

func TestPropertiesArrive(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", amqp.Table{"x-queue-type": "quorum"})
	full := withProperties(t, `{"correlation_id": "c", "reply_to": "r", "priority": 255, "expiration_ms": 315360000000,
		"content_encoding": "gzip", "app_id": "a", "partition": "Kafka's", "headers": {"both": 1, "cloudEvents:id": "forged",
		"s": "5", "big": -9223372036854775808, "f": 5.0, "b": true, "null": null, "list": [1, null, {"CC": ["x"]}]}}`)
	full.Headers = []sinks.Header{{Name: "both", Value: "plain"}, {Name: "plain", Value: "1"}, {Name: "cloudEvents:id", Value: "1"}}
	loose := withProperties(t, `{"correlation_id": 42, "priority": 5.0, "expiration_ms": "600000"}`)
	deliver(t, newSink(t, rabbitmq.Config{}, v.url), []sinks.Message{full, loose, messages(1, "q")[0]})

	got := v.drain("q")
	require.Len(t, got, 3)
	for i, want := range [][]any{{"c", "r", uint8(255), "315360000000", "gzip", "a"}, {"42", "", uint8(5), "600000", "", ""}, {"", "", uint8(0), "", "", ""}} {
		d := got[i]
		assert.Equal(t, want, []any{d.CorrelationId, d.ReplyTo, d.Priority, d.Expiration, d.ContentEncoding, d.AppId})
		delete(d.Headers, "x-delivery-count")
	}
	assert.Equal(t, amqp.Table{
		"both": int32(1), "plain": "1", "cloudEvents:id": "1", "s": "5", "big": int64(-1 << 63), "f": 5.0, "b": true, "null": nil,
		"list": []any{int32(1), nil, amqp.Table{"CC": []any{"x"}}},
	}, got[0].Headers)
	assert.Empty(t, got[2].Headers)
}

func TestABadPropertyIsNamedAndDisturbsNoOtherMessage(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	sink, long := newSink(t, rabbitmq.Config{}, v.url), `"`+strings.Repeat("é", 128)+`"`
	for name, values := range map[string][]string{
		"correlation_id": {long, `{}`, `true`}, "app_id": {long}, "content_encoding": {long, `[]`},
		"reply_to":      {long, `"amq.rabbitmq.reply-to"`},
		"priority":      {`256`, `-1`, `1.5`, `"high"`, `""`, `true`},
		"expiration_ms": {`-1`, `315360000001`, `99999999999999999999`, `"1 day"`},
		"headers": {
			`[]`, `"a"`, `{"CC": ["q"]}`, `{"BCC": 1}`, `{"Outbox-Key": "k"}`, `{` + long + `: 1}`, `{"a": [{` + long + `: 1}]}`,
			`{"n": 9223372036854775808}`, `{"n": 1` + strings.Repeat("0", 400) + `.5}`,
			`{"deep": ` + strings.Repeat("[", 65) + strings.Repeat("]", 65) + `}`, `{"wide": "` + strings.Repeat("x", 1<<17) + `"}`,
		},
	} {
		for _, value := range values {
			good := messages(2, "q")
			results := publish(sink, []sinks.Message{good[0], withProperties(t, `{"`+name+`": `+value+`}`), good[1]})
			requireAll(t, sinks.Invalid, name, results[1:2])
			require.Equal(t, idsOf(good), v.drainIDs("q"), value)
		}
	}
}

// A frame one byte too long would close the connection.
func TestTypedHeadersMayFillAFrame(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	sink := newSink(t, rabbitmq.Config{}, v.url)
	padded := func(n int) []sinks.Message {
		return []sinks.Message{withProperties(t, `{"priority": 1, "app_id": "a", "expiration_ms": 600000,
			"headers": {"a": [1, 5000000000, 1.5, true, null, {"b": "`+strings.Repeat("x", n)+`"}]}}`)}
	}
	// Each property or field by hand: the frame's fixed part and the id, three properties, and the header.
	const room = 131064 - (27 + 37) - (1 + 2 + 7) - (7 + 5 + 9 + 9 + 2 + 1 + 5 + 7)
	deliver(t, sink, padded(room))
	requireAll(t, sinks.Invalid, "take 131065 bytes", publish(sink, padded(room+1)))
}
