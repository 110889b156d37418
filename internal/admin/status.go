package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// Overview is the state of every destination, or of one.
type Overview struct {
	At           time.Time `json:"at"` // by the database's clock
	Destinations []Status  `json:"destinations"`
	More         bool      `json:"more"` // some destinations were left out
}

// Status is the state of one destination.
type Status struct {
	At          time.Time                 `json:"-"` // by its database's clock
	Outbox      string                    `json:"outbox,omitempty"`
	Destination string                    `json:"destination"`
	Counts      map[string]outboxdb.Count `json:"counts"` // has each of Statuses
	// Backlog is the pending, retrying and held rows.
	Backlog outboxdb.Count `json:"backlog"`
	// OldestSeconds is the age of the oldest of them that was counted.
	OldestSeconds float64 `json:"oldest_seconds"`
	// The rates cover the last minute at most, and come from the rows that are
	// still in the table, or else from watching the pending ones.
	InPerSecond    float64 `json:"in_per_second"`
	OutPerSecond   float64 `json:"out_per_second"`
	RatesEstimated bool    `json:"rates_estimated"`
	// DrainSeconds is when no row will be pending at these rates, or nil for never.
	DrainSeconds *float64       `json:"drain_seconds"`
	LastSentAt   time.Time      `json:"last_sent_at,omitzero"`
	BlockedKeys  outboxdb.Count `json:"blocked_keys"`
	// Causes has the last error of one dead and one retrying message.
	Causes map[string]string `json:"causes,omitempty"`

	outboxdb.Service
	Problems []Problem `json:"problems"`
	Flow     Flow      `json:"-"`

	admin      *Admin // to look again
	unsure     bool   // only that can tell whether it moves
	seenMoving bool
}

// Problem is something about a destination that needs an operator.
type Problem struct {
	// Kind is never_served, no_relay, paused, stalled, behind, dead, retrying, halted, hidden_rows, no_route or pushed_back.
	Kind string `json:"kind"`
	Text string `json:"text"`
	Next string `json:"next"` // what to do
}

// gravity lists the kinds of problem, the least grave first.
var gravity = []string{"behind", "retrying", "pushed_back", "no_route", "repeated", "paused", "hidden_rows", "dead", "never_served", "no_relay", "stalled", "halted"}

// WorstFirst orders by the gravest problem, then by the longest wait, then by traffic.
func WorstFirst(x, y Status) int {
	gravest := func(s Status) (rank int) {
		for _, p := range s.Problems {
			rank = max(rank, 1+slices.Index(gravity, p.Kind))
		}
		return rank
	}
	return cmp.Or(cmp.Compare(gravest(y), gravest(x)), cmp.Compare(y.OldestSeconds, x.OldestSeconds), cmp.Compare(y.InPerSecond, x.InPerSecond))
}

// Status measures one destination, or all if the name is empty.
func (a *Admin) Status(ctx context.Context, destination string) (*Overview, error) {
	if err := outboxdb.CheckText(destination); err != nil {
		return nil, err
	}
	overview := &Overview{Destinations: []Status{}}
	names := []string{destination}
	if destination == "" {
		var err error
		if names, overview.More, err = a.Destinations(ctx); err != nil {
			return nil, err
		}
	}
	looksEmpty := len(names) == 0 // perhaps because row-level security hides everything
	if looksEmpty {
		names = []string{"default"}
	}

	measures, now, served, err := a.Measure(ctx, names)
	if err != nil {
		return nil, err
	}
	overview.At = now
	for i, name := range names {
		s := a.newStatus(name, now, &measures[i])
		s.findProblems(now, served)
		hazards := hazardProblems(measures[i].Hazards)
		if looksEmpty && len(hazards) == 0 {
			break
		}
		s.Problems = append(append(hazards, s.Problems...), retryProblems(a.Outbox, name, &measures[i])...)
		s.Problems = append(s.Problems, s.lagProblems()...)
		overview.Destinations = append(overview.Destinations, s)
	}
	return overview, nil
}

