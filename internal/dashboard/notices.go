package dashboard

import (
	"errors"
	"fmt"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// notice is a line at the top of the overview.
type notice struct {
	Tone, Title, Advice string
	Link, LinkText      string
	// Detail is in the words of a server or a person, so only operators see it.
	Detail string
}

// notices says what is wrong with the relay as a whole, the worst first. The status may be nil.
func (d *Dashboard) notices(s *admin.Status, statusErr error) []notice {
	state := d.config.Engine.State()
	all := d.outage(s, state)
	if statusErr != nil && state.DatabaseUp {
		n := notice{Tone: "warn", Title: "The figures cannot be read.", Detail: statusErr.Error(),
			Advice: d.command("doctor") + " checks the database and the role's grants."}
		if errors.Is(statusErr, errNoStatusYet) {
			n = notice{Tone: "warn", Title: "Waiting for PostgreSQL.", Advice: "The figures appear when it answers."}
		}
		all = append(all, n)
	}
	if s != nil && s.Paused != nil || s == nil && state.Paused {
		all = append(all, notice{Tone: "warn", Title: "This destination is paused.", Detail: problemText(s, "paused"),
			Advice: "No relay sends its messages until you run " + d.command("resume --destination "+term.Word(d.config.Destination)) + "."})
	}
	return all
}

// failures tells of messages that fail while the rest may flow.
func failures(s *admin.Status) (all []notice) {
	if s == nil {
		return nil
	}
	if dead := s.Counts["dead"]; dead.N > 0 {
		all = append(all, notice{Tone: "bad", Title: messagesAre(dead) + " dead.",
			Advice: "Nothing more is tried until you retry or discard.", Link: "dead", LinkText: "See why"})
	}
	if retrying := s.Counts["retrying"]; retrying.N > 0 {
		all = append(all, notice{Tone: "warn", Title: messagesAre(retrying) + " being retried.",
			Advice: "The broker refused or pushed back.", Link: "messages?status=retrying", LinkText: "See why"})
	}
	return all
}

// outage names what keeps all messages from flowing, if anything does.
func (d *Dashboard) outage(s *admin.Status, state engine.State) []notice {
	const waiting = "Messages wait in the outbox, and none is lost. "
	n := notice{Tone: "bad"}
	unready := d.config.Engine.Ready()
	if unready != nil {
		n.Detail = unready.Error()
	}
	switch stalled, ofMany := problemText(s, "stalled"), d.config.Admin.Outbox != ""; {
	case ofMany && state.Starting:
		n = notice{Tone: "warn", Title: "The relay is starting on this outbox.", Advice: waiting}
	case ofMany && outboxdb.IsLockTimeout(unready):
		n.Title, n.Advice = "Another transaction has locked the outbox.", waiting+d.command("doctor")+" looks for long transactions."
	case ofMany && errors.Is(unready, migrate.ErrOutdated):
		n.Title, n.Advice = "The outbox does not match this relay.", unservedBy(unready).Cause
	case !state.DatabaseUp:
		n.Title, n.Advice = "PostgreSQL is down or out of reach.", "Nothing is sent until it answers. The relay keeps trying."
	case state.Halted:
		n.Title, n.Advice = "The relay has halted to keep its guarantees.", waiting+d.command("doctor")+" names the cause and the remedy."
	case state.SinkBlocked:
		n.Title, n.Advice = "The broker has blocked publishers.", waiting+"Check its memory and disk."
	case !state.SinkUp:
		n.Title, n.Advice = "The broker is down or out of reach.", waiting+d.command("doctor")+" tests the broker."
	case unready != nil:
		n.Title, n.Advice = "The relay is not sending.", waiting+"PostgreSQL or the broker is failing or slow: "+d.command("doctor")+" tests both."
	case stalled != "":
		n.Title, n.Advice, n.Detail = "Nothing has been sent for a minute.", waiting+d.command("doctor")+" looks for the cause.", stalled
	default:
		return nil
	}
	return []notice{n}
}

// command writes one for advice, naming the outbox if it is one of many.
func (d *Dashboard) command(words string) string {
	return "`" + admin.Command(d.config.Admin.Outbox, words) + "`"
}

func problemText(s *admin.Status, kind string) string {
	if s != nil {
		if i := slices.IndexFunc(s.Problems, func(p admin.Problem) bool { return p.Kind == kind }); i >= 0 {
			return s.Problems[i].Text
		}
	}
	return ""
}

func messagesAre(c outboxdb.Count) string {
	if c.N == 1 {
		return "1 message is"
	}
	return fmt.Sprintf("%s messages are", c)
}
