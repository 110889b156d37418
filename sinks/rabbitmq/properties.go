package rabbitmq

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/property"
)

const (
	// maxExpiration is ten years in milliseconds. RabbitMQ closes the channel on more.
	maxExpiration = 315_360_000_000
	// maxDepth spares consumers, whose decoders recurse.
	maxDepth = 64
	// directReplyTo closes the channel of a publisher that does not consume from it.
	directReplyTo = "amq.rabbitmq.reply-to"
	// eventPrefix begins the attributes of a CloudEvent, which a typed header must not replace.
	eventPrefix = "cloudEvents:"
)

// properties is what a row asks of RabbitMQ.
type properties struct {
	correlationID, replyTo, contentEncoding, appID, expiration string

	priority uint8
	headers  amqp.Table
	size     int // the most that they add to the content header frame
}

// propertiesOf returns nil if the message has none, and fails if it is Invalid.
func propertiesOf(m *sinks.Message) (*properties, error) {
	if len(m.Properties) == 0 {
		return nil, nil
	}
	r := property.Reader{Values: m.Properties}
	p := &properties{
		correlationID:   r.Text("correlation_id", maxShortString),
		replyTo:         r.Text("reply_to", maxShortString),
		contentEncoding: r.Text("content_encoding", maxShortString),
		appID:           r.Text("app_id", maxShortString),
	}
	if p.replyTo == directReplyTo {
		r.Fail("reply_to", "cannot be %s, which would send the reply to the relay; name a queue", directReplyTo)
	}
	if priority, _ := r.Whole("priority", math.MaxUint8); priority > 0 {
		p.priority, p.size = uint8(priority), 1
	}
	if millis, given := r.Whole("expiration_ms", maxExpiration); given {
		p.expiration = strconv.FormatInt(millis, 10)
	}
	for _, text := range [...]string{p.correlationID, p.replyTo, p.contentEncoding, p.appID, p.expiration} {
		if text != "" {
			p.size += 1 + len(text)
		}
	}
	if raw := m.Properties["headers"]; raw != nil {
		if err := p.readHeaders(raw); err != nil {
			r.Fail("headers", "%v", err)
		}
	}
	return p, r.Err
}

func (p *properties) readHeaders(raw json.RawMessage) (err error) {
	var values map[string]any
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.UseNumber()
	if decoder.Decode(&values) != nil {
		return errors.New("must be a JSON object")
	}
	p.headers = make(amqp.Table, len(values))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		switch {
		case addsRoutingKeys(name):
			err = errors.New("RabbitMQ reserves it for extra routing keys")
		case strings.HasPrefix(strings.ToLower(name), "outbox-"):
			err = errors.New("such names belong to the relay")
		default:
			p.headers[name], err = p.entry(name, values[name], 1)
		}
		if err != nil {
			return fmt.Errorf("cannot have %.60q: %w", name, err)
		}
	}
	return nil
}

func (p *properties) entry(name string, value any, depth int) (any, error) {
	if err := checkShort("a name", name); err != nil {
		return nil, err
	}
	p.size += 1 + len(name)
	return p.field(value, depth)
}

// field turns decoded JSON into the client's types, in place, and counts its bytes.
func (p *properties) field(value any, depth int) (_ any, err error) {
	if depth > maxDepth {
		return nil, fmt.Errorf("it is nested more than %d deep", maxDepth)
	}
	p.size++ // the type
	switch value := value.(type) {
	case bool:
		p.size++
	case string:
		p.size += 4 + len(value)
	case json.Number:
		return p.number(value)
	case []any:
		p.size += 4
		for i := range value {
			if value[i], err = p.field(value[i], depth+1); err != nil {
				return nil, err
			}
		}
	case map[string]any:
		p.size += 4
		for name := range value {
			if value[name], err = p.entry(name, value[name], depth+1); err != nil {
				return nil, err
			}
		}
		return amqp.Table(value), nil
	}
	return value, nil
}

// number takes 32 bits where they suffice, since Python's clients read 64 as unsigned.
func (p *properties) number(text json.Number) (any, error) {
	if n, err := strconv.ParseInt(string(text), 10, 32); err == nil {
		p.size += 4
		return int32(n), nil
	}
	p.size += 8
	if n, err := text.Int64(); err == nil {
		return n, nil
	}
	if n, err := text.Float64(); err == nil && strings.ContainsAny(string(text), ".eE") {
		return n, nil
	}
	return nil, errors.New("a number does not fit in 64 bits")
}

// apply lets a typed header replace a plain one of the same name.
func (p *properties) apply(to *amqp.Publishing) {
	to.CorrelationId, to.ReplyTo, to.ContentEncoding, to.AppId = p.correlationID, p.replyTo, p.contentEncoding, p.appID
	to.Priority, to.Expiration = p.priority, p.expiration
	for name, value := range p.headers {
		if _, taken := to.Headers[name]; !taken || !strings.HasPrefix(name, eventPrefix) {
			to.Headers[name] = value
		}
	}
}
