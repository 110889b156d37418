package sqs

import (
	"context"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/sqstest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func open(t *testing.T, endpoint, queue string) *Sink {
	s, err := New(Config{AWS: sqstest.Account(endpoint), Queue: queue})
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func message(topic string) sinks.Message {
	return sinks.Message{ID: uuid.NewString(), Topic: topic, Body: []byte("body")}
}

func publish(t *testing.T, s *Sink, batch ...sinks.Message) (outcomes []string) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	for _, r := range s.Publish(ctx, batch) {
		require.Equal(t, r.Outcome == sinks.Confirmed, r.Err == nil)
		if r.Err != nil {
			t.Log(r.Err)
		}
		outcomes = append(outcomes, r.Outcome.String())
	}
	return outcomes
}
