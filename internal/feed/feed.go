// Package feed is what the consumers of brokers do for `relay receive` beyond
// their public API. They look for it in the processor that they are given.
package feed

import (
	"context"
	"errors"
)

// ErrStandby is the state of a source that another process is reading.
var ErrStandby = errors.New("another consumer is reading the queue")

// Receiver is a processor that several processes run at once.
type Receiver interface {
	// NoteSource takes why nothing can be read now, or nil.
	NoteSource(err error)
	// InTurn runs step while no other process is in one.
	InTurn(ctx context.Context, step func() error) error
}
