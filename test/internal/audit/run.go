package audit

import (
	"maps"
	"slices"
	"time"
)

// The further kinds of violation that JudgeRun finds.
const (
	Stuck           Kind = "still unsent after everything was healed"
	Charged         Kind = "was charged an attempt, though nothing was wrong with it"
	NoEffect        Kind = "arrived, but had no effect"
	DoubleEffect    Kind = "had more than one effect"
	StrayEffect     Kind = "had an effect, but never arrived"
	EffectReordered Kind = "had its effect after a later message of its key"
	Flood           Kind = "was one duplicate more than a fault may cause"
	NotReplayed     Kind = "was replayed, but never arrived with its replay header"
	StrayReplay     Kind = "arrived with a replay header that nobody asked for"
	Repeated        Kind = "arrived again, and not as a replay"
	SentInPause     Kind = "was written during a pause, and arrived before the resume"
)

// Delivery is an arrival at a consumer that can itself fail.
type Delivery struct {
	Arrival
	At time.Time
	// Redelivered means that a consumer may have been given this very copy before.
	Redelivered bool
	Replay      string // its replay header, if it has one
}

// Pause is a time in which no relay may start to send. Only the rows that were
// written in it are held to that: an older one may have been on its way from a
// frozen relay, or have waited in the broker for a slow consumer.
type Pause struct {
	From, To int       // the log's length when the pause was confirmed, and at Until
	Until    time.Time // when the operator first asked to resume
}

// Run is the evidence of a run with faults, consumers and an operator, taken
// after it was healed and given time to finish.
type Run struct {
	Log        *Log
	Deliveries []Delivery // in order for each key
	Effects    []string   // message ids, in the order in which handlers ran and committed

	Statuses   map[string]string    // by id, of the rows that are not sent
	Attempted  []string             // the ids of rows that were charged an attempt
	Unsendable map[string]bool      // the ids of rows that were written to fail
	Discards   map[string]time.Time // by id, when the operator first asked

	// Replays has the ids that the operator asked for, once each, and whether that is known to have worked.
	Replays map[string]bool
	Pauses  []Pause

	Faults             []time.Time // when each began, in order
	DuplicatesPerFault int         // the most that may follow one fault, before the next
}

// RunVerdict is the result of JudgeRun. Its Duplicates leave out Redeliveries.
type RunVerdict struct {
	Verdict
	Effects        int
	Redeliveries   int   // repeats that a consumer's own failure can explain
	MostDuplicates int   // after any one fault
	ByFault        []int // the duplicates before the first fault, and then after each
	Replayed       int   // rows that arrived with a replay header; the first such copy is no duplicate
	Withheld       int   // rows that were committed during a pause
}

// JudgeRun is Judge with more demands: each committed row had exactly one
// effect, in its key's order, unless the operator discarded it.
func JudgeRun(run Run) RunVerdict {
	v, writes, firstAt := judgeDeliveries(run)
	v.checkEffects(run.Effects, writes, firstAt)
	return v
}

func judgeDeliveries(run Run) (v RunVerdict, writes []write, firstAt map[string]time.Time) {
	arrivals := make([]Arrival, len(run.Deliveries))
	for i, d := range run.Deliveries {
		arrivals[i] = d.Arrival
	}
	v = RunVerdict{Verdict: Judge(run.Log, arrivals, run.Statuses), Effects: len(run.Effects)}
	writes, firstAt = run.Log.snapshot(), run.firstArrivals()
	v.checkRows(run, writes, firstAt)
	v.checkPauses(run.Pauses, writes, firstAt)
	v.checkReplays(run)
	v.checkDuplicates(run)
	return v, writes, firstAt
}

// JudgeOnce is for a consumer without an inbox, which has read the whole stream
// one time. It has no effects, and no duplicate is allowed.
func JudgeOnce(run Run) RunVerdict {
	run.Faults, run.DuplicatesPerFault = nil, len(run.Deliveries)
	v, _, _ := judgeDeliveries(run)
	seen := map[[2]string]bool{}
	for _, d := range run.Deliveries {
		if send := [2]string{d.ID, d.Replay}; seen[send] {
			v.report(Repeated, d.ID, d.Key)
		} else {
			seen[send] = true
		}
	}
	return v
}

// JudgeEffects holds a second consumer of the same stream to the demands on effects.
func JudgeEffects(run Run, effects []string) []Violation {
	var v RunVerdict
	firstAt := run.firstArrivals()
	// A message that was never confirmed may have reached one queue and not the other.
	maps.DeleteFunc(firstAt, func(id string, _ time.Time) bool { return run.Statuses[id] == Dropped })
	for _, id := range effects {
		if run.Statuses[id] == Dropped {
			firstAt[id] = time.Time{}
		}
	}
	v.checkEffects(effects, run.Log.snapshot(), firstAt)
	return v.Violations
}

