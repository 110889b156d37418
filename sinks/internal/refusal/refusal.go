// Package refusal builds the results that several sinks share.
package refusal

import "github.com/outboxrelay/outbox-relay/sinks"

// OfRoute is a refusal that every message with the same exchange and topic
// would get. Its error wraps sinks.ErrNoRoute and reads as err does.
func OfRoute(err error) sinks.Result {
	return sinks.Result{Outcome: sinks.Refused, Err: noRoute{err}}
}

type noRoute struct{ error }

func (e noRoute) Unwrap() []error { return []error{e.error, sinks.ErrNoRoute} }
