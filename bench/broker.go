package main

import "context"

// brokerKind is also the relay's name for the sink.
type brokerKind string

const (
	onRabbitMQ brokerKind = "rabbitmq"
	onKafka    brokerKind = "kafka"
	noBroker   brokerKind = ""
)

// asideTopic takes messages that must not wait in line behind a backlog.
const asideTopic = "bench-aside"

// backlog is the base case's number of messages: a drain of a second or two.
func (k brokerKind) backlog() int {
	if k == onKafka {
		return 100_000
	}
	return 30_000
}

// broker has one queue or topic, which each trial starts empty. Where far is
// true, the connection has the added delay.
type broker interface {
	version() string
	// relaySettings points a relay at the broker.
	relaySettings(far bool) []string
	// empty removes all messages.
	empty(context.Context) error
	// count returns how many messages have come since empty, if none was consumed.
	count(context.Context) (int, error)
	// consume passes messages to the ledger until the context ends.
	consume(ctx context.Context, far bool, l *ledger) error
	dial(ctx context.Context, far bool) (publisher, error)
	// aside returns the same broker with the queue or topic asideTopic, empty.
	aside(context.Context) (broker, error)
}

// publisher is the broker's usual Go client, with the relay's safety and headers.
type publisher interface {
	// prepare builds the given messages, and returns the call that publishes them.
	// That call leaves at most window unconfirmed, unless the client keeps order itself.
	prepare(w workload, numbers []int, window int) func(context.Context) error
	// flush waits until all are confirmed.
	flush(context.Context) error
	close()
}
