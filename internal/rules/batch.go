package rules

import (
	"cmp"
	"slices"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// maxRelease bounds how many held rows of one key a claim sets free.
const maxRelease = 1000

// Batch takes one claim's rows through waves of publishing. The rows of all
// waves that are out can be unconfirmed at once without risk to any key's order.
type Batch struct {
	Rows     []Row
	Verdicts []Verdict // by the index of Rows

	policy   Policy
	lines    []*line
	lineOf   []*line
	byKey    map[Key]*line
	troubled bool

	undecided int // the first row with an unknown outcome, if there is a cause
	cause     error
}

// line is one key's rows in order, or a single row without a key.
type line struct {
	key      Key
	waiting  []int // not yet judged
	finished int
	held     int64 // the seq of its first held row, stored or not, or 0
	inWave   int   // how many of the waiting are out
	failed   bool  // a row failed in this batch, and the rest stay behind it
}

// NewBatch starts a batch with the rows of a claim's first read, and takes over their slice.
func NewBatch(policy Policy, rows []Row, stuck map[Key]Stuck) *Batch {
	b := &Batch{Rows: rows[:0], policy: policy, byKey: make(map[Key]*line, len(rows))}
	b.Add(rows, stuck)
	return b
}

// Add sorts the rows of one read by seq and queues them behind those of earlier
// reads. It expires those past their time, and holds those behind a stuck row
// of their key.
func (b *Batch) Add(rows []Row, stuck map[Key]Stuck) {
	first := len(b.Rows)
	b.Rows, b.Verdicts = append(b.Rows, rows...), append(b.Verdicts, make([]Verdict, len(rows))...)
	b.lineOf = append(b.lineOf, make([]*line, len(rows))...)
	order := make([]int, len(rows))
	for n := range order {
		order[n] = first + n
	}
	slices.SortFunc(order, func(i, j int) int { return cmp.Compare(b.Rows[i].Seq, b.Rows[j].Seq) })

	// Most keys have one row, so their lines are cut from two allocations.
	lines, room := make([]line, len(rows)), make([]int, len(rows))
	for n, i := range order {
		row := &b.Rows[i]
		key := Key{Lane: row.Lane, Name: row.Key}
		var ahead Stuck
		var l *line
		if row.HasKey {
			ahead, l = stuck[key], b.byKey[key]
		}
		if l == nil {
			l = &lines[n]
			l.key, l.waiting, b.lines = key, room[n:n:n+1], append(b.lines, l)
			if row.HasKey {
				b.byKey[key] = l
			}
		}
		b.lineOf[i] = l
		l.hold(ahead.Held)
		ahead.Held = l.held

		held := b.policy.holds(ahead, row.Seq)
		switch {
		case row.Expired:
			b.Verdicts[i].Status = Expired
			if !held {
				b.finish(l)
			}
		case held:
			b.Verdicts[i].Status = Held
			l.hold(row.Seq)
		default:
			l.waiting = append(l.waiting, i)
		}
	}
}

func (l *line) hold(seq int64) {
	if l.held == 0 || (seq != 0 && seq < l.held) {
		l.held = seq
	}
}

func (b *Batch) finish(l *line) {
	l.finished++
	b.troubled = b.troubled || l.held != 0
}

// Wave returns the indexes of the rows that can be published now, which leaves
// out the keys of waves that have yet to be recorded.
func (b *Batch) Wave() (wave []int) {
	for _, l := range b.lines {
		if l.failed || l.inWave > 0 || len(l.waiting) == 0 {
			continue
		}
		n, first := 1, &b.Rows[l.waiting[0]]
		for b.policy.Pipeline && n < len(l.waiting) && (b.policy.Atomic || samePlace(first, &b.Rows[l.waiting[n]])) && b.seqAt(l, n-1) < b.seqAt(l, n) {
			n++
		}
		wave, l.inWave = append(wave, l.waiting[:n]...), n
	}
	// A consumer that reads every key sees them roughly as they were written.
	slices.SortFunc(wave, func(i, j int) int { return cmp.Compare(b.Rows[i].Seq, b.Rows[j].Seq) })
	return wave
}

func (b *Batch) seqAt(l *line, n int) int64 { return b.Rows[l.waiting[n]].Seq }

// Record takes the results of a wave.
func (b *Batch) Record(wave []int, results []sinks.Result) {
	broken := map[*line]bool{}
	for n, i := range wave {
		l := b.lineOf[i]
		if l.inWave = 0; broken[l] {
			continue
		}
		verdict := b.policy.judge(&b.Rows[i], results[n])
		b.Verdicts[i] = verdict
		if verdict.Status != Sent {
			broken[l], b.troubled = true, true
		}
		switch {
		case verdict.Status == Sent, verdict.Status == Unconfirmed, verdict.Status == Dead && b.policy.SkipDead:
			l.waiting = l.waiting[1:]
			b.finish(l)
		case verdict.Status == Unchanged:
			if l.failed = true; b.cause == nil {
				b.undecided, b.cause = i, results[n].Err
			}
		default:
			for _, later := range l.waiting[1:] {
				// A lower seq committed late, and does not wait for this one.
				if b.Rows[later].Seq > b.Rows[i].Seq {
					b.Verdicts[later].Status = Held
				}
			}
			l.waiting, l.failed = nil, true
		}
	}
}

// Troubled reports whether a row has failed, or held rows are due to be freed.
// The batch should then be settled soon, and take no more rows.
func (b *Batch) Troubled() bool { return b.troubled }

// Undecided returns the first row whose outcome was unknown and why, or nil.
func (b *Batch) Undecided() (*Row, error) {
	if b.cause == nil {
		return nil, nil
	}
	return &b.Rows[b.undecided], b.cause
}

// Queued reports whether some key has a row that waits for an earlier one's wave.
func (b *Batch) Queued() bool {
	return slices.ContainsFunc(b.lines, func(l *line) bool { return len(l.waiting) > l.inWave })
}

// Unfinished returns the lanes that still have rows to publish, as a bit set.
func (b *Batch) Unfinished() (lanes uint32) {
	for _, l := range b.lines {
		if len(l.waiting) > 0 {
			lanes |= 1 << l.key.Lane
		}
	}
	return lanes
}

// Releases names the keys whose held rows should follow those just finished.
// Each gets back twice as many as it finished, so a key that has recovered
// soon runs at full speed, and one that fails again has little to hold anew.
func (b *Batch) Releases() []Release {
	var releases []Release
	for _, l := range b.lines {
		if l.held != 0 && !l.failed && l.finished > 0 && len(l.waiting) == 0 {
			releases = append(releases, Release{Key: l.key, Rows: min(2*l.finished, maxRelease)})
		}
	}
	return releases
}
