package sinkwrap

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/sinks"
)

var errDown = errors.New("down")

// slowSink takes a second over each call.
type slowSink struct {
	sinks.Sink
	calls atomic.Int64
}

func (s *slowSink) Ready(ctx context.Context) error {
	s.calls.Add(1)
	select {
	case <-time.After(time.Second):
		return errDown
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *slowSink) Publish(context.Context, []sinks.Message) []sinks.Result {
	s.calls.Add(1)
	time.Sleep(time.Second)
	return []sinks.Result{{Outcome: sinks.Confirmed}}
}

func (*slowSink) PipelinesKeys() bool { return true }

func TestPublishesTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner := &slowSink{}
		sink, batch := Share(inner), make([]sinks.Message, 1)
		assert.True(t, sink.(sinks.Pipeliner).PipelinesKeys())
		var calls sync.WaitGroup
		for range 500 {
			calls.Go(func() { assert.Equal(t, sinks.Confirmed, sink.Publish(t.Context(), batch)[0].Outcome) })
		}
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		late := sink.Publish(ctx, batch)[0]
		assert.Equal(t, sinks.Unknown, late.Outcome)
		assert.ErrorIs(t, late.Err, context.DeadlineExceeded)
		assert.EqualValues(t, sharedCalls, inner.calls.Load())
		calls.Wait()
	})
}

func TestOutboxesShareACheckUnlessItIsCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner := &slowSink{}
		sink := Share(inner)
		dropped, cancel := context.WithCancel(t.Context())
		var calls sync.WaitGroup
		calls.Go(func() { assert.ErrorIs(t, sink.Ready(dropped), context.Canceled) })
		synctest.Wait()
		for range 500 {
			calls.Go(func() { assert.ErrorIs(t, sink.Ready(t.Context()), errDown) })
		}
		synctest.Wait()
		cancel()
		calls.Wait()
		assert.EqualValues(t, 2, inner.calls.Load())
		assert.ErrorIs(t, sink.Ready(t.Context()), errDown)
		assert.EqualValues(t, 3, inner.calls.Load(), "an old verdict is not used")
	})
}
