package inbox

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/gowebpki/jcs"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const maxIDBytes = 1024

// Message is one delivery from a broker.
type Message struct {
	// ID tells copies of a message from other messages.
	ID    string
	Topic string
	// Key orders the message among others. Empty is no key.
	Key               string
	Type, ContentType string
	Headers           map[string]string
	Body              []byte

	// Redelivered says that a consumer may have started on this message and
	// died. Such a message costs two more commits, by which the inbox finds
	// and parks one that kills the process.
	Redelivered bool

	// IdempotencyKey is set for the handler. It is the same each time that this
	// consumer runs this message. Pass it to outside APIs, whose effects no
	// database transaction can undo.
	IdempotencyKey string
}

// IdempotencyKey is the hex SHA-256 of the consumer's name, a zero byte and the
// message id, as in the SQL function inbox.idempotency_key.
func IdempotencyKey(consumer, messageID string) string {
	return hexDigest([]byte(consumer + "\x00" + messageID))
}

func hexDigest(data []byte) string {
	digest := sha256.Sum256(data)
	return hex.EncodeToString(digest[:])
}

// Identity says what stands in for the id of a message that has none. With
// either digest, two separate events with equal bodies count as one.
type Identity int

const (
	// RequireID parks a message without an id.
	RequireID Identity = iota
	// BodyDigest takes the hex SHA-256 of the body.
	BodyDigest
	// JSONDigest takes that of the body as canonical JSON (RFC 8785), which
	// ignores spacing and the order of members, and rounds numbers to doubles.
	JSONDigest
)

// Of returns the message's own id, or else what stands in for it.
func (i Identity) Of(m Message) (string, error) {
	switch {
	case len(m.ID) > maxIDBytes || !inboxdb.IsText(m.ID):
		return "", fmt.Errorf("the message id is not text of at most %d bytes", maxIDBytes)
	case strings.TrimSpace(m.ID) != "":
		return m.ID, nil
	case i == BodyDigest:
		return hexDigest(m.Body), nil
	case i == JSONDigest:
		canonical, err := jcs.Transform(m.Body)
		if err != nil {
			return "", fmt.Errorf("the message has no id, and its body has no canonical JSON form: %w", err)
		}
		return hexDigest(canonical), nil
	default:
		return "", errors.New("the message has no id; if its producer sends none, set Config.Identity")
	}
}

// Verify checks the body against the header outbox-sha256, if there is one.
func (m Message) Verify() error { return m.verify(hexDigest(m.Body)) }

func (m Message) verify(digest string) error {
	if claimed, ok := m.Headers[sinks.HeaderSHA256]; ok && !strings.EqualFold(strings.TrimSpace(claimed), digest) {
		return fmt.Errorf("the body's SHA-256 is %s, but the header %s says %.80q", digest, sinks.HeaderSHA256, claimed)
	}
	return nil
}

// Time is when the message's age counts from: when it was due if it was
// scheduled, or else when it was written. It is zero if no header tells.
func (m Message) Time() (time.Time, error) {
	for _, name := range []string{sinks.HeaderDueAt, sinks.HeaderCreatedAt} {
		if text, ok := m.Headers[name]; ok {
			t, err := time.Parse(time.RFC3339Nano, strings.TrimSpace(text))
			if err != nil {
				return t, fmt.Errorf("the header %s is %.80q, not an RFC 3339 time", name, text)
			}
			return t, nil
		}
	}
	return time.Time{}, nil
}
