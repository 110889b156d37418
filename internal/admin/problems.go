package admin

import (
	"fmt"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// hazardProblems names what halts a destination's relays, or hides rows from this role.
func hazardProblems(hazards []outboxdb.Hazard) []Problem {
	problems := []Problem{}
	for _, h := range hazards {
		if h.Halts {
			problems = append(problems, Problem{"halted", h.Problem(), h.Remedy()})
		} else if h.Blinds {
			problems = append(problems, Problem{"hidden_rows", h.Problem(), h.Remedy()})
		}
	}
	return problems
}

// retryProblems tells of the retrying rows whose attempts stand still.
func retryProblems(outbox, destination string, m *outboxdb.Measure) (problems []Problem) {
	list := "`" + Command(outbox, "list --destination "+term.Word(destination)+" --status retrying") + "`"
	count := func(n int64) outboxdb.Count { return outboxdb.Count{N: n, Capped: m.Counts["retrying"].Capped} }
	if n := m.Retries.AwaitingRoute; n > 0 {
		problems = append(problems, Problem{"no_route", fmt.Sprintf("%s waiting for a missing route", count(n)),
			"create the route that " + list + " names, and they go within seconds"})
	}
	if r := m.Retries; r.PushedBackFor >= time.Minute {
		problems = append(problems, Problem{"pushed_back",
			fmt.Sprintf("%s pushed back by the broker, and one has waited %s", count(r.PushedBack), term.Duration(r.PushedBackFor)),
			"these never die, so mend the cause that " + list + " names"})
	}
	return problems
}

// startRelay names both variables, since the relays' settings are not known here.
func startRelay(destination string) string {
	return "start `relay run` with " + term.Word(destination) + " in RELAY_DESTINATION or RELAY_DESTINATIONS"
}

// lagProblems tells of a backlog that is old or growing, unless another problem explains it.
func (s *Status) lagProblems() []Problem {
	explains := func(p Problem) bool {
		return slices.Contains([]string{"halted", "stalled", "no_relay", "never_served", "paused"}, p.Kind)
	}
	if !s.Flow.Behind() || slices.ContainsFunc(s.Problems, explains) {
		return nil
	}
	p := Problem{"behind", "a message has waited " + term.Duration(s.Flow.Oldest),
		"if it does not drain, check RELAY_RATE_LIMIT and RELAY_WORKERS; `" + Command(s.Outbox, "doctor") + "` tests the database and the broker"}
	if s.Flow.Quiet() {
		p.Text += " while nothing is being sent"
		p.Next = s.WhenStuck()
	}
	if s.Flow.Growing() {
		p.Text = "the backlog is growing, and " + p.Text
	}
	return []Problem{p}
}
