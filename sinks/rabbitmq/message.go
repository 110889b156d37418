package rabbitmq

import (
	"cmp"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	maxShortString = 255
	// frameOverhead is a frame's type, channel, length and end marker.
	frameOverhead = 8
)

// route is where a message goes. The default exchange is "", as on the wire.
type route struct {
	exchange, topic string
}

func (s *Sink) routeOf(m *sinks.Message) route {
	exchange := cmp.Or(m.Exchange, s.exchange)
	if exchange == "amq.default" {
		exchange = ""
	}
	return route{exchange, m.Topic}
}

// publishing fills headers, which the caller may reuse once the message is encoded.
func publishing(m *sinks.Message, asked *properties, headers amqp.Table) amqp.Publishing {
	clear(headers)
	for _, h := range m.Headers {
		headers[h.Name] = h.Value
	}
	if m.HasKey {
		headers[sinks.HeaderKey] = m.Key
	}
	p := amqp.Publishing{
		DeliveryMode: amqp.Persistent,
		MessageId:    m.ID,
		Type:         m.Type,
		ContentType:  m.ContentType,
		Timestamp:    m.CreatedAt,
		Headers:      headers,
		Body:         m.Body,
	}
	if asked != nil {
		asked.apply(&p)
	}
	return p
}

// check finds what AMQP cannot carry. The client sends most of it unchecked,
// and the connection dies.
func check(m *sinks.Message, asked *properties, frameSize int) error {
	if err := cmp.Or(
		checkShort("the topic", m.Topic),
		checkShort("the exchange name", m.Exchange),
		checkShort("the id", m.ID),
		checkShort("the type", m.Type),
		checkShort("the content type", m.ContentType),
	); err != nil {
		return err
	}
	for _, h := range m.Headers {
		if addsRoutingKeys(h.Name) {
			return fmt.Errorf("RabbitMQ reserves the header %s for extra routing keys", h.Name)
		}
		if err := checkShort("a header name", h.Name); err != nil {
			return err
		}
	}
	size := propertiesSize(m)
	if asked != nil {
		size += asked.size
	}
	if limit := frameSize - frameOverhead; frameSize > 0 && size > limit {
		return fmt.Errorf("headers and properties take %d bytes, and RabbitMQ's frames hold %d", size, limit)
	}
	return nil
}

func addsRoutingKeys(header string) bool { return header == "CC" || header == "BCC" }

func checkShort(what, value string) error {
	if len(value) > maxShortString {
		return fmt.Errorf("%s has %d bytes, and RabbitMQ allows %d", what, len(value), maxShortString)
	}
	return nil
}

// propertiesSize is the payload of the message's content header frame.
func propertiesSize(m *sinks.Message) int {
	const (
		fixed     = 2 + 2 + 8 + 2 + 1 + 8 + 4 // class, weight, body size, flags, delivery mode, timestamp, table length
		perHeader = 1 + 1 + 4                 // name length, value type, value length
	)
	size := fixed
	for _, property := range [...]string{m.ID, m.Type, m.ContentType} {
		if property != "" {
			size += 1 + len(property)
		}
	}
	for _, h := range m.Headers {
		size += perHeader + len(h.Name) + len(h.Value)
	}
	if m.HasKey {
		size += perHeader + len(sinks.HeaderKey) + len(m.Key)
	}
	return size
}
