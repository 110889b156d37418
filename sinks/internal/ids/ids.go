// Package ids derives what brokers with groups and duplicate detection need to
// know about a message.
package ids

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// maxGroup is the limit of both SQS's group id and Service Bus's session id.
const maxGroup = 128

// Deduplication is the same for every copy of a message, but new for each
// deliberate replay, which the broker would otherwise confirm and drop.
func Deduplication(m *sinks.Message) string {
	for _, h := range m.Headers {
		if h.Name == sinks.HeaderReplay {
			return m.ID + "-replay-" + h.Value
		}
	}
	return m.ID
}

// Group is the key if it is short and printable ASCII, and otherwise its
// digest. A message without a key is a group by itself.
func Group(m *sinks.Message) string {
	switch {
	case !m.HasKey:
		return m.ID
	case m.Key == "", len(m.Key) > maxGroup, strings.ContainsFunc(m.Key, func(r rune) bool { return r <= ' ' || r > '~' }):
		return fmt.Sprintf("%x", sha256.Sum256([]byte(m.Key)))
	default:
		return m.Key
	}
}
