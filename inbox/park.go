package inbox

import (
	"context"
	"encoding/json"
	"strings"
)

// reason is why a message is parked, as in the column of that name.
type reason string

const (
	reasonFailed   reason = "failed"
	reasonCrashed  reason = "crashed"
	reasonWaiting  reason = "waiting"
	reasonNoID     reason = "no_id"
	reasonCorrupt  reason = "corrupt"
	reasonConflict reason = "conflict"
	reasonTooOld   reason = "too_old"
)

const maxErrorBytes = 8000

// parking is the decision that a message cannot have its effect now.
type parking struct {
	reason reason
	err    error
}

const parkSQL = `
	SELECT 1 FROM inbox.park($1::text, $2::text, $3::text, nullif($4::text, ''), $5::bytea, nullif($6::bytea, ''),
		nullif($7::text, ''), $8::text::jsonb, nullif($9::text, ''), nullif($10::text, ''), $11::int)`

func (in *Inbox) park(ctx context.Context, d *delivery, p *parking) error {
	_, err := in.persist(ctx, parkSQL, in.config.Consumer, string(p.reason), errorText(p.err), d.ID, d.Body, []byte(d.Key),
		asText(d.Topic), encodeHeaders(d.Headers), asText(d.Type), asText(d.ContentType), d.attempts)
	if err == nil {
		in.noteParked(d, p)
	}
	return err
}

func (in *Inbox) noteParked(d *delivery, p *parking) {
	in.metrics.Parked.Inc()
	if p.reason == reasonConflict {
		in.metrics.Conflicts.Inc()
	}
	if p.reason != reasonWaiting {
		in.log.Error("parked a message; see `relay inbox list`", "id", d.ID, "topic", d.Topic, "reason", p.reason, "error", errorText(p.err))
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
