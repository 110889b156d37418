package admin

import (
	"context"
	"fmt"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// TooLate reports whether messages went to the broker although a discard was meant for them.
// Discarding a replay leaves a sent message, and is not too late.
func TooLate(verb outboxdb.Verb, f outboxdb.Fate) bool {
	return verb == outboxdb.Discard && (f.Status == "sent" || f.Status == "unconfirmed") && (!f.Changed || !f.Replayed)
}

// Tell says why an action did not have its way with some messages.
func Tell(verb outboxdb.Verb, f outboxdb.Fate) string {
	messages, other := term.Plural(f.Messages, "message"), ""
	if f.Other != nil {
		other = ", after " + Did(f.Other)
	}
	switch {
	case TooLate(verb, f) && f.Status == "unconfirmed":
		return fmt.Sprintf("Too late for %s: handed to the broker, which may have taken it%s.", messages, other)
	case TooLate(verb, f):
		return fmt.Sprintf("Too late for %s: sent before the discard%s.", messages, other)
	}
	return fmt.Sprintf("Left alone: %s, now %s%s.", messages, f.Status, other)
}

// Did says what was done, when, by whom and why.
func Did(a *outboxdb.Action) string {
	article := "a"
	if a.Verb == outboxdb.Erase {
		article = "an"
	}
	return fmt.Sprintf("%s %s at %s %s", article, a.Verb, term.Time(a.At), a.By())
}

// Standstills returns the Standstill of each destination that has one.
func (a *Admin) Standstills(ctx context.Context, destinations ...string) (problems []Problem, _ error) {
	for _, destination := range destinations {
		service, err := a.Service(ctx, destination)
		if err != nil {
			return nil, fmt.Errorf("that is done, but whether a relay serves %s cannot be read: %w", term.Word(destination), err)
		} else if p := a.Standstill(destination, service); p != nil {
			problems = append(problems, *p)
		}
	}
	return problems, nil
}

// Standstill says why none of a destination's messages will be sent for now, or is nil.
func (a *Admin) Standstill(destination string, s outboxdb.Service) *Problem {
	name := term.Word(destination)
	switch {
	case s.Paused != nil:
		return &Problem{"paused", fmt.Sprintf("The destination %s is paused, since %s %s", name, term.Time(s.Paused.At), s.Paused.By()),
			"Nothing will be sent until you run `" + Command(a.Outbox, "resume --destination "+name) + "`"}
	case s.Relays == 0:
		return &Problem{"no_relay", "The destination " + name + " has no relay connected", "Nothing will be sent until `relay run` serves it"}
	}
	return nil
}
