// Package natstest makes JetStream streams and reads back what they stored.
package natstest

import (
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const patience = 2 * time.Minute

// Connect returns an ordinary client, which lasts until the test ends.
func Connect(t *testing.T, url string, options ...nats.Option) jetstream.JetStream {
	conn, err := nats.Connect(url, append(options, nats.Timeout(patience), nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond))...)
	require.NoError(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(patience))
	require.NoError(t, err)
	return js
}

// Stream takes Topic and the subjects below it.
type Stream struct {
	jetstream.Stream
	Name, Topic string
	// Raw holds all that Drain has read.
	Raw []*jetstream.RawStreamMsg

	read uint64
}

// NewStream creates a stream with a new name. Its topic is new too, unless config has a subject.
func NewStream(t *testing.T, js jetstream.JetStream, config jetstream.StreamConfig) *Stream {
	config.Name = rand.Text()
	s := &Stream{Name: config.Name, Topic: "orders." + config.Name}
	if len(config.Subjects) > 0 {
		s.Topic = config.Subjects[0]
	}
	config.Subjects = []string{s.Topic, s.Topic + ".>"}
	var err error
	s.Stream, err = js.CreateStream(t.Context(), config)
	require.NoError(t, err)
	return s
}

// Drain returns what the stream has stored since the last call, decoded as a consumer would.
func (s *Stream) Drain(ctx context.Context) (messages []sinks.Message, err error) {
	info, err := s.Info(ctx)
	if err != nil {
		return nil, err
	}
	for seq := max(s.read+1, info.State.FirstSeq); seq <= info.State.LastSeq; seq++ {
		raw, err := s.GetMsg(ctx, seq)
		if err != nil {
			return messages, err
		}
		s.Raw, s.read = append(s.Raw, raw), seq
		messages = append(messages, decode(raw))
	}
	return messages, nil
}

func decode(raw *jetstream.RawStreamMsg) sinks.Message {
	m := sinks.Message{Topic: raw.Subject, Body: raw.Data}
	for name, values := range raw.Header {
		for _, value := range values {
			switch name {
			case "Nats-Msg-Id":
			case "id":
				m.ID = value
			case "outbox-key":
				m.Key, m.HasKey = value, true
			case "type":
				m.Type = value
			case "content-type":
				m.ContentType = value
			default:
				m.Headers = append(m.Headers, sinks.Header{Name: name, Value: value})
			}
		}
	}
	return m
}
