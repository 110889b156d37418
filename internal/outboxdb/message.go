package outboxdb

import (
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// Statuses lists every status, the unfinished ones first.
var Statuses = []string{"pending", "scheduled", "retrying", "held", "dead", "sent", "discarded", "expired", "unconfirmed"}

// Unfinished lists the statuses of rows that wait for a relay or an operator.
var Unfinished = Statuses[:5]

var finalStatuses = Statuses[5:]

var isFinal = statement("is_final")

// timeSQL is the expression that the indexes of final rows hold.
const timeSQL = `coalesce(sent_at, closed_at, created_at)`

// Message is a row without its headers and body.
type Message struct {
	Outbox      string  `json:"outbox,omitempty"` // in a list across several
	ID          string  `json:"id"`
	Destination string  `json:"destination"`
	Seq         int64   `json:"seq"`
	Status      string  `json:"status"`
	Topic       string  `json:"topic"`
	Key         *string `json:"key"`
	Size        int     `json:"size"` // of the body, headers and properties, in bytes
	Attempts    int     `json:"attempts"`
	Replays     int     `json:"replays"`
	LastError   string  `json:"last_error"`

	// Time is when it became final or, until then, when it was written.
	Time      time.Time `json:"time"`
	CreatedAt time.Time `json:"created_at"`
	SentAt    time.Time `json:"sent_at,omitzero"`
	DeliverAt time.Time `json:"deliver_at,omitzero"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	ErasedAt  time.Time `json:"erased_at,omitzero"`

	Lane    int   `json:"-"`
	Actions int32 `json:"-"` // how many operators' actions have changed it
}

const messageColumns = `id, destination, seq, status, topic, key, size, attempts, replays, coalesce(last_error, '') AS last_error, ` +
	timeSQL + ` AS time, created_at, sent_at, deliver_at, expires_at, erased_at, lane, coalesce(cardinality(action_ids), 0) AS actions`

func (m *Message) fields() []any {
	return []any{&m.ID, &m.Destination, &m.Seq, &m.Status, &m.Topic, &m.Key, &m.Size, &m.Attempts, &m.Replays, &m.LastError,
		instant{&m.Time}, instant{&m.CreatedAt}, instant{&m.SentAt}, instant{&m.DeliverAt}, instant{&m.ExpiresAt}, instant{&m.ErasedAt},
		&m.Lane, &m.Actions}
}

// PostgreSQL has infinities and years that JSON cannot write. These stand in.
var (
	earliest = time.Date(1, 1, 2, 0, 0, 0, 0, time.UTC)
	latest   = time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)
)

// instant scans any timestamptz as a time in UTC, and NULL as the zero time.
type instant struct{ to *time.Time }

func (i instant) ScanTimestamptz(v pgtype.Timestamptz) error {
	switch {
	case !v.Valid:
		*i.to = time.Time{}
	case v.InfinityModifier == pgtype.Infinity || v.Time.After(latest):
		*i.to = latest
	case v.InfinityModifier == pgtype.NegativeInfinity || v.Time.Before(earliest):
		*i.to = earliest
	default:
		*i.to = v.Time.UTC()
	}
	return nil
}
