package nats

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/natstest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	sinktest.Run(t, sinktest.Harness{
		SingleLineHeaders: true, Refuses: true, NoRoute: true, Networked: true,
		New: func(t *testing.T) sinktest.Fixture {
			server := testenv.SharedNATS(t)
			stream := natstest.NewStream(t, natstest.Connect(t, server.URL()), jetstream.StreamConfig{MaxMsgSize: 500_000})
			link := testenv.NewProxy(t, server.Addr())
			return sinktest.Fixture{
				Sink: open(t, Config{URL: link.Addr()}), Link: link,
				Topic: stream.Topic, RefusedTopic: "nowhere." + stream.Name, Receive: stream.Drain,
			}
		},
		Invalid: map[string]func(*sinks.Message){
			"over max_payload":        func(m *sinks.Message) { m.Body = make([]byte, 1<<20) },
			"over the stream's limit": func(m *sinks.Message) { m.Body = make([]byte, 500_000) },
			"headers over 64 KiB":     func(m *sinks.Message) { m.Type = strings.Repeat("x", 70_000) },
			"wildcard":                func(m *sinks.Message) { m.Topic += ".*" },
			"line break in the key":   func(m *sinks.Message) { m.Key += "\n" },
		},
	})
}

func TestCopiesAreDroppedAndReplaysAreNot(t *testing.T) {
	t.Parallel()
	s, js := onShared(t)
	stream := natstest.NewStream(t, js, jetstream.StreamConfig{})
	m := message(stream.Topic)
	for _, replay := range []string{"", "", "1", "1", "2"} {
		// A writer's own id would make the stream drop the replays.
		m.Headers = []sinks.Header{{Name: "Nats-Msg-Id", Value: "forwarded"}, {Name: "nats-msg-id", Value: "forwarded"}}
		if replay != "" {
			m.Headers = append(m.Headers, sinks.Header{Name: sinks.HeaderReplay, Value: replay})
		}
		requireSent(t, s, m)
	}
	require.Equal(t, []string{m.ID, m.ID, m.ID}, stored(t, stream))
	for i, suffix := range []string{"", "-replay-1", "-replay-2"} {
		assert.Equal(t, []string{m.ID + suffix}, stream.Raw[i].Header.Values("Nats-Msg-Id"))
	}
}

func TestAFullStreamPushesBackAndTakesTheRetry(t *testing.T) {
	t.Parallel()
	for reason, config := range map[string]jetstream.StreamConfig{
		"maximum messages exceeded":    {MaxMsgs: 1},
		"maximum bytes exceeded":       {MaxBytes: 1500},
		"maximum messages per subject": {MaxMsgsPerSubject: 1, DiscardNewPerSubject: true},
	} {
		s, js := onShared(t)
		config.Discard = jetstream.DiscardNew
		full, other := natstest.NewStream(t, js, config), natstest.NewStream(t, js, jetstream.StreamConfig{})
		batch := []sinks.Message{message(full.Topic), message(full.Topic), message(other.Topic)}
		batch[0].Body, batch[1].Body = make([]byte, 1000), make([]byte, 1000)
		results := publish(t, s, batch...)
		requireResult(t, results[0], sinks.Confirmed, "")
		requireResult(t, results[1], sinks.PushedBack, reason)
		requireResult(t, results[2], sinks.Confirmed, "")

		require.NoError(t, full.Purge(t.Context()))
		requireSent(t, s, batch[1])
		assert.Equal(t, []string{batch[1].ID}, stored(t, full))
	}
}

func TestAnAccountsLimits(t *testing.T) {
	t.Parallel()
	server := startServer(t, testenv.JetStream,
		`accounts { shop { jetstream { max_file: 4000 }, limits { max_payload: 3000 }, users: [{user: u, password: p}] } }`)
	url := "nats://u:p@" + server.Addr()
	s, stream := open(t, Config{URL: url}), natstest.NewStream(t, natstest.Connect(t, url), jetstream.StreamConfig{})
	batch := []sinks.Message{message(stream.Topic), message(stream.Topic), message(stream.Topic)}
	batch[0].Body, batch[1].Body, batch[2].Body = make([]byte, 3000), make([]byte, 2500), make([]byte, 2500)
	results := publish(t, s, batch...)
	requireResult(t, results[0], sinks.Invalid, "max_payload of 3000")
	requireResult(t, results[1], sinks.Confirmed, "")
	requireResult(t, results[2], sinks.PushedBack, "resource limits exceeded")

	require.NoError(t, stream.Purge(t.Context()))
	requireSent(t, s, batch[2])
	assert.Equal(t, []string{batch[2].ID}, stored(t, stream))
}

