package admin

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/term"
)

// tell fills in the timeline and the next step.
func (t *Trace) tell() {
	m := &t.Message
	happened := func(step string, at time.Time, text string) {
		t.Timeline = append(t.Timeline, Event{Step: step, Evidence: true, At: at.UTC(), Text: text})
	}
	happened("written", m.CreatedAt, fmt.Sprintf("committed to the outbox as seq %d", m.Seq))

	var failures []struct {
		At             time.Time
		Outcome, Error string
	}
	if json.Unmarshal(t.failures, &failures) != nil {
		failures = nil // there are none, or someone has edited them
	}
	for _, f := range failures {
		happened("failed", f.At, strings.ReplaceAll(f.Outcome, "_", " ")+": "+f.Error)
	}
	for _, action := range t.actions {
		happened(string(action.Verb), action.At, action.by())
	}
	if !t.firstSentAt.IsZero() {
		happened("confirmed", t.firstSentAt, "the broker confirmed it")
	}
	switch {
	case m.Status == "sent" && m.Replays > 0:
		happened("confirmed", m.Time, "the broker confirmed the replay")
	case m.Status == "sent" && !m.SentAt.IsZero():
		happened("confirmed", m.SentAt, "the broker confirmed it")
	case m.Status == "expired":
		happened("expired", m.Time, "a relay reached it after "+term.Time(m.ExpiresAt))
	case m.Status == "unconfirmed":
		happened("unconfirmed", m.Time, "taken for its only attempt")
	}
	slices.SortStableFunc(t.Timeline[1:], func(x, y Event) int { return x.At.Compare(y.At) })
	if len(failures) == 0 && m.LastError != "" {
		t.Timeline = slices.Insert(t.Timeline, 1, Event{Step: "failed", Evidence: true, Text: m.LastError})
	}

	var why string
	if why, t.Next = t.whyUnconfirmed(); why != "" {
		t.Timeline = append(t.Timeline, Event{Step: "confirmed", Text: why})
	}
	t.Timeline = append(t.Timeline, Event{Step: "consumed", Text: "only a consumer's own database can tell"})
}

func (t *Trace) whyUnconfirmed() (why, next string) {
	m := &t.Message
	target := m.ID
	if m.Destination != "default" {
		target += " --destination " + term.Word(m.Destination)
	}
	const unknown = "; an earlier attempt may still have arrived"
	switch {
	case m.Status == "sent" && m.SentAt.IsZero():
		return "someone marked it sent by hand", ""
	case m.Status == "sent":
		return "", ""
	case m.Status == "unconfirmed":
		return "it may or may not have arrived, and is never sent again", ""
	case m.Status == "discarded" || m.Status == "expired":
		return "it is " + m.Status + unknown, ""
	case m.Status == "dead" && !m.ExpiresAt.IsZero() && !m.ExpiresAt.After(t.now):
		return "it is dead, and past its expiry", "relay discard " + target + " --reason expired"
	case m.Status == "dead":
		return "it is dead, and waits for an operator", "mend the cause, then `relay retry " + target + "`; or give it up with `relay discard`"
	case m.Status == "held" && t.HeldBy != nil:
		return "it waits behind " + t.HeldBy.ID + ", which is " + t.HeldBy.Status, "relay trace " + t.HeldBy.ID
	case t.paused != nil:
		return "its destination was paused " + t.paused.by(), "relay resume --destination " + term.Word(m.Destination)
	case t.relays == 0 && !t.everServed:
		return "no relay has ever served its destination", "relay status"
	case m.Status == "scheduled" && m.DeliverAt.After(t.now):
		return "it is not due until " + term.Time(m.DeliverAt), ""
	case t.relays == 0:
		return "no relay is connected for its destination", "start `relay run` with RELAY_DESTINATION=" + term.Word(m.Destination)
	case m.Status == "retrying":
		return "its next attempt is in " + term.Duration(t.nextAttemptAt.Sub(t.now)), "mend the cause; `relay retry " + target + "` skips the wait"
	case m.Status == "held":
		return "it waits its turn in a key that has been freed", ""
	}
	return "it waits for a relay to send it", "if this lasts, the relay's /readyz names the cause and `relay doctor` tests the broker"
}
