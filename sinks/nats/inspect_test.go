package nats

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/natstest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func TestInspectFindsWhatLosesMessages(t *testing.T) {
	t.Parallel()
	s, js := onShared(t)
	for want, config := range map[string]jetstream.StreamConfig{
		"^ok stream: .* drops copies for 2m0s; $":      {MaxMsgs: 10, Discard: jetstream.DiscardNew, Retention: jetstream.WorkQueuePolicy},
		"^ok stream: .* expire after 1h0m0s":           {MaxAge: time.Hour},
		"^warning stream: .* in memory":                {Storage: jetstream.MemoryStorage},
		"^warning stream: .* discards its oldest":      {MaxMsgs: 10},
		"^warning stream: .* when it is full":          {MaxBytes: 1 << 20},
		"^warning stream: .* only the last 3":          {MaxMsgsPerSubject: 3, Discard: jetstream.DiscardNew},
		"^warning stream: .* drops copies for only 1s": {Duplicates: time.Second},
		"^warning stream: .* no consumer":              {Retention: jetstream.InterestPolicy},
		"^failure stream: .* no_ack":                   {NoAck: true},
	} {
		stream := natstest.NewStream(t, js, config)
		sinktest.Finds(t, s, []sinks.Route{{Topic: stream.Topic}, {Topic: stream.Topic, Exchange: "ignored"}}, "^ok login", want)
		assert.Empty(t, stored(t, stream))
	}
	full := natstest.NewStream(t, js, jetstream.StreamConfig{MaxMsgs: 1, Discard: jetstream.DiscardNew})
	requireSent(t, s, message(full.Topic))
	sinktest.Finds(t, s, []sinks.Route{{Topic: "a b"}, {Topic: "nowhere"}, {Topic: full.Topic}},
		"^ok login", `^failure topic: "a b"`, `^failure topic: no stream takes the subject "nowhere"`, "^warning stream: .* is full")

	sinktest.Finds(t, open(t, Config{URL: startServer(t, testenv.JetStream).URL()}), nil, "^ok login", "^warning stream: the account has no stream")
}

func TestInspectFollowsTheConsumersFilters(t *testing.T) {
	t.Parallel()
	s, js := onShared(t)
	stream := natstest.NewStream(t, js, jetstream.StreamConfig{Retention: jetstream.InterestPolicy})
	routes := []sinks.Route{{Topic: stream.Topic + ".eu.paid"}, {Topic: stream.Topic + ".us.paid.late"}, {Topic: stream.Topic + ".us"}}
	consume := func(name, filter string) {
		_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: name, FilterSubject: filter})
		require.NoError(t, err)
	}
	consume("paid", stream.Topic+".*.paid")
	consume("us", stream.Topic+".us.>")
	sinktest.Finds(t, s, routes, "^ok login", `^warning stream: .* no consumer for ".*\.us"`)
	consume("all", "")
	sinktest.Finds(t, s, routes, "^ok login", "^ok stream")
}
