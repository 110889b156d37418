package mqtt

import (
	"context"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const patience = 2 * time.Minute

func TestMain(m *testing.M) { testenv.Main(m) }

func startBroker(t *testing.T, confLines ...string) *testenv.Mosquitto {
	server, err := testenv.StartMosquitto(t.Context(), confLines...)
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
