package nats

import (
	"context"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/natstest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const patience = 2 * time.Minute

func TestMain(m *testing.M) { testenv.Main(m) }

func startServer(t *testing.T, confLines ...string) *testenv.NATS {
	server, err := testenv.StartNATS(t.Context(), confLines...)
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

func open(t *testing.T, cfg Config) *Sink {
	s, err := New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

// onShared returns a sink and an ordinary client of the shared server.
func onShared(t *testing.T) (*Sink, jetstream.JetStream) {
	url := testenv.SharedNATS(t).URL()
	return open(t, Config{URL: url}), natstest.Connect(t, url)
}

func as(login Login) func() (Login, error) { return func() (Login, error) { return login, nil } }

func message(topic string) sinks.Message {
	return sinks.Message{ID: uuid.NewString(), Topic: topic, Body: []byte("body")}
}

func publish(t *testing.T, s sinks.Sink, batch ...sinks.Message) []sinks.Result {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	return s.Publish(ctx, batch)
}

func requireResult(t *testing.T, got sinks.Result, want sinks.Outcome, reason string) {
	t.Helper()
	require.Equal(t, want.String(), got.Outcome.String(), "%v", got.Err)
	if want != sinks.Confirmed {
		require.ErrorContains(t, got.Err, reason)
	}
}

func requireSent(t *testing.T, s sinks.Sink, m sinks.Message) {
	t.Helper()
	requireResult(t, publish(t, s, m)[0], sinks.Confirmed, "")
}

func requireNoRoute(t *testing.T, got sinks.Result, reason string) {
	t.Helper()
	requireResult(t, got, sinks.Refused, reason)
	require.ErrorIs(t, got.Err, sinks.ErrNoRoute)
}

// stored returns the ids that a stream has taken since the last call.
func stored(t *testing.T, stream *natstest.Stream) (ids []string) {
	messages, err := stream.Drain(t.Context())
	require.NoError(t, err)
	for _, m := range messages {
		ids = append(ids, m.ID)
	}
	return ids
}
