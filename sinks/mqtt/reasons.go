package mqtt

import (
	"cmp"
	"fmt"

	"github.com/eclipse/paho.golang/packets"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

const (
	success        = 0x00
	noSubscribers  = 0x10
	unspecified    = 0x80
	brokerSpecific = 0x83 // RabbitMQ's answer for a full queue
	notAuthorized  = 0x87
)

// reasons holds MQTT's reason codes, and what each means for the one message
// that drew it. Unknown marks the trouble of the broker or of the connection.
var reasons = map[byte]struct {
	text    string
	outcome sinks.Outcome
}{
	noSubscribers:  {"no matching subscribers", sinks.Refused},
	unspecified:    {"unspecified error", sinks.PushedBack},
	0x81:           {"malformed packet", sinks.Refused},
	0x82:           {"protocol error", sinks.Refused},
	brokerSpecific: {"implementation specific error", sinks.PushedBack},
	0x84:           {"unsupported protocol version", sinks.Unknown},
	0x85:           {"client identifier not valid", sinks.Unknown},
	0x86:           {"bad user name or password", sinks.Unknown},
	notAuthorized:  {"not authorized", sinks.Refused},
	0x88:           {"server unavailable", sinks.Unknown},
	0x89:           {"server busy", sinks.Unknown},
	0x8A:           {"banned", sinks.Unknown},
	0x8B:           {"server shutting down", sinks.Unknown},
	0x8C:           {"bad authentication method", sinks.Unknown},
	0x8D:           {"keep alive timeout", sinks.Unknown},
	0x8E:           {"session taken over", sinks.Unknown},
	0x90:           {"topic name invalid", sinks.Invalid},
	0x91:           {"packet identifier in use", sinks.Unknown},
	0x92:           {"packet identifier not found", sinks.Unknown},
	0x93:           {"receive maximum exceeded", sinks.Unknown},
	0x95:           {"packet too large", sinks.Invalid},
	0x96:           {"message rate too high", sinks.PushedBack},
	0x97:           {"quota exceeded", sinks.PushedBack},
	0x98:           {"administrative action", sinks.Unknown},
	0x99:           {"payload format invalid", sinks.Invalid},
	0x9B:           {"QoS not supported", sinks.Unknown},
	0x9C:           {"use another server", sinks.Unknown},
	0x9D:           {"server moved", sinks.Unknown},
	0x9F:           {"connection rate exceeded", sinks.Unknown},
	0xA0:           {"maximum connect time", sinks.Unknown},
}

func reason(code byte) string {
	return fmt.Sprintf("%s (0x%02X)", cmp.Or(reasons[code].text, "reason code"), code)
}

// failure turns a code, and the broker's own words if it gave any, into a result.
func failure(code byte, words string) sinks.Result {
	if words != "" {
		words = fmt.Sprintf(": %.200q", words)
	}
	err := fmt.Errorf("the MQTT broker answered %s%s", reason(code), words)
	switch known, listed := reasons[code]; {
	case code == noSubscribers, code == notAuthorized:
		return refusal.OfRoute(err)
	case listed:
		return sinks.Result{Outcome: known.outcome, Err: err}
	default:
		return refusal.Unlisted(err)
	}
}

// rejection is failure for an answer to one message, on a connection that goes on.
func rejection(code byte, words string) sinks.Result {
	result := failure(code, words)
	if result.Outcome == sinks.Unknown {
		result.Outcome = sinks.PushedBack
	}
	return result
}

// loss is the result for a message that was alone on a connection that ended,
// and whether the broker's farewell, if any, says whose fault that was.
func loss(farewell *packets.Disconnect, cause error) (_ sinks.Result, explained bool) {
	if farewell == nil {
		return sinks.Result{Outcome: sinks.PushedBack, Err: fmt.Errorf("no answer from the MQTT broker: %w", cause)}, false
	}
	var words string
	if farewell.Properties != nil {
		words = farewell.Properties.ReasonString
	}
	code := farewell.ReasonCode
	_, listed := reasons[code]
	return failure(code, words), listed && code != unspecified && code != brokerSpecific
}
