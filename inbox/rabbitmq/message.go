package rabbitmq

import (
	"encoding/json"
	"fmt"
	"math/big"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func message(d *amqp.Delivery) inbox.Message {
	headers := make(map[string]string, len(d.Headers))
	for name, value := range d.Headers {
		if value != nil {
			headers[name] = headerText(value)
		}
	}
	return inbox.Message{
		ID:          d.MessageId,
		Topic:       d.RoutingKey,
		Key:         headers[sinks.HeaderKey],
		Type:        d.Type,
		ContentType: d.ContentType,
		Headers:     headers,
		Body:        d.Body,
		Redelivered: d.Redelivered,
	}
}

func headerText(value any) string {
	switch v := value.(type) {
	case string:
		return v
	case []byte:
		return string(v)
	case time.Time:
		return v.UTC().Format(time.RFC3339)
	case amqp.Decimal:
		unit := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(v.Scale)), nil)
		return new(big.Rat).SetFrac(big.NewInt(int64(v.Value)), unit).FloatString(int(v.Scale))
	}
	if encoded, err := json.Marshal(value); err == nil {
		return string(encoded)
	}
	return fmt.Sprint(value) // it holds a NaN, or a year past 9999
}
