package sinkwrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// sharedCalls is how many publishes a shared sink has under way. One outbox
// with the default workers can take half, so its stuck queue leaves room for others.
const sharedCalls = 64

// Share readies a sink for any number of outboxes. Sinks take a connection for
// each call, and may dial for each Ready, so it bounds the former and merges the latter.
func Share(sink sinks.Sink) sinks.Sink {
	turns := make(chan struct{}, sharedCalls)
	return Around(&shared{forwarder: forwarder{sink}, checking: make(chan struct{}, 1)}, func(ctx context.Context, batch []sinks.Message, publish Publish) []sinks.Result {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
			return publish(ctx, batch)
		case <-ctx.Done():
			err := fmt.Errorf("the broker has yet to answer %d other batches: %w", sharedCalls, ctx.Err())
			return slices.Repeat([]sinks.Result{{Err: err}}, len(batch))
		}
	})
}

type shared struct {
	forwarder
	checking chan struct{}
	verdict  atomic.Pointer[error] // a new pointer for each check
}

// Ready takes the verdict of a check that ends while it waits.
func (s *shared) Ready(ctx context.Context) error {
	before := s.verdict.Load()
	select {
	case s.checking <- struct{}{}:
		defer func() { <-s.checking }()
	case <-ctx.Done():
		return fmt.Errorf("no answer from the broker: %w", ctx.Err())
	}
	if latest := s.verdict.Load(); latest != before {
		return *latest
	}
	err := s.Sink.Ready(ctx)
	if !errors.Is(ctx.Err(), context.Canceled) { // which says nothing of the broker
		s.verdict.Store(&err)
	}
	return err
}
