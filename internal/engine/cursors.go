package engine

import (
	"math"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const (
	mostHotKeys = 8 // in one lane
	// A key is hot from when it has a quarter of a read that left rows behind, and at
	// least hotRows of them, until a read finds fewer than that.
	hotRows = 3
	// cursorStep bounds the seqs that one read walks past to find its own rows.
	cursorStep = 50_000
)

// cursors divides a lane's pending rows between its hot keys, which have a cursor
// each, and all its other keys, which have the first. So a hot key's backlog
// neither fills the lane's reads nor is walked again by each of them.
//
// A cursor's First is a floor for its own keys, and rises by the same rule.
type cursors struct {
	list []outboxdb.Cursor
	// What those floors rely on.
	generation int64
	lowerings  int
}

// open readies the cursors for a claim of up to rows rows. head is the lane's first pending seq.
func (c cursors) open(f *floors, lane int, head int64, rows int) cursors {
	floor := f.lanes[lane]
	next := cursors{list: slices.Clone(c.list), generation: floor.Generation, lowerings: f.lowerings}
	if len(next.list) <= 1 {
		next.list = []outboxdb.Cursor{{Lane: lane, First: floor.Seq, Last: math.MaxInt64, Rows: rows}}
		return next
	}
	// A head below them all was made pending by hand.
	valid := c.generation == next.generation && c.lowerings == next.lowerings &&
		(head == 0 || slices.ContainsFunc(c.list, func(c outboxdb.Cursor) bool { return c.First <= head }))
	for i := range next.list {
		cursor := &next.list[i]
		if !valid || cursor.First < floor.Seq {
			cursor.First = floor.Seq
		}
		// A lane that is reopened at every claim, as while held rows are freed, would never get past one step.
		if cursor.Last = cursor.First + cursorStep; cursor.Last > f.settled || (!valid && !cursor.Hot) {
			cursor.Last = math.MaxInt64
		}
		if cursor.Rows = max(1, rows/4); cursor.Hot {
			cursor.Rows = max(1, (rows-rows/4)/(len(next.list)-1))
		}
	}
	return next
}

// hasMore reports whether a cursor may have rows past those of its run.
func hasMore(c outboxdb.Cursor, run outboxdb.Run) bool { return run.More || c.Last != math.MaxInt64 }

// learn takes the runs of a claim's first read, which began when every seq up to
// settled was. It reports whether a key has become hot.
func (c *cursors) learn(runs []outboxdb.Run, settled int64) (heated bool) {
	var list []outboxdb.Cursor
	for i, run := range runs {
		cursor := c.list[i]
		if len(run.Rows) > 0 {
			cursor.First = max(cursor.First, min(settled+1, run.Rows[0].Seq))
		} else if !run.More {
			cursor.First = max(cursor.First, min(settled, cursor.Last)+1)
		}
		// One that the lane's earlier cursors left no room for would always come after them.
		squeezed := run.More && len(run.Rows) == 0 && slices.ContainsFunc(runs[:i], func(r outboxdb.Run) bool { return len(r.Rows) > 0 })
		if cursor.Hot && (squeezed || (!hasMore(cursor, run) && len(run.Rows) < hotRows)) {
			list[0].First = min(list[0].First, cursor.First)
		} else {
			list = append(list, cursor)
		}
	}
	if others := runs[0]; others.More {
		counts := make(map[string]int, len(others.Rows))
		for i := range others.Rows {
			row := &others.Rows[i]
			if !row.HasKey {
				continue
			}
			if counts[row.Key]++; counts[row.Key] == max(hotRows, len(others.Rows)/4) && len(list) <= mostHotKeys {
				list, heated = append(list, outboxdb.Cursor{Lane: row.Lane, Hot: true, Key: row.Key, First: list[0].First}), true
			}
		}
	}
	c.list = list
	return heated
}
