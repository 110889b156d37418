// Package transactional is the contract between the engine and a sink that
// sends each row exactly once.
//
// Postgres and a broker cannot commit together. So each of the broker's
// transactions carries a receipt for its rows, from which the next producer
// learns what Postgres may have missed.
package transactional

import (
	"context"
	"errors"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// ErrReceiptTooLarge is wrapped by the results of a commit that may work with fewer messages.
var ErrReceiptTooLarge = errors.New("the list of the batch's rows is too large, so batches will be smaller")

// Sink may be one that publishes only in transactions.
type Sink interface {
	// Transactions returns nil if it publishes in the ordinary way.
	Transactions() Open
}

// Of returns how a sink starts a producer, or nil for an ordinary sink.
func Of(sink sinks.Sink) Open {
	if s, ok := sink.(Sink); ok {
		return s.Transactions()
	}
	return nil
}

// Open fences every earlier producer of the name, and returns the receipt of their last committed
// transaction, or nil if there is none. The broker aborts a transaction that outlasts the timeout.
type Open func(ctx context.Context, name string, timeout time.Duration) (p Producer, receipt []byte, err error)

// Producer serves one goroutine at a time.
type Producer interface {
	// Commit is like Publish, and commits the Confirmed messages together with the receipt
	// for their indexes. A batch may hold several messages of a key, for any topics.
	// The Unknown ones may have been committed in the same way, and the producer is then lost.
	Commit(ctx context.Context, batch []sinks.Message, receipt func(indexes []int) []byte) []sinks.Result
	// Record commits a receipt by itself.
	Record(ctx context.Context, receipt []byte) error
	// Lost reports whether it can commit no more.
	Lost() bool
	Close()
}
