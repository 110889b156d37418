package mqtt

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// maxWindow bounds a call's messages in flight. The broker may allow fewer.
	maxWindow = 256
	// maxLosses bounds the connections that one call may lose.
	maxLosses = 16
)

// flight is one message of a call. Its result is Unknown until it is answered.
type flight struct {
	*sinks.Message
	result *sinks.Result
}

func (f flight) answered() bool { return f.result.Outcome != sinks.Unknown }

// Publish sends the batch and waits for the broker's answers.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	results := make([]sinks.Result, len(batch))
	flights := make([]flight, len(batch))
	for i := range batch {
		flights[i] = flight{&batch[i], &results[i]}
	}
	if err := s.deliver(ctx, flights); err != nil {
		for i := range results {
			if results[i].Outcome == sinks.Unknown {
				results[i].Err = err
			}
		}
	}
	return results
}

// deliver sends in rounds. A broker that closes the connection over a message
// does not name it, and may do so after its answer. So the next round has one
// message on a new connection, and later rounds double.
func (s *Sink) deliver(ctx context.Context, todo []flight) error {
	l, err := s.acquire(ctx)
	if err != nil {
		return err
	}
	for window, losses := maxWindow, 0; len(todo) > 0; {
		round := todo[:min(window, len(todo))]
		todo = todo[len(round):]
		alone := len(round) == 1 && !l.used
		l.used = true
		s.send(ctx, l, round)
		open := slices.DeleteFunc(slices.Clone(round), flight.answered)
		if len(open) == 0 {
			window = min(2*window, maxWindow)
			continue
		}

		l.cut()
		s.idle.Empty((*link).Cut) // in an outage they are dead too, and may not know it yet
		loss := l.loss(cmp.Or(ctx.Err(), open[0].result.Err))
		if losses++; losses == maxLosses || ctx.Err() != nil || loss.Outcome == sinks.Unknown {
			return loss.Err
		}
		// A message is blamed only if the broker takes a new connection; otherwise this is an outage.
		if l, err = s.acquire(ctx); err != nil {
			return fmt.Errorf("%w; %w", loss.Err, err)
		}
		if alone {
			*round[0].result = loss
			continue
		}
		window = 1
		todo = append(slices.DeleteFunc(open, func(f flight) bool { return f.AtMostOnce }), todo...)
	}
	s.idle.Put(l)
	return nil
}

// loss is the result for a message that was the only one on a link that ended.
func (l *link) loss(cause error) sinks.Result {
	farewell := l.session.farewell.Load()
	if farewell == nil {
		// The network may be at fault, so no attempt is charged.
		return sinks.Result{Outcome: sinks.PushedBack, Err: fmt.Errorf("no answer from the MQTT broker: %w", cause)}
	}
	var words string
	if farewell.Properties != nil {
		words = farewell.Properties.ReasonString
	}
	return failure(farewell.ReasonCode, words)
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
	switch answer, err := l.client.Publish(l.life, packet); {
	case answer == nil:
		return sinks.Result{Err: fmt.Errorf("the connection to the MQTT broker ended: %w", err)}
	case answer.ReasonCode == success, answer.ReasonCode == noSubscribers && matchesAny(s.cfg.AllowUnrouted, m.Topic):
		return sinks.Result{Outcome: sinks.Confirmed}
	default:
		return failure(answer.ReasonCode, answer.Properties.ReasonString)
	}
}
