package engine

import (
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// A writer is slow once it has held the floors back for this long and by this many seqs.
const (
	slowWriterTime = 250 * time.Millisecond
	slowWriterSeqs = 5000
)

// floors remembers, for each lane, a seq below which nothing is pending. An old
// snapshot keeps the index entries of sent rows alive, and without a floor
// every claim would walk them all.
//
// Seqs commit out of order, so a floor may only pass those that are settled:
// committed or rolled back for good. Whoever drew a seq holds a lock on the
// sequence until their transaction ends. So once all who held it at some moment
// have gone, every seq drawn before that moment is settled.
//
// The floors do pass a slow writer. Its rows are invisible while it is open, so
// each poll and claim checks that it still is, and its end lowers them again.
type floors struct {
	lanes   [outboxdb.Lanes]outboxdb.Floor
	epoch   string
	lastSeq int64
	settled int64
	// lowerings counts the times that all floors went back.
	lowerings int

	// awaited becomes settled when none of awaitedWriters is left.
	awaited        int64
	awaitedWriters []string
	awaitedSince   time.Time

	passed []passedWriter
}

type passedWriter struct {
	name    string
	id      uint64 // of its transaction
	settled int64  // all its seqs are higher
}

func newFloors() floors { return floors{lanes: outboxdb.ZeroFloors()} }

func (f *floors) forget() { *f = floors{lanes: outboxdb.ZeroFloors(), lowerings: f.lowerings + 1} }

// lagging reports whether a look at the writers could raise the floors.
func (f *floors) lagging() bool { return f.settled < f.lastSeq }

// update takes a poll that was made with f.lanes. If the sequence may have
// gone back, or a passed writer has ended, it lowers the floors and returns
// false: poll again.
func (f *floors) update(s *outboxdb.Poll, sawWriters bool) bool {
	if f.epoch != "" && (s.Epoch != f.epoch || s.LastSeq < f.lastSeq) {
		f.forget()
		return false
	}
	f.epoch, f.lastSeq = s.Epoch, s.LastSeq
	if len(s.StillOpen) < len(f.passed) {
		f.returnForEnded(s.StillOpen)
		return false
	}
	if sawWriters {
		f.observe(s.LastSeq, s.Writers)
	}
	for i, lane := range s.Lanes {
		next := f.settled + 1
		if lane.Head != 0 {
			next = min(next, lane.Head)
		}
		f.lanes[i] = lane.Floor
		f.lanes[i].Seq = max(lane.Floor.Seq, next)
	}
	return true
}

func (f *floors) observe(lastSeq int64, writers []string) {
	writers = slices.DeleteFunc(slices.Clone(writers), func(name string) bool {
		return slices.ContainsFunc(f.passed, func(w passedWriter) bool { return w.name == name })
	})
	f.awaitedWriters = slices.DeleteFunc(f.awaitedWriters, func(w string) bool { return !slices.Contains(writers, w) })
	if len(f.awaitedWriters) > 0 {
		return
	}
	f.settled = f.awaited
	f.awaited, f.awaitedWriters, f.awaitedSince = lastSeq, writers, time.Now()
	if len(writers) == 0 {
		f.settled = lastSeq
	}
}

// slowWriters returns the writers that are worth passing.
func (f *floors) slowWriters() []string {
	if f.lastSeq-f.settled < slowWriterSeqs || time.Since(f.awaitedSince) < slowWriterTime {
		return nil
	}
	return f.awaitedWriters
}

// pass stops waiting for those of the slow writers that have a transaction id.
func (f *floors) pass(ids map[string]uint64) {
	f.awaitedSince = time.Now()
	f.awaitedWriters = slices.DeleteFunc(f.awaitedWriters, func(name string) bool {
		id, known := ids[name]
		if known {
			f.passed = append(f.passed, passedWriter{name: name, id: id, settled: f.settled})
		}
		return known
	})
}

func (f *floors) passedIDs() (ids []uint64) {
	for _, w := range f.passed {
		ids = append(ids, w.id)
	}
	return ids
}

// returnForEnded takes the floors back below the rows of passed writers that have ended.
func (f *floors) returnForEnded(stillOpen []uint64) {
	f.passed = slices.DeleteFunc(f.passed, func(w passedWriter) bool {
		if slices.Contains(stillOpen, w.id) {
			return false
		}
		f.lowerings++
		for i := range f.lanes {
			f.lanes[i].Seq = min(f.lanes[i].Seq, w.settled+1)
		}
		return true
	})
}
