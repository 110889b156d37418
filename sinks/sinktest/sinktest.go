// Package sinktest is the conformance suite that every sink passes. A sink's
// own test describes its broker in a Harness and calls Run.
package sinktest

import (
	"context"
	"testing"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Harness describes one kind of sink to the suite.
type Harness struct {
	// New returns a fresh sink and an empty topic for one test. The suite
	// closes the sink; New cleans up everything else through t.
	New func(t *testing.T) Fixture

	// Tombstones says that the broker keeps a nil body apart from an empty
	// one. Without it, a tombstone must arrive as no bytes.
	Tombstones bool

	// SingleLineHeaders says that the broker's headers cannot hold a line break.
	SingleLineHeaders bool

	// KeepsHeaderID says that the message's id does not travel in the header
	// "id", so that a writer's header of that name arrives.
	KeepsHeaderID bool

	// Slow says that the broker takes only tens of messages a second.
	Slow bool

	// Refuses says that New fills in Fixture.RefusedTopic.
	Refuses bool

	// NoRoute says that the refusal of Fixture.RefusedTopic wraps sinks.ErrNoRoute.
	NoRoute bool

	// Networked says that New fills in Fixture.Link.
	Networked bool

	// Invalid names ways to spoil a message so that the broker can never
	// take it, such as an oversize body.
	Invalid map[string]func(*sinks.Message)
}

// Fixture is one sink and the other end of it.
type Fixture struct {
	Sink sinks.Sink

	// Topic takes messages.
	Topic string

	// RefusedTopic is one that the broker turns down for now.
	RefusedTopic string

	// Receive returns messages that have reached Topic and that it has not
	// returned before, in the broker's order. It may return none, or wait for
	// some until ctx ends. It undoes the sink's wire format: the id, key, type
	// and content type go into their fields and out of Headers. CreatedAt and
	// Exchange are not compared. It does not go through Link.
	Receive func(ctx context.Context) ([]sinks.Message, error)

	// Link carries all traffic between Sink and the broker.
	Link Link
}

// Link is a network path that a test can break.
type Link interface {
	// Cut closes the connections that are open. New ones are accepted.
	Cut()
	// Freeze stops all bytes, on open and new connections, until Thaw.
	Freeze()
	// Thaw lets bytes flow again.
	Thaw()
}

// Run runs the suite as subtests of t, one after another.
func Run(t *testing.T, h Harness) {
	run := func(name string, test func(*session)) {
		t.Run(name, func(t *testing.T) { test(newSession(t, h)) })
	}
	run("bodies arrive byte for byte", testBodies)
	run("metadata arrives unchanged", testMetadata)
	run("a header named id does not replace the id", testHeaderID)
	run("an empty batch has no results", testEmptyBatch)
	run("concurrent calls", testConcurrentCalls)
	run("concurrent calls share keys and ids", testSharedKeysAndIDs)
	run("a key keeps its order", testOrder)
	run("a cancelled context charges nobody", testCancelled)
	run("use after close", testClosed)
	for name, spoil := range h.Invalid {
		run("only the invalid message is charged/"+name, func(s *session) {
			testOneBadMessage(s, spoil, sinks.Invalid)
		})
	}
	if h.Refuses {
		run("only the refused message is charged", func(s *session) {
			testOneBadMessage(s, func(m *sinks.Message) { m.Topic = s.RefusedTopic }, sinks.Refused)
		})
	}
	if h.NoRoute {
		run("a topic's refusal is the route's", testNoRoute)
	}
	if h.Refuses || len(h.Invalid) > 0 {
		run("results keep their indexes", testIndexes)
	}
	if h.Networked {
		run("a frozen link confirms nothing", testFrozenLink)
		run("a link frozen from the start confirms nothing", testFrozenDial)
		run("a cut link loses nothing", testCutLink)
		run("close does not wait for a frozen link", testCloseFrozen)
	}
}
