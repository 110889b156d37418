package kafka

import "github.com/outboxrelay/outbox-relay/sinks"

// noRoute marks a refusal as the whole topic's, and keeps its text.
type noRoute struct{ error }

func (e noRoute) Unwrap() []error { return []error{e.error, sinks.ErrNoRoute} }
