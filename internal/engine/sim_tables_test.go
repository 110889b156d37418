package engine

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// tables is the model's data. This file has what writers and operators do to it.
type tables struct {
	rows     []*simRow // those committed, in seq order
	byID     map[string]*simRow
	lanes    [outboxdb.Lanes]simLane
	writers  []*simWriter // the open transactions
	promoter *simWriter   // the last to have the scheduler's turn

	lastSeq    int64
	lastWriter uint64
	epoch      int
	waiters    int // for a lane
	prepared   bool
	paused     bool

	onSent func(*simRow)
}

func newTables(onSent func(*simRow)) tables {
	return tables{byID: map[string]*simRow{}, onSent: onSent}
}

type simRow struct {
	rules.Row
	status               string // "deleted" for a row that is gone
	nextAttempt, expires time.Time
	routeDeadline        time.Time

	poison   bool          // the broker never takes it
	sendings []*simSending // by the number of the replay
}

// simSending is a row's first way to the broker, or one of its replays.
type simSending struct {
	row           *simRow
	follows       []*simSending // those that must arrive before it
	tries, copies int
}

func (row *simRow) sendable() bool { return row.status == "pending" || row.status == "retrying" }

func keyOf(row *rules.Row) rules.Key { return rules.Key{Lane: row.Lane, Name: row.Key} }

type simLane struct {
	generation, reopened int64
	holder               *simClaim
}

type simWriter struct {
	id     uint64
	writes []simWrite
}

// simWrite is what a row becomes when its writer commits.
type simWrite struct {
	*simSending
	seq    int64
	status string
}

func (t *tables) where(match func(*simRow) bool) (rows []*simRow) {
	for _, row := range t.rows {
		if match(row) {
			rows = append(rows, row)
		}
	}
	return rows
}

func (t *tables) begin() *simWriter {
	t.lastWriter++
	t.writers = append(t.writers, &simWriter{id: t.lastWriter})
	return t.writers[len(t.writers)-1]
}

// draw gives a row its seq, and with that its place in its key's order.
func (t *tables) draw(writer *simWriter, row *simRow, status string) {
	if !slices.Contains(t.writers, writer) {
		return
	}
	if row.Seq == 0 && !row.DueAt.IsZero() {
		status = "scheduled"
	}
	sending := &simSending{row: row}
	for _, other := range t.rows {
		if other.Key == row.Key && other.status != "scheduled" {
			sending.follows = append(sending.follows, other.sendings[0])
		}
	}
	for _, earlier := range writer.writes {
		if earlier.row.Key == row.Key && earlier.status != "scheduled" {
			sending.follows = append(sending.follows, earlier.simSending)
		}
	}
	t.lastSeq++
	writer.writes = append(writer.writes, simWrite{sending, t.lastSeq, status})
}

// end reports whether the writer was still open.
func (t *tables) end(writer *simWriter, commit bool) bool {
	i := slices.Index(t.writers, writer)
	if i < 0 {
		return false
	}
	if t.writers = slices.Delete(t.writers, i, i+1); !commit {
		return true
	}
	for _, write := range writer.writes {
		row := write.row
		if row.Seq == 0 {
			t.rows, t.byID[row.ID] = append(t.rows, row), row
		}
		row.Seq, row.status, row.sendings = write.seq, write.status, []*simSending{write.simSending}
	}
	slices.SortFunc(t.rows, func(a, b *simRow) int { return cmp.Compare(a.Seq, b.Seq) })
	return true
}

func (t *tables) stillOpen(ids []uint64) []uint64 {
	return slices.DeleteFunc(slices.Clone(ids), func(id uint64) bool {
		return !slices.ContainsFunc(t.writers, func(o *simWriter) bool { return o.id == id })
	})
}

// crash also turns the sequence back to the last committed row.
func (t *tables) crash() {
	t.writers, t.epoch, t.prepared, t.lastSeq = nil, t.epoch+1, false, 0
	for _, row := range t.rows {
		t.lastSeq = row.Seq
	}
}

func (t *tables) stuck() map[rules.Key]rules.Stuck {
	all := map[rules.Key]rules.Stuck{}
	for _, row := range t.rows {
		s := all[keyOf(&row.Row)]
		switch row.status {
		case "retrying":
			s.Retrying = cmp.Or(s.Retrying, row.Seq)
		case "dead":
			s.Dead = cmp.Or(s.Dead, row.Seq)
		case "held":
			s.Held = cmp.Or(s.Held, row.Seq)
		default:
			continue
		}
		all[keyOf(&row.Row)] = s
	}
	return all
}

// free makes held rows pending, and returns them.
func (t *tables) free(releases []rules.Release) (freed []*simRow) {
	for _, r := range releases {
		freed = append(freed, firstOf(t.where(func(row *simRow) bool { return row.status == "held" && keyOf(&row.Row) == r.Key }), r.Rows)...)
	}
	for _, row := range freed {
		row.status = "pending"
	}
	return freed
}

// reopenAt reopens the rows' lanes, each at its lowest.
func (t *tables) reopenAt(rows []*simRow) {
	lowest := map[int]int64{}
	for _, row := range rows {
		lowest[row.Lane] = min(row.Seq, cmp.Or(lowest[row.Lane], row.Seq))
	}
	for lane, seq := range lowest {
		t.lanes[lane].generation++
		t.lanes[lane].reopened = seq
	}
}

// replay is `relay replay` on the chosen sent rows of a lane.
func (n *simNode) replay(ctx context.Context, lane int, chosen func(*simRow) bool) error {
	return n.withLane(ctx, "replay", lane, func(*simLane) {
		rows := n.world.where(func(row *simRow) bool { return row.Lane == lane && row.status == "sent" && chosen(row) })
		earlier := map[string][]*simSending{}
		for _, row := range rows {
			sending := &simSending{row: row, follows: earlier[row.Key]}
			row.sendings, earlier[row.Key] = append(row.sendings, sending), append(earlier[row.Key], sending)
			row.status, row.Replays, row.Attempts, row.Pushbacks, row.nextAttempt = "pending", row.Replays+1, 0, 0, time.Now()
		}
		n.world.reopenAt(rows)
	})
}

// pause is `relay pause`, for a destination that uses only its first lanes.
func (n *simNode) pause(ctx context.Context, lanes int) error {
	err := n.statements(ctx, "pause", 0, func() { n.world.paused = true })
	for lane := 0; lane < lanes && err == nil; lane++ {
		err = n.withLane(ctx, "pause", lane, func(l *simLane) { l.generation++ })
	}
	return err
}
