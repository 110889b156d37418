package dashboard

import (
	"errors"
	"fmt"
	"slices"
	"time"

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

const noneLost = "Messages wait in the outbox, and none is lost. "

var databaseDown = notice{Tone: "bad", Title: "PostgreSQL is down or out of reach.", Advice: "Nothing is sent until it answers. The relay keeps trying."}

// notices says what is wrong with the relay as a whole, the worst first.
func (d *Dashboard) notices(now *reading) []notice {
	s, statusErr, state := now.status, now.err, d.config.Engine.State()
	all := d.outage(now, state)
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
func (d *Dashboard) outage(now *reading, state engine.State) []notice {
	n := notice{Tone: "bad"}
	unready := d.config.Engine.Ready()
	if unready != nil {
		n.Detail = unready.Error()
	}
	switch s, ofMany := now.status, d.config.Admin.Outbox != ""; {
	case ofMany && state.Starting:
		n = notice{Tone: "warn", Title: "The relay is starting on this outbox.", Advice: noneLost}
	case outboxdb.IsLockTimeout(unready):
		n.Title, n.Advice = "Another transaction has locked the outbox.", noneLost+d.command("doctor")+" looks for long transactions."
	case ofMany && errors.Is(unready, migrate.ErrOutdated):
		n.Title, n.Advice = "The outbox does not match this relay.", unservedBy(unready).Cause
	case !state.DatabaseUp && s != nil && !now.before.databaseUp:
		n.Title, n.Advice = "PostgreSQL answers, but the relay is not using it yet.", noneLost+"If this lasts, "+d.command("doctor")+" checks the role and the server."
	case !state.DatabaseUp:
		n.Title, n.Advice = databaseDown.Title, databaseDown.Advice
	case state.Halted:
		n.Title, n.Advice = "The relay has halted to keep its guarantees.", noneLost+d.command("doctor")+" names the cause and the remedy."
	case state.SinkBlocked:
		n.Title, n.Advice = "The broker has blocked publishers.", noneLost+"Check its memory and disk."
	case !state.SinkUp:
		n.Title, n.Advice = "The broker is down or out of reach.", noneLost+d.command("doctor")+" tests the broker."
	case unready != nil:
		n.Title, n.Advice = "The relay is not sending.", noneLost+"PostgreSQL or the broker is failing or slow: "+d.command("doctor")+" tests both."
	case s != nil && s.Paused == nil && s.Flow.Stalled() && !d.isSending():
		n.Title, n.Advice = "Nothing is being sent.", noneLost+"The oldest has waited "+span(s.Flow.Oldest.Seconds())+". "+d.command("doctor")+" looks for the cause."
	default:
		return nil
	}
	return []notice{n}
}

// isSending reports whether this relay has sent in the last minute, which the rows may not show.
func (d *Dashboard) isSending() bool {
	points := d.history.counters.between(time.Now().Add(-admin.TooLong), time.Now())
	return len(points) > 0 && sentBy(d.config.Engine.State()) > points[0].value.sent
}

// lag tells of a backlog that is old or growing, where no outage explains it.
func (d *Dashboard) lag(s *admin.Status, flowing bool) []notice {
	if s == nil || !flowing || !s.Flow.Behind() {
		return nil
	}
	n := notice{Tone: "warn", Title: "The relay is behind.", Advice: "The oldest message has waited " + span(s.Flow.Oldest.Seconds()) +
		". If the backlog does not drain, check `RELAY_RATE_LIMIT` and `RELAY_WORKERS`. " + d.command("doctor") + " tests the database and the broker."}
	if s.Flow.Growing() {
		n.Title = "The backlog is growing."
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
