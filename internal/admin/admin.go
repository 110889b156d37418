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
)

// Admin adds plans, statuses and stories to a Store. It is safe for concurrent use.
type Admin struct {
	outboxdb.Store
	// patience is how long a replay waits for a chunk that does not move.
	patience time.Duration
}

// New does not connect. Each call uses one connection at a time.
func New(db *outboxdb.DB) *Admin {
	return &Admin{Store: db.Store(), patience: time.Minute}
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
