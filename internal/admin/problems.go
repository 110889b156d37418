package admin

import (
	"fmt"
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
