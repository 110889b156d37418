// Package audit judges a run by what the writers logged and what the broker
// holds. It shares no code with the relay, and never takes its word that a row
// was sent.
package audit

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// Arrival is one copy of a message, as a consumer got it.
type Arrival struct {
	ID, Key string
	Digest  [sha256.Size]byte // of the body
	// Stream is the queue or topic. Arrivals have an order only within one.
	Stream string
}

// Kind is a way to break the guarantees.
type Kind string

// The kinds of violation.
const (
	Lost      Kind = "committed, but neither arrived nor parked"
	Phantom   Kind = "arrived, but was rolled back"
	Stranger  Kind = "arrived under an id that no writer used"
	Altered   Kind = "arrived with another key or body"
	Reordered Kind = "first arrived after a later message of its key"
	Overtook  Kind = "arrived while an earlier message of its key is parked"
)

// Violation is one broken guarantee.
type Violation struct {
	Kind    Kind
	ID, Key string
}

// Verdict is the result of an audit.
type Verdict struct {
	Committed, RolledBack int
	Arrived               int // distinct rows
	Duplicates            int // copies beyond each row's first
	Parked                int // committed rows that did not arrive, and say so in the table
	Violations            []Violation
}

// Dropped is the status to give a row that was unsent when its outbox was dropped.
// It need not arrive, but if it does not, no later row of its key may.
const Dropped = "dropped"

// holdsKey lists the statuses that visibly account for a row that did not
// arrive, and whether the later rows of its key must wait.
var holdsKey = map[string]bool{
	"retrying": true, "held": true, "dead": true, Dropped: true,
	"scheduled": false, "discarded": false, "expired": false,
}

// Judge compares the log with the arrivals, given in the broker's order.
// statuses maps ids to their status in the outbox; rows that were sent may be
// left out. Call it when the writers have stopped and no row is pending.
func Judge(log *Log, arrivals []Arrival, statuses map[string]string) Verdict {
	var v Verdict
	writes := log.snapshot()
	arrived := v.checkArrivals(writes, arrivals)
	v.Arrived = len(arrived)

	waiting := map[string]bool{}
	for _, w := range writes {
		if w.fate == RolledBack {
			v.RolledBack++
		}
		if w.fate != Committed {
			continue
		}
		v.Committed++
		switch holds, parked := holdsKey[statuses[w.id]]; {
		case arrived[w.id] && waiting[w.key]:
			v.report(Overtook, w.id, w.key)
		case arrived[w.id]:
		case parked:
			v.Parked++
			if holds && w.key != "" {
				waiting[w.key] = true
			}
		default:
			v.report(Lost, w.id, w.key)
		}
	}
	return v
}

// checkArrivals returns the ids of the logged rows that arrived.
func (v *Verdict) checkArrivals(writes []write, arrivals []Arrival) map[string]bool {
	places := make(map[string]int, len(writes))
	for place, w := range writes {
		places[w.id] = place
	}
	type sequence struct{ stream, key string }
	latest := map[sequence]int{}
	arrived := map[string]bool{}
	for _, a := range arrivals {
		place, known := places[a.ID]
		if !known {
			v.report(Stranger, a.ID, a.Key)
			continue
		}
		w := writes[place]
		if a.Key != w.key || a.Digest != w.digest {
			v.report(Altered, w.id, w.key)
		}
		switch s := (sequence{a.Stream, w.key}); {
		case arrived[a.ID]:
			v.Duplicates++
		case w.fate == RolledBack:
			v.report(Phantom, w.id, w.key)
		case w.key != "" && place < latest[s]:
			v.report(Reordered, w.id, w.key)
		default:
			latest[s] = place
		}
		arrived[a.ID] = true
	}
	return arrived
}

func (v *Verdict) report(kind Kind, id, key string) {
	v.Violations = append(v.Violations, Violation{kind, id, key})
}

// String gives the counts.
func (v Verdict) String() string {
	return fmt.Sprintf("%d committed, %d rolled back, %d arrived, %d parked, %d duplicates, %d violations",
		v.Committed, v.RolledBack, v.Arrived, v.Parked, v.Duplicates, len(v.Violations))
}

// Err is nil if the guarantees held, and otherwise names the first violations.
func (v Verdict) Err() error {
	if len(v.Violations) == 0 {
		return nil
	}
	var examples strings.Builder
	for _, violation := range v.Violations[:min(10, len(v.Violations))] {
		fmt.Fprintf(&examples, "\n  %q (key %q) %s", violation.ID, violation.Key, violation.Kind)
	}
	return fmt.Errorf("%s:%s", v, &examples)
}
