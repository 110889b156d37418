package relay

import (
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/store"
)

// floors remembers, for each lane, a seq below which nothing is pending. An old
// snapshot keeps the index entries of sent rows alive, and without a floor
// every claim would walk them all.
//
// Seqs commit out of order, so a floor may only pass those that are settled:
// committed or rolled back for good. Whoever drew a seq holds a lock on the
// sequence until their transaction ends. So once all who held it at some moment
// have gone, every seq drawn before that moment is settled.
type floors struct {
	lanes   [store.Lanes]store.Floor
	epoch   string
	lastSeq int64
	settled int64

	// awaited becomes settled when none of awaitedWriters is left.
	awaited        int64
	awaitedWriters []string
}

func newFloors() floors { return floors{lanes: store.ZeroFloors()} }

// lagging reports whether a look at the writers could raise the floors.
func (f *floors) lagging() bool { return f.settled < f.lastSeq }

// update takes a survey that was made with f.lanes. If the sequence may have
// gone back, it forgets everything and returns false: survey again.
func (f *floors) update(s *store.Survey, sawWriters bool) bool {
	if f.epoch != "" && (s.Epoch != f.epoch || s.LastSeq < f.lastSeq) {
		*f = newFloors()
		return false
	}
	f.epoch, f.lastSeq = s.Epoch, s.LastSeq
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
	if slices.ContainsFunc(f.awaitedWriters, func(w string) bool { return slices.Contains(writers, w) }) {
		return
	}
	f.settled = f.awaited
	f.awaited, f.awaitedWriters = lastSeq, writers
	if len(writers) == 0 {
		f.settled = lastSeq
	}
}
