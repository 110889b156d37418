package admin

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	// TooLong is the wait that makes a destination behind, or stalled if nothing moves for as long.
	TooLong = time.Minute
	// growingAfter is the wait from which a backlog that grows is a problem.
	growingAfter = 10 * time.Second
	// QuietAfter is too soon to call a destination stalled, and too late to call it ok.
	QuietAfter = 5 * time.Second

	// Rows that leave no trace are watched for longestWatch, which outlasts the pauses of the lowest rate limit.
	shortestWatch, longestWatch = time.Second, 3 * time.Second
)

// Flow is how a destination's pending rows move. Commands and pages judge it alike.
type Flow struct {
	Oldest, Newest time.Duration // how long they have waited
	Still          time.Duration // since one last left
	Grown          bool          // there are more than a minute ago
}

// Stalled reports whether rows have waited long, and none has left meanwhile.
func (f Flow) Stalled() bool { return f.Oldest >= TooLong && f.Still >= TooLong }

// Quiet reports what may be the start of a stall.
func (f Flow) Quiet() bool { return f.Oldest >= QuietAfter && f.Still >= QuietAfter }

// Growing reports whether the backlog has been growing for a while.
func (f Flow) Growing() bool { return f.Grown && f.Oldest >= growingAfter && f.fed() }

// fed leaves out a burst, whose writer has finished.
func (f Flow) fed() bool { return f.Newest < f.Oldest/2 }

// Behind reports whether the backlog is old or growing.
func (f Flow) Behind() bool { return f.Oldest >= TooLong || f.Growing() }

// look is the pending rows at one time, with how many had come and gone since the first look.
type look struct {
	at         time.Time
	pending    int64
	came, left float64
}

// watch compares one destination's measures. That shows what is sent where retention keeps no sent rows.
type watch struct {
	looks []look // the last minute's, oldest first
	last  outboxdb.Pending
	moved time.Time
}

type watches struct {
	mu sync.Mutex
	of map[string]*watch
}

// watched is what the looks of up to a minute have shown.
type watched struct {
	span    time.Duration
	in, out float64 // a second
	grown   bool
	moved   time.Time
}

func (all *watches) add(destination string, now time.Time, p outboxdb.Pending) watched {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.of == nil {
		all.of = map[string]*watch{}
	}
	w := cmp.Or(all.of[destination], &watch{})
	all.of[destination] = w
	w.looks = slices.DeleteFunc(w.looks, func(l look) bool { return now.Sub(l.at) > time.Minute || l.at.After(now) })
	if len(w.looks) == 0 {
		w.looks, w.last = []look{{at: now, pending: p.N}}, p
		return watched{}
	}
	first, latest := w.looks[0], w.looks[len(w.looks)-1]
	came, left := p.Since(w.last)
	if left > 0 {
		w.moved = now
	}
	next := look{now, p.N, latest.came + came, latest.left + left}
	if now.Sub(latest.at) >= shortestWatch/2 { // which bounds them
		w.looks, w.last = append(w.looks, next), p
	}
	seen := watched{span: now.Sub(first.at), grown: p.N > first.pending, moved: w.moved}
	if seen.span >= shortestWatch {
		seen.in, seen.out = (next.came-first.came)/seen.span.Seconds(), (next.left-first.left)/seen.span.Seconds()
	}
	return seen
}

// judgeFlow goes by the retained rows, and by the watch where that has seen more.
func (s *Status) judgeFlow(m *outboxdb.Measure, seen watched) {
	s.Flow = Flow{
		Oldest: m.Pending.Oldest, Newest: m.Pending.Newest, Grown: s.InPerSecond > s.OutPerSecond,
		Still: min(s.At.Sub(s.LastSentAt), s.At.Sub(seen.moved)),
	}
	s.seenMoving = s.At.Sub(seen.moved) < QuietAfter
	untraced := s.At.Sub(s.LastSentAt) >= QuietAfter
	if seen.out > s.OutPerSecond && (untraced || !m.Retained) && s.Flow.Oldest >= shortestWatch {
		s.takeRates(m.Pending, seen)
	}
	if m.Pending.N == 0 || s.Paused != nil || !s.EverServed || s.At.Sub(seen.moved) < TooLong && seen.span >= shortestWatch {
		return
	}
	switch {
	case s.Relays == 0: // a pooler can hide its name
		s.unsure = !m.Retained && untraced && seen.span < shortestWatch
	case s.Flow.Oldest < shortestWatch:
	case m.Retained: // by an earlier setting, perhaps
		s.unsure = s.Flow.Quiet() && seen.span < shortestWatch
	case seen.span < longestWatch:
		s.unsure, s.Flow.Grown = true, false
		if s.Flow.Still >= TooLong {
			s.Flow.Still = 0
		}
	}
}

// takeRates goes by a watch. A short one can fall between two bursts, so the pending rows tell what comes in.
func (s *Status) takeRates(p outboxdb.Pending, seen watched) {
	s.OutPerSecond, s.RatesEstimated = seen.out, true
	if seen.span >= TooLong/2 {
		s.InPerSecond, s.Flow.Grown = seen.in, seen.grown
		return
	}
	if p.Oldest < TooLong && s.Flow.fed() {
		s.InPerSecond = max(s.InPerSecond, float64(p.N)/p.Oldest.Seconds())
	}
	s.Flow.Grown = s.InPerSecond > s.OutPerSecond
}

// Watch looks again, for a few seconds at most, at the destinations of which one
// look cannot tell whether they move. A page needs none, since it looks often.
func (o *Overview) Watch(ctx context.Context) error {
	for range longestWatch / shortestWatch {
		var unsure []*Status
		for i := range o.Destinations {
			if o.Destinations[i].unsure {
				unsure = append(unsure, &o.Destinations[i])
			}
		}
		if len(unsure) == 0 {
			break
		}
		if err := wait.For(ctx, shortestWatch); err != nil {
			return err
		}
		outboxes.Map(unsure, 2, func(s *Status) (_ struct{}) {
			ctx, cancel := context.WithTimeoutCause(ctx, slowAfter, errSlow)
			defer cancel()
			if again, err := s.admin.Status(ctx, s.Destination); err == nil {
				*s = again.Destinations[0]
			} else {
				s.unsure, s.Problems = false, append(s.Problems, Diagnose(s.Outbox, cmp.Or(context.Cause(ctx), err)).Problem)
			}
			return
		})
	}
	return ctx.Err()
}
