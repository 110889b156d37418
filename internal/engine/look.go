package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// A claim rests between looks for ten times as long as the last one took, within these bounds.
const shortestRest, longestRest = shortestPoll, 2 * shortestPoll

// looks is where a claim's reading stands. Seqs commit out of order, so each look
// starts at the first that may not have, and leaves out what has been read.
type looks struct {
	outboxdb.Look // the next, with what is left of the limits
	next          time.Time
	over          bool
}

// beginLooks takes the claim's first read. Cursors that have more rows are left for the next claim.
func (w *worker) beginLooks(found outboxdb.Found) {
	w.looks = looks{Look: outboxdb.Look{First: w.settled + 1, Limits: w.request.Limits}}
	l := &w.looks
	l.Largest = w.batchBytes
	for i, cursor := range w.request.Cursors {
		switch more := hasMore(cursor, found.Runs[i]); {
		case !has(w.claimed, cursor.Lane):
		case more:
			if w.behind |= 1 << cursor.Lane; cursor.Hot {
				l.Except = append(l.Except, cursor.Key)
			}
		case !cursor.Hot:
			l.Lanes = append(l.Lanes, cursor.Lane)
		}
	}
	w.note(found, 0)
}

// note takes what a read found, and how long it took.
func (w *worker) note(found outboxdb.Found, took time.Duration) {
	l := &w.looks
	for i := range found.Rows {
		if seq := found.Rows[i].Seq; seq >= l.First {
			l.Skip = append(l.Skip, seq)
		}
	}
	if len(found.Rows) > 0 {
		w.lastRow = time.Now()
	}
	l.Rows, l.Bytes = l.Rows-len(found.Rows), l.Bytes-found.Bytes
	l.next = time.Now().Add(min(max(shortestRest, 10*took), longestRest))
	l.over = found.Wanted || len(l.Lanes) == 0 || l.Rows <= 0 || l.Bytes <= 0
}

// wantsLook reports whether the claim will read again, given how many waves are out.
// One that does not stay looks only while some key keeps it busy anyway, so that
// the lanes' other keys do not wait for that one.
func (w *worker) wantsLook(out int, until time.Time) bool {
	if w.looks.over || w.batch.Troubled() || w.looks.next.After(until) {
		return false
	}
	return (w.stay && w.behind == 0 && !w.share.crowded() && time.Since(w.lastRow) < quietTime) || (out > 0 && w.batch.Queued())
}

func (w *worker) look(ctx context.Context) error {
	start := time.Now()
	found, err := w.claim.Look(ctx, w.looks.Look)
	if w.looks.over = true; err != nil {
		return fmt.Errorf("read from the database: %w", err)
	}
	if found.Stale {
		return nil
	}
	if w.note(found, time.Since(start)); found.Runs[0].More {
		w.looks.over, w.behind = true, w.behind|w.claimed
	}
	w.batch.Add(found.Rows, found.Stuck)
	return nil
}