func (run Run) firstArrivals() map[string]time.Time {
	firstAt := make(map[string]time.Time, len(run.Deliveries))
	for _, d := range run.Deliveries {
		if _, seen := firstAt[d.ID]; !seen {
			firstAt[d.ID] = d.At
		}
	}
	return firstAt
}

func (v *RunVerdict) checkRows(run Run, writes []write, firstAt map[string]time.Time) {
	heldUntil := map[string]time.Time{} // by key
	for _, w := range writes {
		if w.fate != Committed {
			continue
		}
		if at, arrived := firstAt[w.id]; arrived && at.Before(heldUntil[w.key]) {
			v.report(Overtook, w.id, w.key)
		}
		status, unsent := run.Statuses[w.id]
		asked, wanted := run.Discards[w.id]
		switch {
		case !unsent, status == Dropped:
		case status != "discarded" || !wanted:
			v.report(Stuck, w.id, w.key)
		case w.key != "" && asked.After(heldUntil[w.key]):
			heldUntil[w.key] = asked
		}
	}
	for _, id := range run.Attempted {
		if !run.Unsendable[id] {
			v.report(Charged, id, "")
		}
	}
}

func (v *RunVerdict) checkEffects(effects []string, writes []write, firstAt map[string]time.Time) {
	turns := make(map[string]int, len(effects))
	for turn, id := range effects {
		if _, again := turns[id]; again {
			v.report(DoubleEffect, id, "")
			continue
		}
		turns[id] = turn
		if _, arrived := firstAt[id]; !arrived {
			v.report(StrayEffect, id, "")
		}
	}
	earliest := map[string]int{} // by key, the first turn of any later row
	for _, w := range slices.Backward(writes) {
		_, arrived := firstAt[w.id]
		turn, ran := turns[w.id]
		switch later, followed := earliest[w.key]; {
		case arrived && !ran:
			v.report(NoEffect, w.id, w.key)
		case !ran || w.key == "" || w.fate == RolledBack:
		case followed && later < turn:
			v.report(EffectReordered, w.id, w.key)
		default:
			earliest[w.key] = turn
		}
	}
}

func (v *RunVerdict) checkPauses(pauses []Pause, writes []write, firstAt map[string]time.Time) {
	for _, pause := range pauses {
		for _, w := range writes[pause.From:pause.To] {
			if w.fate == Committed {
				v.Withheld++
			}
			if at, arrived := firstAt[w.id]; arrived && at.Before(pause.Until) {
				v.report(SentInPause, w.id, w.key)
			}
		}
	}
}

// checkReplays leaves it to checkEffects that a replay has no second effect.
func (v *RunVerdict) checkReplays(run Run) {
	original, replayed := map[string]bool{}, map[string]bool{}
	for _, d := range run.Deliveries {
		switch _, asked := run.Replays[d.ID]; {
		case asked && d.Replay == "":
			original[d.ID] = true
		case asked && d.Replay == "1":
			replayed[d.ID] = true
		case d.Replay != "":
			v.report(StrayReplay, d.ID, d.Key)
		}
	}
	v.Replayed = len(replayed)
	for id, worked := range run.Replays {
		if worked && !replayed[id] {
			v.report(NotReplayed, id, "")
		} else if replayed[id] && !original[id] {
			v.report(Lost, id, "") // the replay must not cover up for it
		}
	}
}

// checkDuplicates charges each duplicate to the last fault before it. The time
// before the first fault counts as one more.
func (v *RunVerdict) checkDuplicates(run Run) {
	repeats := v.Duplicates - v.Replayed
	v.Duplicates = 0
	type send struct{ id, replay string }
	seen := make(map[send]bool, len(run.Deliveries))
	counts := make([]int, len(run.Faults)+1)
	for _, d := range run.Deliveries {
		if d.Redelivered {
			continue
		}
		if s := (send{d.ID, d.Replay}); !seen[s] {
			seen[s] = true
			continue
		}
		v.Duplicates++
		fault, _ := slices.BinarySearchFunc(run.Faults, d.At, time.Time.Compare)
		if counts[fault]++; counts[fault] == run.DuplicatesPerFault+1 {
			v.report(Flood, d.ID, d.Key)
		}
	}
	v.Redeliveries, v.MostDuplicates, v.ByFault = max(0, repeats-v.Duplicates), slices.Max(counts), counts
}
