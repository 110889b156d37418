package sinktest

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// patience bounds every wait for something that must happen.
	patience = 60 * time.Second
	// briefly is how long a call gets when it cannot succeed.
	briefly = 500 * time.Millisecond
	pause   = 20 * time.Millisecond
)

// session is one test's sink and all that has arrived from it.
type session struct {
	Fixture
	t       *testing.T
	harness Harness
	copies  map[string][]sinks.Message // by id
	order   []string                   // ids, by first arrival
}

func newSession(t *testing.T, h Harness) *session {
	s := &session{Fixture: h.New(t), t: t, harness: h, copies: map[string][]sinks.Message{}}
	t.Cleanup(func() { _ = s.Sink.Close() })
	return s
}

// messages returns n good messages, each with a key of its own.
func (s *session) messages(n int) []sinks.Message {
	batch := make([]sinks.Message, n)
	for i := range batch {
		id := uuid.NewString()
		batch[i] = sinks.Message{
			ID: id, Topic: s.Topic, Key: "key-" + id, HasKey: true,
			Body: fmt.Appendf(nil, `{"n":%d}`, i), CreatedAt: time.Now(),
			Headers: []sinks.Header{{Name: sinks.HeaderSeq, Value: fmt.Sprint(i)}},
		}
	}
	return batch
}

// start calls Publish in the background. The function that it returns waits
// for the results and checks what must hold for every call.
func (s *session) start(ctx context.Context, batch []sinks.Message) func() []sinks.Result {
	before := slices.Clone(batch)
	for i, m := range batch {
		before[i].Body, before[i].Headers = bytes.Clone(m.Body), slices.Clone(m.Headers)
	}
	done := make(chan []sinks.Result, 1)
	go func() { done <- s.Sink.Publish(ctx, batch) }()

	return func() []sinks.Result {
		s.t.Helper()
		results := await(s.t, "Publish", done)
		require.Len(s.t, results, len(batch))
		require.True(s.t, assert.ObjectsAreEqual(before, batch), "Publish modified the batch")
		for i, r := range results {
			require.Equal(s.t, r.Outcome == sinks.Confirmed, r.Err == nil,
				"message %d is %s with error %v", i, r.Outcome, r.Err)
		}
		return results
	}
}

func (s *session) publish(timeout time.Duration, batch []sinks.Message) []sinks.Result {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), timeout)
	defer cancel()
	return s.start(ctx, batch)()
}

func (s *session) ready(timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(s.t.Context(), timeout)
	defer cancel()
	return s.call("Ready", func() error { return s.Sink.Ready(ctx) })
}

// call fails the test, instead of hanging it, when f does not return.
func (s *session) call(name string, f func() error) error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return await(s.t, name, done)
}

func await[T any](t *testing.T, name string, done <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-done:
	case <-time.After(patience + 10*time.Second):
		require.FailNow(t, name+" did not return")
	}
	return value
}

// deliver publishes on a healthy link and checks the batch at the broker.
func (s *session) deliver(batch []sinks.Message) {
	s.t.Helper()
	require.NoError(s.t, s.ready(patience))
	s.requireAll(sinks.Confirmed, s.publish(patience, batch))
	s.requireArrived(batch)
}

// redeliver sends what was not confirmed again, as the relay would after an
// outage, and checks the whole batch at the broker.
func (s *session) redeliver(batch []sinks.Message, results []sinks.Result) {
	s.t.Helper()
	left := batch
	for deadline := time.Now().Add(patience); ; time.Sleep(pause) {
		var again []sinks.Message
		for i, r := range results {
			require.NotContains(s.t, []sinks.Outcome{sinks.Refused, sinks.Invalid}, r.Outcome,
				"an outage was charged to a message: %v", r.Err)
			if r.Outcome != sinks.Confirmed {
				again = append(again, left[i])
			}
		}
		if left = again; len(left) == 0 {
			break
		}
		require.True(s.t, time.Now().Before(deadline), "the sink did not recover: %v", results[0].Err)
		results = make([]sinks.Result, len(left))
		if s.ready(patience) == nil {
			results = s.publish(patience, left)
		}
	}
	s.requireArrived(batch)
}

func (s *session) requireAll(want sinks.Outcome, results []sinks.Result) {
	s.t.Helper()
	for i, r := range results {
		require.Equal(s.t, want.String(), r.Outcome.String(), "message %d: %v", i, r.Err)
	}
}

// requireArrived waits for each message and compares every copy of it.
func (s *session) requireArrived(batch []sinks.Message) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	for i, want := range batch {
		for len(s.copies[want.ID]) == 0 {
			require.NoError(s.t, ctx.Err(), "message %d did not arrive", i)
			s.receive(ctx)
		}
	}
	for _, want := range batch {
		for _, got := range s.copies[want.ID] {
			s.requireSame(want, got)
		}
	}
}

func (s *session) receive(ctx context.Context) {
	arrived, err := s.Receive(ctx)
	if ctx.Err() == nil {
		require.NoError(s.t, err)
	}
	if len(arrived) == 0 {
		time.Sleep(pause)
	}
	for _, m := range arrived {
		if len(s.copies[m.ID]) == 0 {
			s.order = append(s.order, m.ID)
		}
		s.copies[m.ID] = append(s.copies[m.ID], m)
	}
}

func (s *session) requireSame(want, got sinks.Message) {
	t := s.t
	t.Helper()
	require.True(t, bytes.Equal(want.Body, got.Body), "sent %.80q, got %.80q", want.Body, got.Body)
	if s.harness.Tombstones {
		require.Equal(t, want.Body == nil, got.Body == nil, "a tombstone and an empty body were confused")
	}
	require.Equal(t, want.Topic, got.Topic)
	require.Equal(t, want.HasKey, got.HasKey, "an empty key and no key were confused")
	require.Equal(t, want.Key, got.Key)
	require.Equal(t, want.Type, got.Type)
	require.Equal(t, want.ContentType, got.ContentType)
	require.ElementsMatch(t, want.Headers, got.Headers)
}
