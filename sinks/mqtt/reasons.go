package mqtt

import (
	"cmp"
	"fmt"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

const (
	success       = 0x00
	noSubscribers = 0x10
	notAuthorized = 0x87
)

// reasons holds MQTT's reason codes, and what each means for the one message
// that drew it. Any other code says nothing about the message.
var reasons = map[byte]struct {
	text    string
	outcome sinks.Outcome
}{
	noSubscribers: {"no matching subscribers", sinks.Refused},
	0x80:          {"unspecified error", sinks.PushedBack},
	0x81:          {"malformed packet", sinks.Refused},
	0x82:          {"protocol error", sinks.Refused},
	0x83:          {"implementation specific error", sinks.Refused},
	0x84:          {"unsupported protocol version", sinks.Unknown},
	0x85:          {"client identifier not valid", sinks.Unknown},
	0x86:          {"bad user name or password", sinks.Unknown},
	notAuthorized: {"not authorized", sinks.Refused},
	0x88:          {"server unavailable", sinks.Unknown},
	0x89:          {"server busy", sinks.Unknown},
	0x8B:          {"server shutting down", sinks.Unknown},
	0x90:          {"topic name invalid", sinks.Invalid},
	0x95:          {"packet too large", sinks.Invalid},
	0x96:          {"message rate too high", sinks.PushedBack},
	0x97:          {"quota exceeded", sinks.PushedBack},
	0x99:          {"payload format invalid", sinks.Invalid},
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
	if code == noSubscribers || code == notAuthorized {
		return refusal.OfRoute(err)
	}
	return sinks.Result{Outcome: reasons[code].outcome, Err: err}
}
