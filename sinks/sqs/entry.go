package sqs

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/ids"
)

const (
	// maxBytes limits a message, and also a request's messages together.
	maxBytes      = 1 << 20
	maxAttributes = 10
	maxName       = 256
	stringType    = "String"

	// attributeEncoding says how to read a body that SQS could not carry as it was.
	attributeEncoding = "outbox-encoding"
	// attributeOverflow is a JSON object of the headers that are not attributes.
	attributeOverflow = "outbox-headers"
)

var (
	attributeName = regexp.MustCompile(`^[\w-]+(\.[\w-]+)*$`)
	reservedName  = regexp.MustCompile(`(?i)^(aws|amazon)\.`)
	// Of what SQS forbids, JSON leaves only these two unescaped.
	escapeNoncharacters = strings.NewReplacer("\ufffe", `\ufffe`, "\uffff", `\uffff`)
)

func entryOf(m *sinks.Message, fifo, withTopic bool) (entry types.SendMessageBatchRequestEntry, size int, err error) {
	body, encoding := bodyOf(m.Body)
	entry.MessageBody, size = &body, len(body)
	if entry.MessageAttributes, err = attributesOf(headersOf(m, encoding, withTopic)); err != nil {
		return entry, 0, err
	}
	for name, attribute := range entry.MessageAttributes {
		size += len(name) + len(stringType) + len(*attribute.StringValue)
	}
	if size > maxBytes {
		return entry, 0, fmt.Errorf("the message has %d bytes with its attributes and any base64, and SQS allows %d", size, maxBytes)
	}
	if fifo {
		entry.MessageGroupId, entry.MessageDeduplicationId = new(ids.Group(m)), new(ids.Deduplication(m))
	}
	return entry, size, nil
}

func bodyOf(body []byte) (text, encoding string) {
	switch {
	case body == nil:
		return "-", "tombstone"
	case len(body) == 0:
		return "-", "empty"
	case !utf8.Valid(body) || bytes.ContainsFunc(body, forbidden):
		return base64.StdEncoding.EncodeToString(body), "base64"
	default:
		return string(body), ""
	}
}

// forbidden reports whether XML, and so SQS, excludes a character.
func forbidden(r rune) bool {
	return r < ' ' && r != '\t' && r != '\n' && r != '\r' || r == 0xFFFE || r == 0xFFFF
}

// headersOf puts first those that most need to be attributes of their own.
func headersOf(m *sinks.Message, encoding string, withTopic bool) []sinks.Header {
	var headers []sinks.Header
	add := func(name, value string, wanted bool) {
		if wanted {
			headers = append(headers, sinks.Header{Name: name, Value: value})
		}
	}
	add(sinks.HeaderID, m.ID, true)
	add(attributeEncoding, encoding, encoding != "")
	add(sinks.HeaderKey, m.Key, m.HasKey)
	add(sinks.HeaderTopic, m.Topic, withTopic)
	add("type", m.Type, m.Type != "")
	add("content-type", m.ContentType, m.ContentType != "")
	own := headers
	for _, tracing := range []bool{true, false} {
		for _, h := range m.Headers {
			taken := slices.ContainsFunc(own, func(o sinks.Header) bool { return o.Name == h.Name })
			add(h.Name, h.Value, !taken && tracing == (h.Name == "traceparent" || h.Name == "tracestate"))
		}
	}
	return headers
}

func attributesOf(headers []sinks.Header) (map[string]types.MessageAttributeValue, error) {
	room := maxAttributes
	if len(headers) > room || slices.ContainsFunc(headers, unfit) {
		room--
	}
	attributes, overflow := map[string]types.MessageAttributeValue{}, map[string]string{}
	for _, h := range headers {
		switch {
		case !utf8.ValidString(h.Name) || !utf8.ValidString(h.Value):
			return nil, fmt.Errorf("header %.40q is not UTF-8, which SQS requires", h.Name)
		case len(attributes) == room || unfit(h):
			overflow[h.Name] = h.Value
		default:
			attributes[h.Name] = stringAttribute(h.Value)
		}
	}
	if len(overflow) == 0 {
		return attributes, nil
	}
	object, err := json.Marshal(overflow)
	attributes[attributeOverflow] = stringAttribute(escapeNoncharacters.Replace(string(object)))
	return attributes, err
}

func unfit(h sinks.Header) bool {
	return h.Value == "" || strings.ContainsFunc(h.Value, forbidden) ||
		len(h.Name) > maxName || !attributeName.MatchString(h.Name) || reservedName.MatchString(h.Name)
}

func stringAttribute(value string) types.MessageAttributeValue {
	return types.MessageAttributeValue{DataType: new(stringType), StringValue: &value}
}
