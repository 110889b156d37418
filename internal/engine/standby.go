package engine

import (
	"context"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	// claimGap is longer than a busy relay takes from one claim to its next.
	claimGap = 10 * time.Millisecond
	// A relay that stands by takes over within awakePoll, and sees a backlog within standbyPoll.
	standbyRest = awakePoll - claimGap
	standbyPoll = 500 * time.Millisecond
)

// hasRival reports whether another relay has lately had all the lanes that this one asked for.
func (d *dispatcher) hasRival() bool { return time.Since(d.sawRival) < 2*awakePoll }

// standsBy reports whether other relays still have every lane and keep up, which
// is much cheaper to ask than a poll.
func (d *dispatcher) standsBy() bool {
	if !d.hasRival() || d.backlog || d.running > 0 {
		return false
	}
	ctx, cancel := context.WithTimeout(d.life.accepting, shortestPollLimit)
	defer cancel()
	free, err := d.db.AnyFree(ctx)
	if free && wait.For(ctx, claimGap) == nil {
		free, err = d.db.AnyFree(ctx)
	}
	if free || err != nil { // a poll will meet the error too, and report it
		return false
	}
	d.sawRival, d.next = time.Now(), time.Now().Add(min(standbyRest, d.pollInterval))
	return true
}

// hasBacklog reports whether some lane is more than a batch behind.
func hasBacklog(poll *outboxdb.Poll, batchSize int) bool {
	return slices.ContainsFunc(poll.Lanes[:], func(l outboxdb.LaneState) bool {
		return l.Head != 0 && poll.LastSeq-l.Head > int64(batchSize)
	})
}
