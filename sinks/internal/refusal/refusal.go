// Package refusal holds the ways in which several sinks tell whose fault a failure is.
package refusal

import (
	"errors"
	"fmt"
	"slices"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// OfRoute is a refusal that every message with the same exchange and topic
// would get. Its error wraps sinks.ErrNoRoute and reads as err does.
func OfRoute(err error) sinks.Result {
	return sinks.Result{Outcome: sinks.Refused, Err: noRoute{err}}
}

type noRoute struct{ error }

func (e noRoute) Unwrap() []error { return []error{e.error, sinks.ErrNoRoute} }

// Unlisted is for an answer that the sink does not know, and that may be about
// the message or about where it goes. It costs nothing until Judge finds otherwise.
func Unlisted(err error) sinks.Result {
	return sinks.Result{Outcome: sinks.PushedBack, Err: unlisted{err}}
}

type unlisted struct{ error }

func (e unlisted) Unwrap() error { return e.error }

// Judge charges a call's Unlisted answers to their messages where another
// message for the same target, such as a queue, was confirmed.
func Judge(results []sinks.Result, targetOf func(i int) string) {
	if !slices.ContainsFunc(results, isUnlisted) {
		return
	}
	working := map[string]bool{}
	for i, r := range results {
		if r.Outcome == sinks.Confirmed {
			working[targetOf(i)] = true
		}
	}
	for i, r := range results {
		if isUnlisted(r) && working[targetOf(i)] {
			results[i].Outcome = sinks.Refused
		}
	}
}

func isUnlisted(r sinks.Result) bool {
	_, ok := errors.AsType[unlisted](r.Err)
	return ok
}

const (
	// Strikes is how many working connections in a row a message must break
	// alone to be charged. Fewer could be the network's doing.
	Strikes = 3
	// MaxLosses bounds the connections that one call may lose.
	MaxLosses = 16
)

// OfBreaker is for a message that has had its Strikes.
func OfBreaker(loss error) sinks.Result {
	return sinks.Result{Outcome: sinks.Refused, Err: fmt.Errorf("this message alone breaks a working connection: %w", loss)}
}

// Postponed is for what a call leaves undecided when other messages have used up its MaxLosses.
func Postponed(loss error) sinks.Result {
	return sinks.Result{Outcome: sinks.PushedBack, Err: fmt.Errorf("messages sent with it kept breaking the connection: %w", loss)}
}
