package mqtt

import (
	"context"
	"crypto/rand"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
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

// subscriber is an ordinary client on a new topic.
type subscriber struct {
	topic   string
	client  *paho.Client
	markers chan struct{}

	mu      sync.Mutex
	packets []*paho.Publish
}

func subscribe(t *testing.T, addr string) *subscriber {
	conn, err := net.DialTimeout("tcp", addr, patience)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	s := &subscriber{topic: "orders/" + rand.Text(), markers: make(chan struct{}, 1)}
	s.client = paho.NewClient(paho.ClientConfig{
		Conn: packets.NewThreadSafeConn(conn), PacketTimeout: patience,
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(r paho.PublishReceived) (bool, error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if r.Packet.Topic == s.topic {
				s.packets = append(s.packets, r.Packet)
			} else {
				s.markers <- struct{}{}
			}
			return true, nil
		}},
	})
	_, err = s.client.Connect(t.Context(), &paho.Connect{ClientID: rand.Text(), CleanStart: true})
	require.NoError(t, err)
	_, err = s.client.Subscribe(t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: s.topic + "/#", QoS: 1}}})
	require.NoError(t, err)
	return s
}

// read sends itself a marker, and returns what came before it.
func (s *subscriber) read(ctx context.Context) ([]*paho.Publish, error) {
	if _, err := s.client.Publish(ctx, &paho.Publish{Topic: s.topic + "/end", QoS: 1}); err != nil {
		return nil, err
	}
	select {
	case <-s.markers:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	arrived := s.packets
	s.packets = nil
	return arrived, nil
}

func (s *subscriber) drain(ctx context.Context) (messages []sinks.Message, err error) {
	arrived, err := s.read(ctx)
	for _, p := range arrived {
		m := sinks.Message{Topic: p.Topic, Body: p.Payload, ContentType: p.Properties.ContentType}
		for _, property := range p.Properties.User {
			switch property.Key {
			case "id":
				m.ID = property.Value
			case "outbox-key":
				m.Key, m.HasKey = property.Value, true
			case "type":
				m.Type = property.Value
			default:
				m.Headers = append(m.Headers, sinks.Header{Name: property.Key, Value: property.Value})
			}
		}
		messages = append(messages, m)
	}
	return messages, err
}