func (a *Admin) newStatus(destination string, now time.Time, m *outboxdb.Measure) Status {
	pending, retrying, held := m.Counts["pending"], m.Counts["retrying"], m.Counts["held"]
	s := Status{
		At: now, Outbox: a.Outbox, admin: a,
		Destination: destination, Counts: m.Counts, LastSentAt: m.LastSent, BlockedKeys: m.BlockedKeys, Service: m.Service, Causes: m.Causes,
		Backlog:       outboxdb.Count{N: pending.N + retrying.N + held.N, Capped: retrying.Capped || held.Capped, Estimated: pending.Estimated},
		OldestSeconds: max(m.Waited["pending"], m.Waited["retrying"], m.Waited["held"]).Seconds(),
		InPerSecond:   m.UnfinishedRate,
	}
	s.RatesEstimated = pending.Estimated || slices.ContainsFunc(outboxdb.Unfinished, func(status string) bool { return m.Counts[status].Capped })
	if m.Window > 0 {
		s.InPerSecond += float64(m.Written) / m.Window.Seconds()
		s.OutPerSecond = float64(m.Sent) / m.Window.Seconds()
		s.RatesEstimated = s.RatesEstimated || m.Window < time.Minute
	}
	s.judgeFlow(m, a.watches.add(destination, now, m.Pending))
	switch net := s.OutPerSecond - s.InPerSecond; {
	case pending.N == 0:
		s.DrainSeconds = new(0.0)
	case s.Paused != nil, s.Flow.Quiet(): // the rates lag behind an outage
	case s.Flow.Oldest < time.Second && (float64(pending.N) <= s.OutPerSecond || !m.Retained && s.Relays > 0):
		s.DrainSeconds = new(0.0) // it keeps up, so net is only noise
	case net > 0:
		s.DrainSeconds = new(float64(pending.N) / net)
	}
	return s
}

// WhenStuck says what to do if pending messages do not leave.
func (s *Status) WhenStuck() string { return whenStuck(s.Outbox, s.Outage, s.At) }

func whenStuck(outbox string, o outboxdb.Outage, now time.Time) string {
	if o.Error != "" {
		return fmt.Sprintf("mend what failed a publish %s ago: %s", term.Duration(now.Sub(o.At)), o.Error)
	}
	return "the relay's /readyz names the cause; `" + Command(outbox, "doctor") + "` tests the broker"
}

func (s *Status) findProblems(now time.Time, served []string) {
	s.Problems = []Problem{}
	add := func(kind, next, format string, args ...any) {
		s.Problems = append(s.Problems, Problem{kind, fmt.Sprintf(format, args...), next})
	}
	name := term.Word(s.Destination)
	waiting := s.Backlog.N+s.Counts["scheduled"].N > 0
	// A pooler can hide a relay's name, but not its work.
	sending := s.Flow.Still < TooLong
	switch {
	case !s.EverServed && s.Relays == 0 && (waiting || s.Counts["sent"].N+s.Counts["discarded"].N == 0):
		next := startRelay(s.Destination) + ", or correct the writer"
		if nearest := Nearest(s.Destination, served); nearest != "" {
			next = "is it a misspelling of " + term.Word(nearest) + "? If not, " + startRelay(s.Destination)
		}
		add("never_served", next, "no relay has ever served this destination")
	case s.Relays == 0 && waiting && (!sending || s.Flow.Oldest >= growingAfter && !s.seenMoving):
		add("no_relay", startRelay(s.Destination), "messages wait, and no relay is connected")
	case s.Paused == nil && s.Flow.Stalled():
		add("stalled", s.WhenStuck(), "nothing is being sent, and a message has waited %s", term.Duration(s.Flow.Oldest))
	}
	if s.Paused != nil {
		add("paused", Command(s.Outbox, "resume --destination "+name), "paused %s ago %s", term.Duration(now.Sub(s.Paused.At)), s.Paused.By())
	}
	if ago := now.Sub(s.RepeatedAt); ago < time.Hour {
		add("repeated", "the relay's log from then names the cause; this shows for an hour",
			"messages may have been sent twice %s ago: the record of the last Kafka transaction was lost or did not match", term.Duration(ago))
	}
	for _, status := range []string{"dead", "retrying"} {
		if count := s.Counts[status]; count.N > 0 {
			add(status, Command(s.Outbox, "list --destination "+name+" --status "+status), "%s %s", count, status)
		}
	}
}
