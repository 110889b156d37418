// Package sinks is the contract between the relay and a broker. A sink sends
// messages and says what became of each. Retries, backoff and holding belong
// to the relay.
package sinks

import (
	"context"
	"encoding/json"
	"errors"
	"time"
)

// Sink publishes to one broker. Its constructor checks its settings and does
// not connect. All methods are safe for concurrent use and return promptly
// when their context ends, whatever the network does.
type Sink interface {
	// Ready connects if need be, and returns nil when Publish is worth
	// trying. The relay calls it before every claim, so it is cheap while all
	// is well. It wraps ErrBlocked when the broker has paused publishers.
	Ready(ctx context.Context) error

	// Publish sends the batch and returns one Result for each message, at the
	// same index. The batch holds at most one message of each key, unless the
	// sink is a Pipeliner. Concurrent calls can come from different outboxes,
	// so they may share keys and even ids. No order holds between them, and no
	// call may take another's answer for its own. Publish does not
	// modify the batch. When one message makes the broker fail others with
	// it, Publish finds that message, so that it alone is Refused or Invalid.
	Publish(ctx context.Context, batch []Message) []Result

	// Close releases the connections, and waits for the broker briefly at most.
	Close() error
}

// Pipeliner is a Sink that can keep a key's order with several of its
// messages unconfirmed.
type Pipeliner interface {
	Sink

	// PipelinesKeys reports whether a batch may hold several messages of one
	// key, in order, all for one topic, and alike in the properties partition and
	// key_base64. The sink then promises that none of them reaches the broker
	// ahead of an earlier one. The relay ignores a key's results after the first
	// that is not Confirmed.
	PipelinesKeys() bool
}

// Inspector is a Sink that can check its broker for `relay doctor`.
type Inspector interface {
	Sink

	// Inspect checks the login, and whether messages on these routes would
	// arrive and be kept safely. It publishes nothing and creates nothing.
	Inspect(ctx context.Context, routes []Route) []Finding
}

// Route is where some messages go.
type Route struct {
	Topic    string
	Exchange string // as in Message
}

// Finding is the result of one check, without secrets.
type Finding struct {
	Severity Severity
	Check    string // a short, stable name, such as "login"
	Detail   string // what was seen
	Fix      string // what to do about it, unless the severity is Fine
}

// Severity says how much a finding matters.
type Severity string

// The severities, from harmless to harmful.
const (
	Fine    Severity = "ok"
	Warning Severity = "warning" // messages flow, but at some risk
	Failure Severity = "failure" // messages will not flow
)

// ErrBlocked means that the broker is reachable but takes no messages for now.
var ErrBlocked = errors.New("the broker has blocked publishers")

// ErrNoRoute is wrapped by a refusal that every message with the same topic
// and exchange would get: no binding, no such topic. The relay then tries one
// of them for all.
var ErrNoRoute = errors.New("no route")

// Message is one outbox row, ready to send.
type Message struct {
	ID       string // a UUID, the same on every copy
	Topic    string
	Exchange string // RabbitMQ only; empty takes the sink's default

	Key    string
	HasKey bool // an empty key is a key like any other

	Body        []byte // nil is a tombstone; empty is not nil
	Type        string
	ContentType string
	CreatedAt   time.Time

	// AtMostOnce forbids the sink to publish it again while an earlier try may
	// have arrived, unless the broker itself drops the copy.
	AtMostOnce bool

	// Headers holds the writer's headers, less any "outbox-*", and then the
	// relay's own. The sink adds the id, key, type and content type in the way
	// that its broker carries them, in place of any header of the same name.
	Headers []Header

	// Properties holds the row's properties by name, less those that are null.
	// A sink reads those of its own broker, and ignores the others.
	Properties map[string]json.RawMessage
}

// Header is one message header. Names are unique within a message.
type Header struct {
	Name, Value string
}

// Names of the relay's own headers.
const (
	HeaderID        = "id"           // where the broker has no message id
	HeaderKey       = "outbox-key"   // where the broker has no record key
	HeaderTopic     = "outbox-topic" // where all topics share one queue
	HeaderSeq       = "outbox-seq"
	HeaderCreatedAt = "outbox-created-at"
	HeaderDueAt     = "outbox-due-at"
	HeaderSHA256    = "outbox-sha256"
	HeaderReplay    = "outbox-replay"
)

// Result is what became of one message. Err gives the reason, in the broker's
// words and without secrets, for every outcome but Confirmed.
type Result struct {
	Outcome Outcome
	Err     error
}

// Outcome tells the relay what to do with a message next.
type Outcome int

const (
	// Unknown means that the message may or may not have arrived, through no
	// fault of its own: a lost or blocked connection, a failed login. It stays
	// as it was, and the relay backs off the whole sink.
	Unknown Outcome = iota
	// Confirmed means that the broker has taken responsibility for it.
	Confirmed
	// Refused means that the broker turned this message down but might take
	// it later: no route, no such topic, no permission. It costs an attempt.
	Refused
	// Invalid means that this broker can never take it. It is dead at once.
	Invalid
	// PushedBack means that its queue or partition takes nothing for now,
	// while the broker is otherwise well. It waits, at no cost in attempts.
	PushedBack
)

// String returns the outcome's name as it appears in metrics and logs.
func (o Outcome) String() string {
	switch o {
	case Confirmed:
		return "confirmed"
	case Refused:
		return "refused"
	case Invalid:
		return "invalid"
	case PushedBack:
		return "pushed_back"
	default:
		return "unknown"
	}
}
