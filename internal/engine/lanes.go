package engine

import (
	"cmp"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// lanes decides which lanes this relay claims together, and whose turn it is.
type lanes struct {
	busy uint32 // in one of this relay's claims
	// slow lanes had rows left when their last claim ran out of time, as with a
	// hot key. They are claimed apart, so that the others do not wait for them.
	slow uint32
	// behind lanes had more rows than their last claim read.
	behind uint32
	// crowdedOut lanes had rows of which their last claim read none.
	crowdedOut uint32
	// alone lanes may have a row that someone else has locked, or that takes too
	// long to read. Each is claimed by itself, so that only that one has to wait.
	alone uint32
	// retried lanes had retries in their last claim, which can fill a batch's
	// bytes. Their next claim is for pending rows, if there are any.
	retried uint32
	cursors [outboxdb.Lanes]cursors
	turn    [outboxdb.Lanes]uint64 // lowest goes first
	clock   uint64
}

// withWork returns the lanes that have something to send, as a bit set.
func withWork(s *outboxdb.Poll) (set uint32) {
	if s.Paused {
		return 0
	}
	for i, lane := range s.Lanes {
		if lane.Head != 0 || (lane.HasRetry && lane.RetryIn <= 0) {
			set |= 1 << i
		}
	}
	return set
}

// allLanes is the bit set of them.
const allLanes = 1<<outboxdb.Lanes - 1

// calm returns the free lanes that can all be in one claim. It returns none if one
// of them has a backlog, or if it is another lane's turn for the last worker.
func (l *lanes) calm(wanted uint32, lastWorker bool) uint32 {
	calm := allLanes &^ (l.busy | wanted&(l.slow|l.alone))
	if calm&wanted == 0 || calm&wanted&l.behind != 0 || (lastWorker && !has(calm, l.inTurn(wanted)[0])) {
		return 0
	}
	l.slow, l.alone = l.slow&^calm, l.alone&^calm
	return calm
}

// inTurn returns those of the wanted lanes that are free, the longest waiting first.
func (l *lanes) inTurn(wanted uint32) (free []int) {
	for lane := range outboxdb.Lanes {
		if has(wanted&^l.busy, lane) {
			free = append(free, lane)
		}
	}
	slices.SortFunc(free, func(a, b int) int { return cmp.Compare(l.turn[a], l.turn[b]) })
	return free
}

// take marks up to most of the wanted lanes busy and returns them, in turn.
func (l *lanes) take(wanted uint32, most int) []int {
	free := l.inTurn(wanted)
	if len(free) == 0 {
		return nil
	}
	first := free[0]
	free = slices.DeleteFunc(free, func(lane int) bool {
		return lane != first && (has(l.alone, first) || has(l.alone, lane) || has(l.slow, lane) != has(l.slow, first))
	})
	group := free[:min(most, len(free))]
	for _, lane := range group {
		l.busy |= 1 << lane
	}
	return group
}

// takesRetries reports whether a lane has retries due, and it is not the turn of its pending rows.
func (l *lanes) takesRetries(lane int, state outboxdb.LaneState) bool {
	return state.HasRetry && state.RetryIn <= 0 && (state.Head == 0 || !has(l.retried, lane))
}

// giveBack ends a claim. Lanes that a full batch had no room for keep their turn.
func (l *lanes) giveBack(group []cursors, r report) {
	for _, cursors := range group {
		lane := cursors.list[0].Lane
		bit := uint32(1) << lane
		l.busy &^= bit
		l.behind, l.cursors[lane] = l.behind&^bit|r.behind&bit, cursors
		if l.crowdedOut = l.crowdedOut&^bit | r.crowdedOut&bit; !has(r.crowdedOut, lane) {
			l.clock++
			l.turn[lane] = l.clock
			l.slow = l.slow&^bit | r.unfinished&bit
			l.alone = l.alone&^bit | r.lockedOut&bit
			l.retried = l.retried&^bit | r.retried&bit
		}
	}
}

func has(set uint32, lane int) bool { return set&(1<<lane) != 0 }
