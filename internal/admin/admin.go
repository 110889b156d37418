// Package admin holds what operators do to an outbox, for both the commands
// and the dashboard. No call reads more of the retained rows than a fixed
// number, apart from the preview of a replay.
//
// Text in its results comes from writers and brokers, and is not escaped.
package admin

import (
	"strings"
	"time"

	"github.com/agnivade/levenshtein"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// Admin adds plans, statuses and stories to a Store. It is safe for concurrent use.
type Admin struct {
	outboxdb.Store
	// Outbox is its name if it is one of several, and empty if not. Results and advice carry it.
	Outbox string
	// patience is how long a replay waits for a chunk that does not move.
	patience time.Duration
	watches  watches
}

// New does not connect. Each call uses one connection at a time.
func New(db *outboxdb.DB) *Admin {
	return &Admin{Store: db.Store(), patience: time.Minute}
}

// Named is New for an outbox that is one of several.
func Named(db *outboxdb.DB, outbox string) *Admin {
	a := New(db)
	a.Outbox = outbox
	return a
}

// Command spells a command for an operator to paste. The arguments are quoted
// already, and the outbox is empty unless there are several.
func Command(outbox, arguments string) string {
	if outbox == "" {
		return "relay " + arguments
	}
	return "relay " + arguments + " --outbox " + term.Word(outbox)
}

// Nearest returns the other name that this one may be a misspelling of, or "".
func Nearest(name string, others []string) (nearest string) {
	least := min(3, len(name)/2+1)
	for _, other := range others {
		distance := levenshtein.ComputeDistance(strings.ToLower(strings.TrimSpace(name)), strings.ToLower(other))
		if other != name && distance < least {
			nearest, least = other, distance
		}
	}
	return nearest
}
