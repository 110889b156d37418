package redis_test

import (
	"context"
	"log/slog"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	goredis "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/redis"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) {
	if addr := os.Getenv(doomedVariable); addr != "" {
		runDoomedConsumer(addr)
		return
	}
	testenv.Main(m)
}

var quiet = slog.New(slog.DiscardHandler)

func connect(t *testing.T, addr string) *goredis.Client {
	client := goredis.NewClient(&goredis.Options{Addr: addr})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func ownRedis(t *testing.T, confLines ...string) *testenv.Redis {
	server, err := testenv.StartRedis(t.Context(), confLines...)
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func message(id, body string) inbox.Message { return inbox.Message{ID: id, Body: []byte(body)} }

// consumer is a stand-alone inbox that counts its handler's runs.
type consumer struct {
	*redis.Inbox
	t        *testing.T
	runs     atomic.Int32
	registry *prometheus.Registry
}

func newConsumer(t *testing.T, client goredis.UniversalClient, config redis.Config, handler redis.Handler) *consumer {
	return counted(t, config, handler, func(config redis.Config, handler redis.Handler) (*redis.Inbox, error) {
		return redis.New(client, config, handler)
	})
}

func counted(t *testing.T, config redis.Config, handler redis.Handler, build func(redis.Config, redis.Handler) (*redis.Inbox, error)) *consumer {
	c := &consumer{t: t, registry: prometheus.NewRegistry()}
	config.Consumer, config.RetryMin, config.Logger, config.Metrics = t.Name(), time.Millisecond, quiet, c.registry
	var err error
	c.Inbox, err = build(config, func(ctx context.Context, m inbox.Message) error {
		if c.runs.Add(1); handler == nil {
			return nil
		}
		return handler(ctx, m)
	})
	require.NoError(t, err)
	return c
}

func (c *consumer) process(messages ...inbox.Message) {
	c.t.Helper()
	for _, m := range messages {
		require.NoError(c.t, c.Process(patient(c.t), m))
	}
}

func (c *consumer) start(m inbox.Message) <-chan error {
	result, ctx := make(chan error, 1), patient(c.t)
	go func() { result <- c.Process(ctx, m) }()
	return result
}

func (c *consumer) parked() map[string]redis.Parked {
	byReason := map[string]redis.Parked{}
	for p, err := range c.Parked(c.t.Context()) {
		require.NoError(c.t, err)
		require.NotContains(c.t, byReason, p.Reason)
		byReason[p.Reason] = p
	}
	return byReason
}

func (c *consumer) count(name string) int {
	families, err := c.registry.Gather()
	require.NoError(c.t, err)
	for _, family := range families {
		if family.GetName() == "outbox_inbox_"+name+"_total" {
			return int(family.GetMetric()[0].GetCounter().GetValue())
		}
	}
	return -1
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(time.Minute):
		t.Fatal("nothing came")
	}
	return value
}
