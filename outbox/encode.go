package outbox

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

const (
	chunkMessages = 5000
	chunkBytes    = 8 << 20
)

// statement takes a JSON array of rows as bytea, the one type that every driver
// and client encoding passes on alike. Its text barely varies, so it takes
// little room in a statement cache. Volatile functions run in ORDER BY order.
//
// A database in another encoding cannot hold all text, so there only ASCII
// goes to the payload column.
const statement = `
SELECT array_to_string(ARRAY(
	SELECT outbox.enqueue(
		topic => m.topic, key => m.key, headers => m.headers,
		payload => CASE WHEN p.as_text THEN convert_from(decode(m.payload, 'base64'), 'UTF8') END,
		payload_binary => CASE WHEN NOT p.as_text THEN decode(m.payload, 'base64') END,
		type => m.type, content_type => m.content_type,
		id => m.id, destination => m.destination, exchange => m.exchange,
		deliver_at => m.deliver_at, expires_at => m.expires_at,
		dedup_key => m.dedup_key, lock_key => m.lock_key)
	FROM ROWS FROM (json_to_recordset(convert_from($1::bytea, 'UTF8')::json) AS (
		topic text, key text, headers jsonb, payload text, is_text boolean, is_ascii boolean,
		type text, content_type text, id uuid, destination text, exchange text,
		deliver_at timestamptz, expires_at timestamptz, dedup_key text, lock_key boolean, properties jsonb
	)) WITH ORDINALITY AS m,
	LATERAL (SELECT m.is_text AND (m.is_ascii OR getdatabaseencoding() = 'UTF8')) AS p (as_text)
	ORDER BY m.ordinality
), ',')`

// statementFor names the properties only if there are some, since an outbox of the first release takes none.
func statementFor(messages []Message) string {
	if !slices.ContainsFunc(messages, func(m Message) bool { return len(m.Properties) > 0 }) {
		return statement
	}
	return strings.Replace(statement, "m.lock_key)", "m.lock_key, properties => m.properties)", 1)
}

// row is a Message as statement reads it. What is left out becomes NULL.
type row struct {
	Topic       string            `json:"topic"`
	Key         string            `json:"key,omitempty"`
	Headers     map[string]string `json:"headers,omitempty"`
	Properties  map[string]any    `json:"properties,omitempty"`
	Payload     []byte            `json:"payload"`
	IsText      bool              `json:"is_text"`
	IsASCII     bool              `json:"is_ascii"`
	Type        string            `json:"type,omitempty"`
	ContentType string            `json:"content_type,omitempty"`
	ID          string            `json:"id,omitempty"`
	Destination string            `json:"destination,omitempty"`
	Exchange    string            `json:"exchange,omitempty"`
	DeliverAt   time.Time         `json:"deliver_at,omitzero"`
	ExpiresAt   time.Time         `json:"expires_at,omitzero"`
	DedupKey    string            `json:"dedup_key,omitempty"`
	LockKey     bool              `json:"lock_key"`
}

// encodeChunk encodes as many leading messages as suit one statement, at least one.
func encodeChunk(messages []Message) (rows []byte, count int, err error) {
	rows = []byte{'['}
	for count < min(len(messages), chunkMessages) && len(rows) < chunkBytes {
		m := messages[count]
		encoded, err := json.Marshal(row{
			Topic: m.Topic, Key: m.Key, Headers: m.Headers, Properties: storedProperties(m.Properties),
			Payload: m.Payload, IsText: isText(string(m.Payload)), IsASCII: utf8.RuneCount(m.Payload) == len(m.Payload),
			Type: m.Type, ContentType: m.ContentType,
			ID: m.ID, Destination: m.Destination, Exchange: m.Exchange,
			DeliverAt: m.DeliverAt.UTC(), ExpiresAt: m.ExpiresAt.UTC(),
			DedupKey: m.DedupKey, LockKey: m.LockKey,
		})
		if err != nil {
			return nil, 0, err
		}
		rows = append(append(rows, encoded...), ',')
		count++
	}
	rows[len(rows)-1] = ']'
	return rows, count, nil
}

// storedProperties turns a Duration into milliseconds. JSON would write its nanoseconds.
func storedProperties(properties map[string]any) map[string]any {
	if life, ok := properties["expiration_ms"].(time.Duration); ok {
		properties = maps.Clone(properties)
		properties["expiration_ms"] = life.Milliseconds()
	}
	return properties
}

// checkText refuses what a text column cannot hold. JSON would replace invalid
// bytes without a word, and so merge keys that differ.
func (m Message) checkText() error {
	const rule = "must be valid UTF-8 without zero bytes"
	for _, field := range [...]struct{ name, value string }{
		{"Topic", m.Topic}, {"Key", m.Key}, {"Type", m.Type}, {"ContentType", m.ContentType},
		{"ID", m.ID}, {"Destination", m.Destination}, {"Exchange", m.Exchange}, {"DedupKey", m.DedupKey},
	} {
		if !isText(field.value) {
			return fmt.Errorf("%s %s", field.name, rule)
		}
	}
	for name, value := range m.Headers {
		if !isText(name) || !isText(value) {
			return fmt.Errorf("header %.100q %s", name, rule)
		}
	}
	for name, value := range m.Properties {
		encoded, err := json.Marshal(value)
		if err != nil {
			return fmt.Errorf("property %.100q: %w", name, err)
		}
		// The encoder writes these escapes for nothing else.
		escapes := strings.ReplaceAll(string(encoded), `\\`, "")
		if strings.Contains(escapes, `\ufffd`) || strings.Contains(escapes, `\u0000`) {
			return fmt.Errorf("property %.100q %s", name, rule)
		}
	}
	return nil
}

func isText(s string) bool {
	return utf8.ValidString(s) && !strings.Contains(s, "\x00")
}

// withTrace adds the W3C headers of the context's span, if it has one, to each
// message that names no trace of its own. The caller's values stay as they are.
func withTrace(ctx context.Context, messages []Message) []Message {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return messages
	}
	traced := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, traced)
	isParent := func(name string) bool { return strings.EqualFold(name, "traceparent") }
	messages = slices.Clone(messages)
	for i, m := range messages {
		if !slices.ContainsFunc(slices.Collect(maps.Keys(m.Headers)), isParent) {
			messages[i].Headers = maps.Clone(traced)
			maps.Copy(messages[i].Headers, m.Headers)
		}
	}
	return messages
}
