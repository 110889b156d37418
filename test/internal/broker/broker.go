// Package broker is the consumer's side of each broker, behind one interface,
// for runs that end in an audit. It uses the brokers' ordinary clients and
// nothing of the sinks.
package broker

import (
	"context"
	"crypto/sha256"

	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

// Broker is one run's share of a server. It is not for concurrent use.
type Broker interface {
	// Env returns the variables that point a relay at the server.
	Env() []string
	// AddTopic makes the server keep a topic's messages. Until then it refuses them.
	AddTopic(ctx context.Context, name string) error
	// Read hands over, in order, every message that the server took before
	// the call and that no earlier call handed over.
	Read(ctx context.Context, each func(Message)) error
	// Close leaves the server running.
	Close()
}

// Message is what a consumer gets, wherever its broker carries each part.
type Message struct {
	ID, Topic, Type, ContentType string
	Key                          *string
	Body                         []byte
	Headers                      map[string]string // as on the wire
	Stream                       string            // see audit.Arrival
	Raw                          any               // the client's own type
}

// Arrival keeps what an audit needs, and lets go of the body.
func (m *Message) Arrival() audit.Arrival {
	arrival := audit.Arrival{ID: m.ID, Digest: sha256.Sum256(m.Body), Stream: m.Stream}
	if m.Key != nil {
		arrival.Key = *m.Key
	}
	return arrival
}
