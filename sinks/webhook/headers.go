package webhook

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	headerType     = "outbox-type"
	headerEncoding = "outbox-encoding"
)

// A row's headers of these names are left out: they steer a request, frame it or vouch for it.
var (
	reserved = []string{
		"host", "forwarded", "x-real-ip", "x-host", "x-original-url", "x-rewrite-url", "x-http-method", "x-http-method-override", "x-method-override",
		"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings", "expect", "content-length", "accept-encoding",
		"authorization", "cookie", "user-agent", "idempotency-key",
	}
	// Svix's libraries read svix-id ahead of webhook-id.
	reservedPrefixes = []string{"webhook-", "svix-", "proxy-", "x-forwarded-"}
)

func isReserved(name string) bool {
	name = strings.ReplaceAll(name, "_", "-") // CGI and its heirs do not tell them apart
	return slices.Contains(reserved, name) ||
		slices.ContainsFunc(reservedPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// headersOf returns the headers that depend on the message alone. Their names
// are in lower case, since net/http silently repeats a request in which it
// finds the spelling Idempotency-Key or X-Idempotency-Key.
func headersOf(m *sinks.Message) (map[string][]string, error) {
	h := make(map[string][]string, len(m.Headers)+10)
	for _, header := range m.Headers {
		if !httpguts.ValidHeaderFieldName(header.Name) {
			return nil, fmt.Errorf("HTTP does not allow the header name %.80q", header.Name)
		}
		name := strings.ToLower(header.Name)
		if isReserved(name) {
			continue
		}
		if !httpguts.ValidHeaderFieldValue(header.Value) {
			return nil, fmt.Errorf("the header %.80q has a control character, which HTTP cannot carry", header.Name)
		}
		h[name] = append(h[name], header.Value)
	}

	contentType := m.ContentType
	if given := h["content-type"]; given != nil {
		contentType = cmp.Or(contentType, given[0])
	}
	if contentType == "" {
		contentType = guessType(m.Body)
	}
	for _, own := range []struct {
		field, name, value string
		present            bool
	}{
		{"id", "webhook-id", m.ID, true},
		{"id", "idempotency-key", m.ID, true},
		{"topic", sinks.HeaderTopic, m.Topic, true},
		{"key", sinks.HeaderKey, m.Key, m.HasKey},
		{"type", headerType, m.Type, m.Type != ""},
		{"content_type", "content-type", contentType, contentType != ""},
		{"payload", headerEncoding, "tombstone", m.Body == nil},
	} {
		if !httpguts.ValidHeaderFieldValue(own.value) {
			return nil, fmt.Errorf("the %s has a control character, which the HTTP header %s cannot carry", own.field, own.name)
		}
		if delete(h, own.name); own.present {
			h[own.name] = []string{own.value}
		}
	}
	return h, nil
}

// guessType is there because most frameworks parse no body that lacks a type.
func guessType(body []byte) string {
	switch {
	case len(body) == 0:
		return ""
	case json.Valid(body):
		return "application/json"
	default:
		return "application/octet-stream"
	}
}
