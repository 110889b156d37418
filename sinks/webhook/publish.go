package webhook

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

// Publish posts the messages side by side. It starts no request that would
// have too little time, and returns before the context's deadline.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life, func() { cancel(errClosed) })()
	if s.life.Err() != nil {
		cancel(errClosed)
	}
	began, budget := time.Now(), time.Hour
	if deadline, ok := ctx.Deadline(); ok {
		budget = deadline.Sub(began)
	}
	endBy := began.Add(budget - budget/20)
	startBy := endBy.Add(-min(s.cfg.Timeout, budget/5*4))

	answers := make([]answer, len(batch))
	var requests sync.WaitGroup
	for i := range batch {
		m := &batch[i]
		if header, err := headersOf(m); err != nil {
			answers[i] = answer{kind: invalid, err: err}
		} else if err := s.gate.enter(ctx, startBy, m.AtMostOnce); err != nil {
			answers[i] = answer{kind: unsent, err: fmt.Errorf("not sent yet: %w", err)}
		} else {
			requests.Go(func() {
				answers[i] = s.post(ctx, m, header, min(s.cfg.Timeout, time.Until(endBy)))
				s.history.note(m.ID, answers[i])
				s.gate.leave(answers[i])
			})
		}
	}
	requests.Wait()

	results := make([]sinks.Result, len(batch))
	var outage error
	for i, a := range answers {
		results[i] = sinks.Result{Outcome: s.judge(batch[i].ID, a.kind, began), Err: a.err}
		if results[i].Outcome == sinks.Unknown {
			outage = a.err
		}
	}
	if outage == nil {
		outage = context.Cause(ctx)
	}
	for i, a := range answers {
		if a.kind == unsent && outage != nil {
			results[i] = sinks.Result{Outcome: sinks.Unknown, Err: fmt.Errorf("not sent yet: %w", outage)}
		}
	}
	return results
}

// judge pushes back what may be one message's trouble and cannot be charged to
// it. Left unknown, it would come first again and hold up other keys.
func (s *Sink) judge(id string, k kind, began time.Time) sinks.Outcome {
	switch k {
	case accepted:
		return sinks.Confirmed
	case rejected:
		return sinks.Refused
	case invalid:
		return sinks.Invalid
	case busy, unsent:
		return sinks.PushedBack
	case interrupted:
		return sinks.Unknown
	}
	suspect, singledOut := s.history.accuse(id, began)
	// An overloaded endpoint lets some messages through while others time out, by chance.
	breaks := suspect.strikes >= refusal.Strikes && (k == hungUp || k == timedOut && suspect.alone)
	switch {
	case singledOut && (k == failed || breaks):
		return sinks.Refused
	case singledOut, k == failed, k != misdirected && suspect.tries > 1:
		return sinks.PushedBack
	default:
		return sinks.Unknown
	}
}
