package mqtt

import (
	"context"
	"errors"
	"fmt"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Inspect logs in and checks the topics' names. MQTT shows subscribers and
// permissions only to a client that publishes.
func (s *Sink) Inspect(ctx context.Context, routes []sinks.Route) []sinks.Finding {
	l, err := s.acquire(ctx)
	if err != nil {
		return []sinks.Finding{{Severity: sinks.Failure, Check: "login", Detail: err.Error(), Fix: loginFix(err)}}
	}
	defer s.idle.Put(l)
	findings := []sinks.Finding{{Severity: sinks.Fine, Check: "login",
		Detail: fmt.Sprintf("MQTT 5 at %s, QoS %d, packets of up to %d bytes", s.addr, s.cfg.QoS, l.maxPacket)}}
	if s.cfg.QoS == 2 {
		findings = append(findings, sinks.Finding{Severity: sinks.Warning, Check: "qos",
			Detail: "at QoS 2 some brokers, such as Mosquitto, confirm a message that has no subscriber",
			Fix:    "Set RELAY_MQTT_QOS=1, or create the subscriptions before the first message."})
	}
	for _, r := range routes {
		if err := checkTopic(r.Topic); err != nil {
			findings = append(findings, sinks.Finding{Severity: sinks.Failure, Check: "topic",
				Detail: fmt.Sprintf("%.80q: %v", r.Topic, err), Fix: "Rename it in the writer, and discard the rows that have it."})
		}
	}
	return findings
}

func loginFix(err error) string {
	switch {
	case errors.Is(err, errLogin):
		return "Correct RELAY_MQTT_USERNAME, RELAY_MQTT_PASSWORD or RELAY_MQTT_CLIENT_ID."
	case errors.Is(err, errQoS):
		return "Lower RELAY_MQTT_QOS, or raise the broker's limit."
	default:
		return "Start the broker, which must speak MQTT 5, or correct RELAY_MQTT_URL and the TLS files."
	}
}
