package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// looks is where a claim's reading stands. Seqs commit out of order, so each look
// starts where the first read did, and leaves out what has been read.
type looks struct {
	outboxdb.Read // the next, with what is left of the limits
	next          time.Time
	over          bool
}

// note takes what was read with w.looks. Cursors that have more rows are
// left for the next claim.
func (w *worker) note(found outboxdb.Found) {
	l := &w.looks
	var open []outboxdb.Cursor
	for i, cursor := range l.Cursors {
		switch run := found.Runs[i]; {
		case !has(w.claimed, cursor.Lane):
		case hasMore(cursor, run):
			w.behind |= 1 << cursor.Lane
		default:
			open = append(open, cursor)
			for n := range run.Rows {
				l.Skip = append(l.Skip, run.Rows[n].Seq)
			}
		}
	}
	l.Cursors, l.Rows, l.Bytes = open, l.Rows-len(found.Rows), l.Bytes-found.Bytes
	for i := range open {
		open[i].Rows = max(1, l.Rows/len(open))
	}
	if len(found.Rows) > 0 {
		w.lastRow = time.Now()
	}
	l.next = time.Now().Add(shortestPoll)
	l.over = found.Wanted || len(open) == 0 || l.Rows <= 0 || l.Bytes <= 0
}

// wantsLook reports whether the claim will read again, given how many waves are out.
// One that does not stay looks only while some key keeps it busy anyway, so that
// the lanes' other keys do not wait for that one.
func (w *worker) wantsLook(out int, until time.Time) bool {
	if w.looks.over || w.batch.Troubled() || w.looks.next.After(until) {
		return false
	}
	return (w.stay && w.behind == 0 && time.Since(w.lastRow) < quietTime) || (out > 0 && w.batch.Queued())
}

func (w *worker) look(ctx context.Context) error {
	found, err := w.claim.Look(ctx, w.looks.Read)
	if w.looks.over = true; err != nil {
		return fmt.Errorf("read from the database: %w", err)
	}
	if !found.Stale && !found.TooLarge {
		w.note(found)
		w.batch.Add(found.Rows, found.Stuck)
	}
	return nil
}
