package servicebus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const loginFix = "Correct the connection string or the identity, give it the right to send, and open the way to port 5671."

// Inspect attaches a sender to each route's entity. Whether an entity detects
// duplicates or requires sessions is hidden from a client that may only send.
func (s *Sink) Inspect(ctx context.Context, routes []sinks.Route) (findings []sinks.Finding) {
	add := func(severity sinks.Severity, check, detail, fix string) {
		findings = append(findings, sinks.Finding{Severity: severity, Check: check, Detail: detail, Fix: fix})
	}
	entities := []string{s.cfg.Entity}
	for _, r := range routes {
		entities = append(entities, cmp.Or(s.cfg.Entity, r.Topic))
	}
	slices.Sort(entities)
	if entities = slices.Compact(entities); entities[0] == "" && len(entities) > 1 {
		entities = entities[1:]
	}
	l, err := s.acquire(ctx)
	if err != nil {
		add(sinks.Failure, "login", err.Error(), loginFix)
		return findings
	}
	defer l.Cut()
	for _, entity := range entities {
		switch _, err := l.sender(ctx, cmp.Or(entity, probeEntity)); {
		case entity == "" && (err == nil || missing(err)):
			add(sinks.Fine, "login", "Service Bus at "+s.addr, "")
		case entity == "" && denied(err):
			add(sinks.Warning, "login", "the key is wrong, or only for some entities", "Name a topic to check with --topic.")
		case err == nil:
			add(sinks.Fine, "entity", fmt.Sprintf("%q at %s takes a sender", entity, s.addr), "")
		case missing(err), errors.Is(err, errEntityName):
			add(sinks.Failure, "entity", fmt.Sprintf("%.100q: %v", entity, err), "Create the queue or topic, or name one in RELAY_SERVICEBUS_ENTITY.")
		default:
			add(sinks.Failure, "login", fmt.Sprintf("%q at %s: %v", entity, s.addr, err), loginFix)
			if !denied(err) {
				return findings
			}
		}
	}
	return findings
}
