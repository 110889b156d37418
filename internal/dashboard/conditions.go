package dashboard

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// health is how a place is doing, from the worst to the best.
type health int

const (
	unreachable health = iota
	notMigrated
	locked
	halted
	brokerDown
	stalled
	deadLetters
	retrying
	paused
	behind
	starting
	healthy
)

func (h health) String() string {
	return [...]string{
		"unreachable", "not migrated", "locked", "halted", "broker down", "stalled",
		"dead letters", "retrying", "paused", "behind", "starting", "ok",
	}[h]
}

// Tone is the class that colours it.
func (h health) Tone() string {
	switch {
	case h <= deadLetters:
		return "bad"
	case h <= behind:
		return "warn"
	case h == starting:
		return "grey"
	}
	return "good"
}

// condition is one thing that holds of a place.
type condition struct {
	Health health
	Cause  string
	// Detail is in the words of a server, so only operators see it.
	Detail string
}

func because(h health, cause string, err error) condition {
	if err == nil {
		return condition{h, cause, ""}
	}
	return condition{h, cause, strings.ReplaceAll(err.Error(), "\n", "; ")}
}

const haltedCause = "Sending would break the relay's guarantees. `relay doctor` says why."

// unservedBy names what keeps the relay from an outbox's tables.
func unservedBy(err error) condition {
	switch {
	case errors.Is(err, migrate.ErrOldBinary):
		return because(halted, "Its schema is newer than this relay. Upgrade the relay.", err)
	case errors.Is(err, migrate.ErrOutdated):
		return because(notMigrated, "Its tables are missing or old. Run `relay migrate`.", err)
	case outboxdb.IsLockTimeout(err):
		return because(locked, "Another transaction has locked its tables.", err)
	case errors.Is(err, outboxdb.ErrHalted):
		return because(halted, haltedCause, err)
	}
	return because(unreachable, "Its database does not answer, or refuses the relay.", err)
}

// outageOf names what keeps all of an engine's messages from flowing, if anything does.
func outageOf(s engine.State, unready error) (c condition, found bool) {
	switch {
	case s.Starting && !s.Halted:
		return because(starting, "It has not been checked yet.", nil), true
	case !s.DatabaseUp:
		return unservedBy(unready), true
	case s.Halted:
		return because(halted, haltedCause, unready), true
	case s.SinkBlocked:
		return because(brokerDown, "The broker has blocked publishers.", unready), true
	case !s.SinkUp:
		return because(brokerDown, "The broker is down or out of reach.", unready), true
	case outboxdb.IsLockTimeout(unready):
		return unservedBy(unready), true
	}
	return because(stalled, "PostgreSQL or the broker is failing or slow.", unready), unready != nil
}

// conditions lists all that holds of a place, the worst first. It has at least one.
func conditions(e Engine, b outboxdb.Backlog, unmeasured error, flow admin.Flow) []condition {
	s, all := e.State(), []condition{{Health: healthy}}
	add := func(holds bool, h health, cause string) {
		if holds {
			all = append(all, because(h, cause, nil))
		}
	}
	outage, out := outageOf(s, e.Ready())
	switch {
	case out:
		all = append(all, outage)
	case outboxdb.IsLockTimeout(unmeasured):
		all = append(all, unservedBy(unmeasured))
	case errors.Is(unmeasured, engine.ErrUnmeasured):
		add(true, starting, "Its backlog has not been measured yet.")
	case unmeasured != nil:
		all = append(all, because(stalled, "Its backlog cannot be measured.", unmeasured))
	case s.Paused:
	case flow.Stalled():
		add(true, stalled, "Messages wait, and none has been sent for a minute.")
	case flow.Growing():
		add(true, behind, "Its backlog is growing.")
	case flow.Behind():
		add(true, behind, "A message has waited over a minute.")
	}
	add(b.Rows["dead"] > 0, deadLetters, "They wait for an operator to retry or discard them.")
	add(b.Rows["retrying"] > 0, retrying, "The broker refused messages or pushed back.")
	add(s.Paused, paused, "Nothing is sent until an operator resumes it.")
	slices.SortStableFunc(all, func(a, b condition) int { return cmp.Compare(a.Health, b.Health) })
	return all
}
