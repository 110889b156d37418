package inbox

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"mime"
	"regexp"
	"strings"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// OpenEvent gives a CloudEvent one form, whatever its mode and binding: Body is
// its data, and each attribute is a header named ce_ and the attribute's name.
// Other messages come back as they are, and so does a damaged one, beside the
// error. An inbox does this before it runs a handler.
func (m Message) OpenEvent() (Message, error) {
	opened := m
	attributes := binaryAttributes(m.Headers)
	if media, _, _ := mime.ParseMediaType(m.ContentType); media == "application/cloudevents+json" {
		err := m.Verify()
		if err == nil {
			attributes, opened.Body, err = openEnvelope(m.Body)
		}
		if err != nil {
			return m, fmt.Errorf("the body is not a sound CloudEvent: %w", err)
		}
		opened.ContentType = attributes["datacontenttype"]
		opened.Headers = maps.Clone(m.Headers)
		delete(opened.Headers, sinks.HeaderSHA256) // it was that of the envelope
	} else if attributes == nil {
		return m, nil
	}

	headers := make(map[string]string, len(opened.Headers)+len(attributes))
	maps.Copy(headers, opened.Headers)
	for name, value := range attributes {
		headers["ce_"+name] = value
	}
	opened.Headers, opened.Type = headers, cmp.Or(attributes["type"], m.Type)
	if m.ID == "" && attributes["id"] != "" {
		// An event's id is unique only within its source.
		opened.ID = attributes["source"] + " " + attributes["id"]
	}
	return opened, nil
}

var attributeName = regexp.MustCompile(`^[a-zA-Z0-9]+$`)

// binaryAttributes returns nil unless the headers are those of an event. MQTT's
// binding has no prefix, so only a name's form tells an attribute there.
func binaryAttributes(headers map[string]string) map[string]string {
	for _, prefix := range []string{"ce_", "cloudEvents:", "cloudEvents_", "ce-", ""} {
		if _, ok := headers[prefix+"specversion"]; !ok {
			continue
		}
		attributes := map[string]string{}
		for header, value := range headers {
			if name, ok := strings.CutPrefix(header, prefix); ok && attributeName.MatchString(name) {
				attributes[name] = value
			}
		}
		return attributes
	}
	return nil
}

func openEnvelope(body []byte) (attributes map[string]string, data []byte, err error) {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(body, &members); err != nil {
		return nil, nil, err
	}
	attributes = map[string]string{}
	for name, raw := range members {
		if name != "data" && name != "data_base64" && string(raw) != "null" {
			attributes[name] = string(textOf(raw))
		}
	}
	if attributes["specversion"] == "" {
		return nil, nil, errors.New("it has no specversion")
	}
	media, _, _ := mime.ParseMediaType(cmp.Or(attributes["datacontenttype"], "application/json"))
	switch encoded := members["data_base64"]; {
	case encoded != nil && string(encoded) != "null":
		err = json.Unmarshal(encoded, &data)
	case strings.HasSuffix(media, "/json") || strings.HasSuffix(media, "+json"):
		data = members["data"]
	default:
		data = textOf(members["data"])
	}
	return attributes, data, err
}

// textOf returns a JSON string's content, and any other value as it is.
func textOf(raw json.RawMessage) []byte {
	var text string
	if json.Unmarshal(raw, &text) != nil {
		return raw
	}
	return []byte(text)
}
