package inbox

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

const maxErrorBytes = 8000

func (in *Inbox) park(ctx context.Context, d *delivery, r *retry.Refusal) error {
	row := inboxdb.Row{MessageID: d.ID, Topic: asText(d.Topic), Type: asText(d.Type), ContentType: asText(d.ContentType),
		Headers: encodeHeaders(d.Headers), Key: []byte(d.Key), Body: d.Body, Attempts: d.attempts}
	err := in.retry.Persist(ctx, func() error { return d.named(in.db.Park(ctx, row, r.Reason, errorText(r.Err))) })
	if err == nil {
		in.noteParked(d, r)
	}
	return err
}

func (in *Inbox) noteParked(d *delivery, r *retry.Refusal) {
	in.metrics.Parked.Inc()
	if r.Reason == retry.Conflict {
		in.metrics.Conflicts.Inc()
	}
	if r.Reason != retry.Waiting {
		in.log.Error("parked a message; see `relay inbox list`", "id", d.ID, "topic", d.Topic, "reason", r.Reason, "error", errorText(r.Err))
	}
}

// asText makes any bytes fit a text column.
func asText(s string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(s, "?"), "\x00", `\x00`)
}

func errorText(err error) string {
	text := err.Error()
	return asText(text[:min(len(text), maxErrorBytes)])
}

// binaryValue is how inbox.parked holds a header value that is not text.
type binaryValue struct {
	Base64 []byte `json:"base64"`
}

func encodeHeaders(headers map[string]string) string {
	values := make(map[string]any, len(headers))
	for name, value := range headers {
		if isText(value) {
			values[asText(name)] = value
		} else {
			values[asText(name)] = binaryValue{[]byte(value)}
		}
	}
	encoded, _ := json.Marshal(values) // strings and bytes cannot fail
	return string(encoded)
}

// decodeHeaders also takes what consumers in other languages parked: any other
// value becomes its JSON text.
func decodeHeaders(encoded string) map[string]string {
	var values map[string]json.RawMessage
	_ = json.Unmarshal([]byte(encoded), &values) // anything but an object holds no headers
	headers := make(map[string]string, len(values))
	for name, raw := range values {
		var text string
		var binary binaryValue
		switch {
		case json.Unmarshal(raw, &text) == nil:
			headers[name] = text
		case json.Unmarshal(raw, &binary) == nil && binary.Base64 != nil:
			headers[name] = string(binary.Base64)
		default:
			headers[name] = string(raw)
		}
	}
	return headers
}
