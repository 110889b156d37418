package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// Trace is the story of a message in one destination.
type Trace struct {
	Outbox string `json:"outbox,omitempty"`
	outboxdb.Record
	// Timeline is what happened, in order, then the steps that have no evidence.
	Timeline []Event `json:"timeline"`
	Next     string  `json:"next"` // what an operator can do, if anything
}

// Event is a step in a message's story.
type Event struct {
	// Step is written, failed, retry, discard, replay, erase, confirmed, expired,
	// unconfirmed, processed, parked, erased or consumed.
	Step string `json:"step"`
	// Evidence is false for a step of which there is no record. At is then zero.
	Evidence bool      `json:"evidence"`
	At       time.Time `json:"at,omitzero"`
	Text     string    `json:"text"`
}

// Trace returns a story for each of the message's Records.
func (a *Admin) Trace(ctx context.Context, id, destination string) ([]Trace, error) {
	records, err := a.Records(ctx, id, destination)
	traces := make([]Trace, len(records))
	for i, record := range records {
		traces[i].Outbox, traces[i].Record = a.Outbox, record
		traces[i].tell()
	}
	return traces, err
}

// keptFailures is how many a row records.
const keptFailures = 10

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
	if json.Unmarshal(t.Failures, &failures) != nil {
		failures = nil // there are none, or someone has edited them
	}
	for i, f := range failures {
		if i == 0 && len(failures) == keptFailures {
			f.Error += " (only the last ten failures are kept)"
		}
		happened("failed", f.At, strings.ReplaceAll(f.Outcome, "_", " ")+": "+f.Error)
	}
	for _, action := range t.Actions {
		happened(string(action.Verb), action.At, action.By())
	}
	if !t.FirstSentAt.IsZero() {
		happened("confirmed", t.FirstSentAt, "the broker confirmed it")
	}
	switch {
	case m.Status == "sent" && m.SentAt.Equal(t.FirstSentAt): // its replay was discarded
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
	relay := func(arguments string) string { return Command(t.Outbox, arguments) }
	const unknown = "; an earlier attempt may still have arrived"
	switch {
	case m.Status == "sent" && m.SentAt.IsZero():
		return "someone marked it sent by hand", ""
	case m.Status == "sent":
		return "", ""
	case m.Status == "unconfirmed":
		return "it may or may not have arrived, and is never sent again", ""
	case !m.ErasedAt.IsZero():
		return "it is erased" + unknown, ""
	case m.Status == "discarded" || m.Status == "expired":
		return "it is " + m.Status + unknown, ""
	case m.Status == "dead" && !m.ExpiresAt.IsZero() && !m.ExpiresAt.After(t.Now):
		return "it is dead, and past its expiry", relay("discard " + target + " --reason expired")
	case m.Status == "dead":
		return "it is dead, and waits for an operator", "mend the cause, then `" + relay("retry "+target) + "`; or give it up with `" + relay("discard") + "`"
	case m.Status == "held" && t.HeldBy != nil:
		return "it waits behind " + t.HeldBy.ID + ", which is " + t.HeldBy.Status, relay("trace " + t.HeldBy.ID)
	case t.Paused != nil:
		return "its destination was paused " + t.Paused.By(), relay("resume --destination " + term.Word(m.Destination))
	case t.Relays == 0 && !t.EverServed:
		return "no relay has ever served its destination", relay("status")
	case m.Status == "scheduled" && m.DeliverAt.After(t.Now):
		return "it is not due until " + term.Time(m.DeliverAt), ""
	case t.Relays == 0:
		return "no relay is connected for its destination", startRelay(m.Destination)
	case m.Status == "retrying" && t.RouteDeadline.After(t.Now):
		return "it waits for its missing route, until " + term.Time(t.RouteDeadline), "create the route, and the relay sends it within seconds"
	case m.Status == "retrying":
		return "its next attempt is in " + term.Duration(t.NextAttemptAt.Sub(t.Now)), "mend the cause; `" + relay("retry "+target) + "` skips the wait"
	case m.Status == "held":
		return "it waits its turn in a key that has been freed", ""
	}
	return "it waits for a relay to send it", "if this lasts, " + whenStuck(t.Outbox, t.Outage, t.Now)
}

// ConsumerEvents says what the inbox in a consumer's database knows of a
// message: who processed it, who parked it, or that there is no record.
func ConsumerEvents(ctx context.Context, inbox *pgxpool.Pool, id string) ([]Event, error) {
	records, err := inboxdb.New(inbox, inboxdb.DefaultSchema).History(ctx, id)
	if err != nil {
		return nil, outboxdb.Advise(err)
	}
	var events []Event
	nothing := "no consumer in that database has processed or parked it"
	for _, r := range records {
		text := "by " + r.Consumer
		switch r.Step {
		case "expired":
			nothing += " since " + term.Time(r.At.UTC()) + "; older claims are gone"
			continue
		case "erased":
			events = append(events, Event{Step: r.Step, Evidence: true, Text: "in the inbox of " + r.Consumer + ", which drops later copies"})
			continue
		case "parked":
			if text += " (" + r.Reason + ")"; r.Error != "" {
				text += ": " + r.Error
			}
		}
		events = append(events, Event{Step: r.Step, Evidence: true, At: r.At.UTC(), Text: text})
	}
	if len(events) == 0 {
		return []Event{{Step: "consumed", Text: nothing}}, nil
	}
	return events, nil
}
