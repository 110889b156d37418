package rules

import (
	"cmp"
	"slices"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// maxRelease bounds how many held rows of one key a claim sets free.
const maxRelease = 1000

// Batch takes one claim's rows through waves of publishing. The rows of a wave
// can all be unconfirmed at once without risk to any key's order.
type Batch struct {
	Rows     []Row
	Verdicts []Verdict // by the index of Rows

	policy Policy
	lines  []*line
	lineOf []*line
}

// line is one key's rows in order, or a single row without a key.
type line struct {
	key      Key
	waiting  []int // not yet judged
	finished int
	hasHeld  bool
	failed   bool // a row failed in this batch, and the rest stay behind it
}

// NewBatch sorts the rows by seq, expires those past their time, and holds
// those behind a stuck row of their key.
func NewBatch(policy Policy, rows []Row, stuck map[Key]Stuck) *Batch {
	slices.SortFunc(rows, func(a, b Row) int { return cmp.Compare(a.Seq, b.Seq) })
	b := &Batch{
		Rows:     rows,
		Verdicts: make([]Verdict, len(rows)),
		policy:   policy,
		lines:    make([]*line, 0, len(rows)),
		lineOf:   make([]*line, len(rows)),
	}
	byKey := make(map[Key]*line, len(rows))
	for i := range rows {
		row := &rows[i]
		key := Key{Lane: row.Lane, Name: row.Key}
		var ahead Stuck
		var l *line
		if row.HasKey {
			ahead, l = stuck[key], byKey[key]
		}
		if l == nil {
			l = &line{key: key, hasHeld: ahead.Held != 0}
			b.lines = append(b.lines, l)
			if row.HasKey {
				byKey[key] = l
			}
		}
		b.lineOf[i] = l

		held := policy.holds(ahead, row.Seq)
		switch {
		case row.Expired:
			b.Verdicts[i].Status = Expired
			if !held {
				l.finished++
			}
		case held:
			b.Verdicts[i].Status = Held
			l.hasHeld = true
		default:
			l.waiting = append(l.waiting, i)
		}
	}
	return b
}

// Wave returns the indexes of the rows to publish next, or none at the end.
// Record all their results, in that order, before asking for another.
func (b *Batch) Wave() []int {
	wave := make([]int, 0, len(b.lines))
	for _, l := range b.lines {
		if l.failed || len(l.waiting) == 0 {
			continue
		}
		n, topic := 1, b.Rows[l.waiting[0]].Topic
		for b.policy.Pipeline && n < len(l.waiting) && b.Rows[l.waiting[n]].Topic == topic {
			n++
		}
		wave = append(wave, l.waiting[:n]...)
	}
	// A consumer that reads every key sees them roughly as they were written.
	slices.Sort(wave)
	return wave
}

// Record takes the results of a wave.
func (b *Batch) Record(wave []int, results []sinks.Result) {
	broken := map[*line]bool{}
	for n, i := range wave {
		l := b.lineOf[i]
		if broken[l] {
			continue
		}
		verdict := b.policy.judge(&b.Rows[i], results[n])
		b.Verdicts[i] = verdict
		if verdict.Status != Sent {
			broken[l] = true
		}
		switch {
		case verdict.Status == Sent, verdict.Status == Unconfirmed, verdict.Status == Dead && b.policy.SkipDead:
			l.waiting = l.waiting[1:]
			l.finished++
		case verdict.Status == Unchanged:
			l.failed = true
		default:
			for _, later := range l.waiting[1:] {
				b.Verdicts[later].Status = Held
			}
			l.waiting, l.failed = nil, true
		}
	}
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
		if l.hasHeld && !l.failed && l.finished > 0 && len(l.waiting) == 0 {
			releases = append(releases, Release{Key: l.key, Rows: min(2*l.finished, maxRelease)})
		}
	}
	return releases
}
