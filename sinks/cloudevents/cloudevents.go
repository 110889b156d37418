// Package cloudevents makes any sink send CloudEvents 1.0.
package cloudevents

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"mime"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/outboxrelay/outbox-relay/internal/sinkwrap"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// What each protocol binding puts before an attribute's name in binary mode.
const (
	KafkaPrefix = "ce_"
	// AMQPPrefix is the one of the binding's two spellings that the Go SDK reads.
	AMQPPrefix = "cloudEvents:"
	MQTTPrefix = ""
	// HTTPPrefix also has values percent-encoded, as its binding asks. NATS shares it.
	HTTPPrefix = "ce-"
)

// Config says how messages become events.
type Config struct {
	// Source is the events' source attribute, a URI reference.
	Source string
	// Structured puts the whole event in the body, as JSON. Otherwise the body
	// stays as it is and the attributes become headers.
	Structured bool
	// Prefix is that of the broker's binding.
	Prefix string
}

// Wrap returns a sink that turns each message into an event and hands it on.
func Wrap(sink sinks.Sink, config Config) (sinks.Sink, error) {
	if !isURI(config.Source) {
		return nil, errors.New("the CloudEvents source must be a URI reference, such as /shop/orders")
	}
	return sinkwrap.Around(sink, func(ctx context.Context, batch []sinks.Message, publish sinkwrap.Publish) []sinks.Result {
		events := make([]sinks.Message, len(batch))
		for i, m := range batch {
			events[i] = config.event(m)
		}
		return publish(ctx, events)
	}), nil
}

func isURI(text string) bool {
	_, err := url.Parse(text)
	return err == nil && text != "" && !strings.Contains(text, " ")
}

func (c Config) event(m sinks.Message) sinks.Message {
	// Some writers, such as adopted Debezium tables, can give it only as a header.
	if i := slices.IndexFunc(m.Headers, func(h sinks.Header) bool { return h.Name == "content-type" }); i >= 0 {
		m.ContentType = cmp.Or(m.ContentType, m.Headers[i].Value)
		m.Headers = slices.Concat(m.Headers[:i], m.Headers[i+1:])
	}
	if mediaType(m.ContentType) == envelopeType {
		return m // the writer has made the event itself
	}
	attributes, headers := c.attributes(&m)
	// A tombstone has to stay one, and a content encoding true, which only binary mode allows.
	if c.Structured && m.Body != nil && !c.sendsEncoding(&m) {
		m.Body, m.ContentType = envelope(attributes, m.ContentType, m.Body), envelopeType
		digest := sha256.Sum256(m.Body)
		if i := slices.IndexFunc(headers, func(h sinks.Header) bool { return h.Name == sinks.HeaderSHA256 }); i >= 0 {
			headers[i].Value = hex.EncodeToString(digest[:])
		}
		m.Headers = headers
		return m
	}
	m.Headers = slices.DeleteFunc(headers, func(h sinks.Header) bool {
		if c.Prefix == HTTPPrefix {
			h.Name = strings.ToLower(h.Name)
		}
		name, prefixed := strings.CutPrefix(h.Name, c.Prefix)
		return prefixed && attributes[name] != ""
	})
	for _, name := range slices.Sorted(maps.Keys(attributes)) {
		m.Headers = append(m.Headers, sinks.Header{Name: c.Prefix + name, Value: c.encode(attributes[name])})
	}
	return m
}

func (c Config) encode(value string) string {
	if c.Prefix != HTTPPrefix {
		return value
	}
	var encoded []byte
	for _, b := range []byte(value) {
		if b <= ' ' || b > '~' || b == '"' || b == '%' {
			encoded = fmt.Appendf(encoded, "%%%02X", b)
		} else {
			encoded = append(encoded, b)
		}
	}
	return string(encoded)
}

// sendsEncoding reports whether the message names an encoding, such as gzip, that an envelope would not have.
func (c Config) sendsEncoding(m *sinks.Message) bool {
	encoding, given := m.Properties["content_encoding"]
	return given && c.Prefix == AMQPPrefix && !bytes.EqualFold(encoding, []byte(`"utf-8"`))
}

var writersAttribute = regexp.MustCompile(`^ce_([a-z0-9]+)$`)

// attributes takes the writer's ce_ headers as attributes, and returns the other headers.
func (c Config) attributes(m *sinks.Message) (attributes map[string]string, headers []sinks.Header) {
	attributes = map[string]string{}
	for _, h := range m.Headers {
		if match := writersAttribute.FindStringSubmatch(h.Name); match != nil {
			attributes[match[1]] = h.Value
		} else {
			headers = append(headers, h)
		}
	}
	if !isURI(attributes["source"]) {
		attributes["source"] = c.Source
	}
	maps.Copy(attributes, map[string]string{
		"specversion": "1.0", "id": m.ID, "type": cmp.Or(m.Type, m.Topic), "partitionkey": m.Key,
		"time": m.CreatedAt.UTC().Format(time.RFC3339Nano), "datacontenttype": "", "data": "",
	})
	maps.DeleteFunc(attributes, func(_, value string) bool { return value == "" })
	return attributes, headers
}

const envelopeType = "application/cloudevents+json"

func mediaType(contentType string) string {
	name, _, _ := mime.ParseMediaType(contentType)
	return name
}

// envelope is the event in the JSON format.
func envelope(members map[string]string, contentType string, body []byte) []byte {
	if contentType != "" {
		members["datacontenttype"] = contentType
	}
	media, isText := mediaType(contentType), utf8.Valid(body)
	declaresJSON := contentType == "" || strings.HasSuffix(media, "/json") || strings.HasSuffix(media, "+json")
	switch {
	case declaresJSON && isText && json.Valid(body) && len(bytes.TrimSpace(body)) == len(body):
		// Spliced in, since the encoder would rewrite the writer's bytes.
		head, _ := json.Marshal(members)
		return slices.Concat(head[:len(head)-1], []byte(`,"data":`), body, []byte(`}`))
	case !declaresJSON && isText && strings.HasPrefix(media, "text/"):
		members["data"] = string(body)
	default:
		members["data_base64"] = base64.StdEncoding.EncodeToString(body)
	}
	encoded, _ := json.Marshal(members) // a map of strings cannot fail
	return encoded
}
