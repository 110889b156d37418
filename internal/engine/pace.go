package engine

import "time"

// burstTime is how much unused allowance a rate limit saves up.
const burstTime = 200 * time.Millisecond

// pace keeps to a rate limit. A worker reserves its whole batch before it claims,
// so that it never waits with lanes locked, and gives back what it did not send.
type pace struct {
	perSecond int       // zero for no limit
	free      time.Time // when all that was reserved is paid for
}

// rows makes batches small enough that several fit in a burst.
func (p *pace) rows(most int) int {
	if p.perSecond == 0 {
		return most
	}
	return min(most, max(1, p.perSecond/20))
}

// wait is the time until another worker may start.
func (p *pace) wait() time.Duration { return max(0, time.Until(p.free)) }

// reserve takes n messages from the allowance, or gives them back if negative.
func (p *pace) reserve(n int) {
	if p.perSecond == 0 {
		return
	}
	if earliest := time.Now().Add(-burstTime); p.free.Before(earliest) {
		p.free = earliest
	}
	p.free = p.free.Add(time.Duration(n) * time.Second / time.Duration(p.perSecond))
}
