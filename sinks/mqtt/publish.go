package mqtt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

// maxWindow bounds a call's messages in flight. The broker may allow fewer.
const maxWindow = 256

// recently is how long an acknowledgement shows that the broker works. It is
// short, since good messages lose attempts for that long when a broker goes bad.
const recently = 10 * time.Second

// flight is one message of a call. Its result is Unknown until it is answered.
type flight struct {
	*sinks.Message
	result  *sinks.Result
	strikes int // the connections that it broke alone
}

func (f flight) answered() bool { return f.result.Outcome != sinks.Unknown }

// Publish sends the batch and waits for the broker's answers.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	start := time.Now()
	results := make([]sinks.Result, len(batch))
	flights := make([]flight, len(batch))
	for i := range batch {
		flights[i] = flight{Message: &batch[i], result: &results[i]}
	}
	if rest := s.deliver(ctx, flights); rest.Err != nil {
		for i := range results {
			if results[i].Outcome == sinks.Unknown {
				results[i] = rest
			}
		}
	}
	refusal.Judge(results, func(i int) string { return batch[i].Topic })
	if last := s.acknowledged.Load(); last == nil || start.Sub(*last) >= recently {
		acquit(results)
	}
	return results
}

// hangUp is a lost connection for which the broker gave no telling reason.
type hangUp struct{ error }

func (e hangUp) Unwrap() error { return e.error }

// acquit takes back the charges for hang-ups, since the broker may do that on every publish.
func acquit(results []sinks.Result) {
	for i, r := range results {
		if cause, ok := errors.AsType[hangUp](r.Err); ok {
			results[i] = sinks.Result{Outcome: sinks.PushedBack, Err: fmt.Errorf("the broker hangs up, and has acknowledged nothing lately: %w", cause)}
		}
	}
}

// deliver sends in rounds, and returns the result for what it leaves unanswered.
// A broker that closes the connection over a message does not name it, and may
// do so after its answer. So the next round has one message on a new
// connection, and later rounds double.
func (s *Sink) deliver(ctx context.Context, todo []flight) sinks.Result {
	l, err := s.acquire(ctx)
	if err != nil {
		return sinks.Result{Err: err}
	}
	for window, losses := maxWindow, 0; len(todo) > 0; {
		round, rest, fatal := s.fatal.pick(todo, window)
		todo = rest
		alone := len(round) == 1 && !l.used
		l.used = true
		s.send(ctx, l, round)
		open := slices.DeleteFunc(slices.Clone(round), flight.answered)
		if len(open) == 0 {
			if fatal {
				s.fatal.remove(round[0].Topic)
			}
			window = min(2*window, maxWindow)
			continue
		}

		l.cut()
		s.idle.Empty((*link).Cut) // in an outage they are dead too, and may not know it yet
		lost, explained := loss(l.session.farewell.Load(), cmp.Or(ctx.Err(), open[0].result.Err))
		if ctx.Err() != nil || lost.Outcome == sinks.Unknown {
			return sinks.Result{Err: lost.Err}
		}
		// A message is blamed only if the broker takes a new connection; otherwise this is an outage.
		if l, err = s.acquire(ctx); err != nil {
			return sinks.Result{Err: fmt.Errorf("%w; %w", lost.Err, err)}
		}
		if f := &open[0]; alone {
			if f.strikes++; explained || f.AtMostOnce {
				*f.result = lost
			} else if fatal || f.strikes == refusal.Strikes {
				*f.result = refusal.OfBreaker(hangUp{lost.Err})
			}
			if f.answered() && f.result.Outcome != sinks.PushedBack {
				s.fatal.add(f.Topic)
			}
		}
		if losses++; losses == refusal.MaxLosses {
			s.idle.Put(l)
			return refusal.Postponed(lost.Err)
		}
		window = 1
		todo = append(slices.DeleteFunc(open, func(f flight) bool { return f.answered() || f.AtMostOnce }), todo...)
	}
	s.idle.Put(l)
	return sinks.Result{}
}

func (s *Sink) send(ctx context.Context, l *link, round []flight) {
	defer context.AfterFunc(ctx, l.cut)()
	var wg sync.WaitGroup
	for _, f := range round {
		wg.Go(func() { *f.result = s.sendOne(l, f.Message) })
	}
	wg.Wait()
}

func (s *Sink) sendOne(l *link, m *sinks.Message) sinks.Result {
	packet := packetOf(m, byte(s.cfg.QoS))
	if err := check(packet, l.maxPacket); err != nil {
		return sinks.Result{Outcome: sinks.Invalid, Err: err}
	}
	answer, err := l.client.Publish(l.life, packet)
	if answer == nil {
		return sinks.Result{Err: fmt.Errorf("the connection to the MQTT broker ended: %w", err)}
	}
	s.acknowledged.Store(new(time.Now()))
	if answer.ReasonCode == success || answer.ReasonCode == noSubscribers && matchesAny(s.cfg.AllowUnrouted, m.Topic) {
		return sinks.Result{Outcome: sinks.Confirmed}
	}
	return rejection(answer.ReasonCode, answer.Properties.ReasonString)
}
