package inboxdb

import (
	"encoding/json"
	"strings"
	"unicode/utf8"
)

const maxErrorBytes = 8000

// IsText reports whether a text column can hold s as it is.
func IsText(s string) bool { return utf8.ValidString(s) && !strings.ContainsRune(s, 0) }

// AsText makes any bytes fit a text column.
func AsText(s string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(s, "?"), "\x00", `\x00`)
}

// ErrorText is the start of an error, fit to store.
func ErrorText(err error) string {
	text := err.Error()
	return AsText(text[:min(len(text), maxErrorBytes)])
}

// binaryValue is how inbox.parked holds a header value that is not text.
type binaryValue struct {
	Base64 []byte `json:"base64"`
}

// EncodeHeaders gives the value of Row.Headers.
func EncodeHeaders(headers map[string]string) string {
	values := make(map[string]any, len(headers))
	for name, value := range headers {
		if IsText(value) {
			values[AsText(name)] = value
		} else {
			values[AsText(name)] = binaryValue{[]byte(value)}
		}
	}
	encoded, _ := json.Marshal(values) // strings and bytes cannot fail
	return string(encoded)
}

// DecodeHeaders also takes what consumers in other languages parked: any other
// value becomes its JSON text.
func DecodeHeaders(encoded string) map[string]string {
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
