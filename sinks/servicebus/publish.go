package servicebus

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

const (
	maxInFlight = 128
	// callTimeout bounds a call whose context does not.
	callTimeout = time.Hour
)

// Publish sends each message by itself, many at once. A Service Bus batch has
// one result for all, and on a partitioned entity cannot mix sessions.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	l, err := s.acquire(ctx)
	if err != nil {
		return slices.Repeat([]sinks.Result{{Err: err}}, len(batch))
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	defer context.AfterFunc(l.life, cancel)()
	stop := context.AfterFunc(ctx, l.cut)
	results := s.send(ctx, l, batch)
	stop()

	if slices.ContainsFunc(results, func(r sinks.Result) bool { return r.Outcome == sinks.Unknown }) {
		l.Cut()
		s.idle.Empty((*link).Cut) // in an outage they are dead too, and may not know it yet
	} else if len(l.senders) > maxSenders {
		l.Cut()
	}
	s.idle.Put(l)
	return results
}

func (s *Sink) send(ctx context.Context, l *link, batch []sinks.Message) []sinks.Result {
	type attachment struct {
		sender *azservicebus.Sender
		err    error
	}
	entityOf := func(m *sinks.Message) string { return cmp.Or(s.cfg.Entity, m.Topic) }
	attached := map[string]attachment{}
	for i := range batch {
		entity := entityOf(&batch[i])
		if _, tried := attached[entity]; !tried {
			sender, err := l.sender(ctx, entity)
			attached[entity] = attachment{sender, err}
		}
	}

	l.sealed.Store(slices.ContainsFunc(batch, func(m sinks.Message) bool { return m.AtMostOnce }))
	l.ended.Store(false)
	results := make([]sinks.Result, len(batch))
	var sending errgroup.Group
	sending.SetLimit(maxInFlight)
	for i := range batch {
		m := &batch[i]
		sending.Go(func() error {
			to := attached[entityOf(m)]
			message, err := messageOf(m, s.cfg.Entity != "")
			if err = cmp.Or(err, to.err); err == nil {
				err = to.sender.SendMessage(ctx, message, nil)
			}
			results[i] = s.resultOf(entityOf(m), m, err)
			return nil
		})
	}
	_ = sending.Wait()
	l.sealed.Store(false)
	if !l.ended.Load() {
		refusal.Judge(results, func(i int) string { return entityOf(&batch[i]) })
	}

	// With retries off, the SDK would keep a sender that has been detached.
	for i, r := range results {
		if r.Outcome == sinks.Refused || r.Outcome == sinks.PushedBack {
			l.forget(ctx, entityOf(&batch[i]))
		}
	}
	return results
}
