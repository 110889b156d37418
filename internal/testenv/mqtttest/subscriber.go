// Package mqtttest reads back what was published to an MQTT broker.
package mqtttest

import (
	"context"
	"crypto/rand"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const patience = 2 * time.Minute

// Subscriber is an ordinary client on a new topic.
type Subscriber struct {
	Topic   string
	client  *paho.Client
	markers chan struct{}

	mu      sync.Mutex
	packets []*paho.Publish
}

// Subscribe connects to the broker at addr until the test ends.
func Subscribe(t *testing.T, addr string) *Subscriber {
	conn, err := net.DialTimeout("tcp", addr, patience)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	s := &Subscriber{Topic: "orders/" + rand.Text(), markers: make(chan struct{}, 1)}
	s.client = paho.NewClient(paho.ClientConfig{
		Conn: packets.NewThreadSafeConn(conn), PacketTimeout: patience,
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(r paho.PublishReceived) (bool, error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if r.Packet.Topic == s.Topic {
				s.packets = append(s.packets, r.Packet)
			} else {
				s.markers <- struct{}{}
			}
			return true, nil
		}},
	})
	_, err = s.client.Connect(t.Context(), &paho.Connect{ClientID: rand.Text(), CleanStart: true})
	require.NoError(t, err)
	_, err = s.client.Subscribe(t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: s.Topic + "/#", QoS: 1}}})
	require.NoError(t, err)
	return s
}

// Read sends itself a marker, and returns what came before it.
func (s *Subscriber) Read(ctx context.Context) ([]*paho.Publish, error) {
	if _, err := s.client.Publish(ctx, &paho.Publish{Topic: s.Topic + "/end", QoS: 1}); err != nil {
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

// Drain is Read, decoded as a consumer would.
func (s *Subscriber) Drain(ctx context.Context) (messages []sinks.Message, err error) {
	arrived, err := s.Read(ctx)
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