func TestAPlainSubscriberIsNoStream(t *testing.T) {
	t.Parallel()
	s, js := onShared(t)
	healthy := natstest.NewStream(t, js, jetstream.StreamConfig{})
	var batch []sinks.Message
	heard := make(chan string, 100)
	for _, reply := range []string{"silence", "", "+OK", "{}", `{"stream":"orders"}`, `{"seq":7}`, `{"stream":"orders","error":{"code":500}}`} {
		m := message("plain." + uuid.NewString())
		_, err := js.Conn().Subscribe(m.Topic, func(msg *nats.Msg) {
			if reply != "silence" {
				_ = msg.Respond([]byte(reply))
			}
			heard <- msg.Header.Get("id")
		})
		require.NoError(t, err)
		batch = append(batch, m)
	}
	require.NoError(t, js.Conn().Flush())
	for range 2 {
		results := publish(t, s, append(batch, message(healthy.Topic))...)
		for _, r := range results[:len(batch)] {
			requireNoRoute(t, r, "only a plain subscriber")
		}
		requireResult(t, results[len(batch)], sinks.Confirmed, "")
	}
	for range batch {
		<-heard
	}
	assert.Empty(t, heard, "the second try was sent, and waited for")

	// The subscriber's reply may come first, and must not hide the stream's.
	for _, m := range batch {
		stream := natstest.NewStream(t, js, jetstream.StreamConfig{Subjects: []string{m.Topic}})
		requireSent(t, s, m)
		assert.Equal(t, []string{m.ID}, stored(t, stream))
	}
}

func TestASilentStreamPushesBackWithinTheDeadline(t *testing.T) {
	t.Parallel()
	s, js := onShared(t)
	silent, healthy := natstest.NewStream(t, js, jetstream.StreamConfig{NoAck: true}), natstest.NewStream(t, js, jetstream.StreamConfig{})
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), doubtSilence+streamSilence)
		results := s.Publish(ctx, []sinks.Message{message(silent.Topic), message(healthy.Topic)})
		cancel()
		requireResult(t, results[0], sinks.PushedBack, "stream "+silent.Name+" does not acknowledge")
		requireResult(t, results[1], sinks.Confirmed, "")
	}
	assert.Len(t, stored(t, silent), 1, "the subject did not rest")
}

func TestASealedStreamRefuses(t *testing.T) {
	t.Parallel()
	s, js := onShared(t)
	stream := natstest.NewStream(t, js, jetstream.StreamConfig{})
	config := stream.CachedInfo().Config
	config.Sealed = true
	_, err := js.UpdateStream(t.Context(), config)
	require.NoError(t, err)
	requireNoRoute(t, publish(t, s, message(stream.Topic))[0], "sealed")
	sinktest.Finds(t, s, []sinks.Route{{Topic: stream.Topic}}, "^ok login", "^failure stream: .* is sealed")
}

func TestAnIDThatIsKnownButNotStoredIsNoConfirm(t *testing.T) {
	var f flight
	require.True(t, f.readAck([]byte(`{"stream":"orders","seq":0,"duplicate":true}`)))
	requireResult(t, f.ack.result(), sinks.PushedBack, "has not stored")
}

func TestAServerWithoutJetStreamIsAnOutage(t *testing.T) {
	t.Parallel()
	server := startServer(t, testenv.JetStream, `accounts { shop { users: [{user: u, password: p}] } }`)
	for _, url := range []string{startServer(t).URL(), "nats://u:p@" + server.Addr()} {
		s := open(t, Config{URL: url})
		require.ErrorIs(t, s.Ready(t.Context()), errDisabled)
		requireResult(t, publish(t, s, message("orders"))[0], sinks.Unknown, "JetStream is not enabled")
		sinktest.Finds(t, s, nil, "^failure login: .*JetStream is not enabled.*--jetstream")
	}
}

func TestNothingIsSentLateAfterARestart(t *testing.T) {
	t.Parallel()
	server := startServer(t, testenv.JetStream)
	js := natstest.Connect(t, server.URL())
	s, stream := open(t, Config{URL: server.URL()}), natstest.NewStream(t, js, jetstream.StreamConfig{})
	before, during, after := message(stream.Topic), message(stream.Topic), message(stream.Topic)
	requireSent(t, s, before)

	require.NoError(t, server.Kill())
	requireResult(t, publish(t, s, during)[0], sinks.Unknown, server.Addr())
	require.ErrorContains(t, s.Ready(t.Context()), "connection refused")

	require.NoError(t, server.Start(t.Context()))
	requireSent(t, s, after)
	requireSent(t, s, before)
	require.Eventually(t, js.Conn().IsConnected, patience, 10*time.Millisecond)
	assert.Equal(t, []string{before.ID, after.ID}, stored(t, stream))
}

func TestTheNextServerTakesOverFromADeadOrFrozenOne(t *testing.T) {
	t.Parallel()
	server := testenv.SharedNATS(t)
	stream := natstest.NewStream(t, natstest.Connect(t, server.URL()), jetstream.StreamConfig{})
	dead, freezing := testenv.NewProxy(t, server.Addr()), testenv.NewProxy(t, server.Addr())
	dead.Refuse(true)
	s := open(t, Config{URL: dead.Addr() + ", NATS://" + freezing.Addr() + "/,\r\n" + server.URL() + ","})
	requireSent(t, s, message(stream.Topic))

	freezing.Freeze()
	ctx, cancel := context.WithTimeout(t.Context(), doubtSilence)
	defer cancel()
	m := message(stream.Topic)
	requireResult(t, s.Publish(ctx, []sinks.Message{m})[0], sinks.Unknown, freezing.Addr()+": no answer")
	assert.EqualValues(t, 2, s.preferred.Load(), "the next dial would wait for the frozen server")
	requireSent(t, s, m)
}
