package webhook

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Without a rest, a backlog would reach a failing endpoint at full speed.
const failuresBeforeRest, rest = 100, time.Second

var errNoTurn = errors.New("the webhook is too slow with other messages for this one to finish in time")

// gate decides when a request may start, for all calls together.
type gate struct {
	most int

	mu      sync.Mutex
	changed chan struct{} // closed and replaced when a request ends
	running int
	// An endpoint that queues requests would let them all time out, so the
	// limit halves when that begins, and grows back with each success.
	limit    float64
	halved   time.Time
	sluggish bool // the last success was slow

	failures int // in a row
	resumes  time.Time
	reason   error // for the pause
}

func newGate(most int) *gate {
	return &gate{most: most, limit: float64(most), changed: make(chan struct{})}
}

// paused returns the reason for a pause that is not over.
func (g *gate) paused() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if time.Now().Before(g.resumes) {
		return g.reason
	}
	return nil
}

// enter waits for a turn until startBy. A request that insists, because its
// message has no other try, also waits out a pause, and then starts in any case.
func (g *gate) enter(ctx context.Context, startBy time.Time, insists bool) error {
	for ctx.Err() == nil {
		g.mu.Lock()
		left, pause, reason, changed := time.Until(startBy), time.Until(g.resumes), g.reason, g.changed
		enters := left > 0 && pause <= 0 && g.running < int(g.limit) || left <= 0 && insists
		if enters {
			g.running++
		}
		g.mu.Unlock()
		switch {
		case enters:
			return nil
		case pause > 0 && !insists:
			return reason
		case left <= 0:
			return errNoTurn
		case pause > 0:
			left = min(left, pause)
		}
		select {
		case <-changed:
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// leave ends a turn, and learns from its answer.
func (g *gate) leave(a answer) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running--
	close(g.changed)
	g.changed = make(chan struct{})

	switch a.kind {
	case accepted:
		step := 1.0
		if a.slow {
			step /= g.limit
		}
		g.limit, g.sluggish, g.failures = min(g.limit+step, float64(g.most)), a.slow, 0
	case timedOut:
		// Beside quick successes it is the message that hangs, and fewer turns would only starve others.
		if g.sluggish && a.began.After(g.halved) {
			g.limit, g.halved = max(1, min(g.limit, float64(g.running+1))/2), time.Now()
		}
	case busy, failed:
		if g.failures++; a.pause > 0 {
			g.pause(a.pause, "as Retry-After asks", a.err)
		} else if g.failures >= failuresBeforeRest {
			g.pause(rest, fmt.Sprint("after ", failuresBeforeRest, " failures in a row"), a.err)
		}
	}
}

func (g *gate) pause(length time.Duration, why string, cause error) {
	if until := time.Now().Add(length); until.After(g.resumes) {
		g.resumes, g.failures = until, 0
		g.reason = blocked{fmt.Errorf("pausing for %s, %s: %w", length.Round(time.Millisecond), why, cause)}
	}
}

// blocked is sinks.ErrBlocked in other words, since there is no broker.
type blocked struct{ error }

func (blocked) Unwrap() error { return sinks.ErrBlocked }
