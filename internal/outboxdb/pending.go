package outboxdb

import (
	"time"

	"github.com/jackc/pgx/v5"
)

// Pending describes the rows that could be sent now.
type Pending struct {
	Count
	Oldest, Newest time.Duration // how long they have waited
	lanes          [Lanes]stretch
}

// stretch is one lane's pending rows: n of them, from one seq to another.
type stretch struct{ first, last, n int64 }

// within estimates how many of them lie in a number of seqs at one end. The end itself is one.
func (s stretch) within(seqs int64) float64 {
	if seqs <= 0 {
		return 0
	}
	return min(float64(s.n), max(1, float64(seqs)*float64(s.n-1)/float64(max(1, s.last-s.first))))
}

// Since estimates how many rows have come and left since an earlier measure.
// It misses those that did both.
func (p Pending) Since(before Pending) (came, left float64) {
	for lane, now := range p.lanes {
		if was := before.lanes[lane]; now.n == 0 || was.n == 0 {
			came, left = came+float64(now.n), left+float64(was.n)
		} else if now.last == was.last && !p.Estimated && !before.Estimated {
			left += float64(max(0, was.n-now.n))
		} else {
			came, left = came+now.within(now.last-was.last), left+was.within(now.first-was.first)
		}
	}
	return came, left
}

var pendingSQL = statement("pending")

// queue counts up to sample rows in each lane, from its floor, and estimates the rest.
func (p *Pending) queue(b *pgx.Batch, destination string, floors [Lanes]Floor, sample int) {
	var (
		lane           int
		s              stretch
		estimated      bool
		oldest, newest time.Duration
	)
	lanes, seqs, _ := columns(floors[:])
	eachRow(b.Queue(pendingSQL, destination, lanes, seqs, sample), []any{&lane, &s.first, &s.last, &s.n, &estimated, &oldest, &newest}, func() {
		if p.N == 0 || newest < p.Newest {
			p.Newest = newest
		}
		p.lanes[lane], p.N, p.Estimated, p.Oldest = s, p.N+s.n, p.Estimated || estimated, max(p.Oldest, oldest)
	})
}
