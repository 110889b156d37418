// Package retry decides when a message is tried again and when it is parked,
// for the inbox in Postgres and the one in Redis.
package retry

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// The reasons to park a message, as operators see them.
const (
	Failed   = "failed"
	Crashed  = "crashed"
	Waiting  = "waiting"
	NoID     = "no_id"
	Corrupt  = "corrupt"
	Conflict = "conflict"
	TooOld   = "too_old"
)

// Refusal says why a message cannot have its effect now.
type Refusal struct {
	Reason    string
	Err       error
	Permanent bool // the handler failed, and says that another attempt is pointless
	Free      bool // the handler failed through no fault of the message, so no attempt is counted
}

// MaxFree is how many of a message's failures can be Free.
const MaxFree = 20

// FreeWait is the wait after a Free failure.
var FreeWait = Backoff{Min: 10 * time.Millisecond, Max: 500 * time.Millisecond}

// ErrCrashed explains the reason Crashed.
var ErrCrashed = errors.New("the process ended each time that the handler ran this message")

// Backoff is a wait that doubles from Min up to Max, with jitter.
type Backoff struct{ Min, Max time.Duration }

// After returns the wait after the nth failure in a row.
func (b Backoff) After(n int) time.Duration { return rules.Backoff(n, b.Min, b.Max, rand.Float64()) }

// Loop retries a failing handler a few times, and a failing store without end.
type Loop struct {
	MaxAttempts     int
	Handler, Outage Backoff
	Log             *slog.Logger
	Warning         string       // logged during an outage, at most every 30 seconds
	WarnedAt        atomic.Int64 // in Unix seconds
}

// Run calls attempt until the message has had its effect (a nil refusal) or has
// to be parked. An error from attempt is the store's, and costs no attempt, so
// Run itself fails only when ctx ends.
func (l *Loop) Run(ctx context.Context, attempt func() (*Refusal, error)) (_ *Refusal, attempts int, _ error) {
	for outages, free := 0, 0; ctx.Err() == nil; {
		refusal, err := attempt()
		switch {
		case err != nil:
			outages++
			l.Pause(ctx, outages, err)
			continue
		case refusal == nil || refusal.Reason != Failed:
			return refusal, attempts, nil
		case refusal.Free && !refusal.Permanent && free < MaxFree:
			free++
			_ = wait.For(ctx, FreeWait.After(free))
			continue
		}
		if attempts++; attempts >= l.MaxAttempts || refusal.Permanent {
			return refusal, attempts, nil
		}
		_ = wait.For(ctx, l.Handler.After(attempts))
	}
	return nil, attempts, ctx.Err()
}

// Persist repeats a call of the store until it succeeds or ctx ends. It calls at least once.
func (l *Loop) Persist(ctx context.Context, call func() error) error {
	for n := 1; ; n++ {
		err := call()
		if err == nil {
			return nil
		}
		if l.Pause(ctx, n, err); ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

// Pause waits for the store for the nth time in a row, and warns of err if there is one.
func (l *Loop) Pause(ctx context.Context, n int, err error) {
	now, last := time.Now().Unix(), l.WarnedAt.Load()
	if err != nil && ctx.Err() == nil && now-last >= 30 && l.WarnedAt.CompareAndSwap(last, now) {
		l.Log.Warn(l.Warning, "error", err)
	}
	_ = wait.For(ctx, l.Outage.After(n))
}
