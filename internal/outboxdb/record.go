package outboxdb

import (
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"
)

// MaxBody is how many bytes of a body a Record carries.
const MaxBody = 64 << 10

// Record is all that the outbox knows of a message in one destination.
type Record struct {
	Message     Message         `json:"message"`
	Exchange    string          `json:"exchange"`
	Type        string          `json:"type"`
	ContentType string          `json:"content_type"`
	Headers     json.RawMessage `json:"headers"` // an object, or nil
	Properties  json.RawMessage `json:"properties,omitempty"`
	// Body is the first MaxBody bytes, or nil for a tombstone. Text may be cut within a character.
	Body      []byte `json:"body_base64"`
	BodyBytes int    `json:"body_bytes"`
	Binary    bool   `json:"binary"` // it came as payload_binary

	HeldBy *Message `json:"held_by"` // the retrying or dead message ahead of it
	Holds  Count    `json:"holds"`   // the held messages behind it

	Past `json:"-"`
}

// Past is what a message's story is told from.
type Past struct {
	Service
	Now, FirstSentAt, NextAttemptAt time.Time
	RouteDeadline                   time.Time // while it waits for a missing route
	Failures                        []byte    // as JSON
	Actions                         []Action
	actionIDs                       []int64
}

// substr reads only the start of a large value. It counts text in characters.
const recordSQL = `
	SELECT ` + messageColumns + `, coalesce(exchange, ''), coalesce(type, ''), coalesce(content_type, ''), headers::text, properties::text,
	       substr(coalesce(substr(payload_binary, 1, $3), convert_to(substr(payload, 1, $3), 'UTF8')), 1, $3),
	       coalesce(octet_length(payload), octet_length(payload_binary), 0), payload_binary IS NOT NULL,
	       now(), first_sent_at, next_attempt_at, route_deadline, failures::text, array_remove(action_ids, NULL)
	FROM outbox.messages WHERE id = $1 AND $2 IN ('', destination) ORDER BY id, destination LIMIT $4::int`

// Records returns one for each destination that has the id, or for the one
// that is named. It returns none if there is no such message.
func (s Store) Records(ctx context.Context, id, destination string) ([]Record, error) {
	id, err := ParseID(id)
	if err != nil {
		return nil, err
	}
	if err := CheckText(destination); err != nil {
		return nil, err
	}
	records := []Record{}
	err = s.read(ctx, func(b *pgx.Batch) {
		var r Record
		eachRow(b.Queue(recordSQL, id, destination, MaxBody, maxDestinations), append(r.Message.fields(),
			&r.Exchange, &r.Type, &r.ContentType, (*[]byte)(&r.Headers), (*[]byte)(&r.Properties),
			&r.Body, &r.BodyBytes, &r.Binary, instant{&r.Now},
			instant{&r.FirstSentAt}, instant{&r.NextAttemptAt}, instant{&r.RouteDeadline}, &r.Failures, &r.actionIDs,
		), func() { records = append(records, r) })
	})
	if err != nil || len(records) == 0 {
		return records, err
	}

	return records, s.read(ctx, func(b *pgx.Batch) {
		for i := range records {
			records[i].queueContext(b)
			s.db.queueService(b, records[i].Message.Destination, &records[i].Service)
		}
	})
}

func (r *Record) queueContext(b *pgx.Batch) {
	m := &r.Message
	var action Action
	eachRow(b.Queue(`SELECT `+actionColumns+` FROM outbox.actions WHERE id = ANY ($1) ORDER BY id`, r.actionIDs),
		action.fields(), func() { r.Actions = append(r.Actions, action) })
	if m.Key == nil {
		return
	}
	switch m.Status {
	case "held":
		queueBlocker(b, m.Destination, *m.Key, m.Seq, &r.HeldBy, "retrying", "dead")
	case "pending": // whether a dead one holds it is for a relay to say
		queueBlocker(b, m.Destination, *m.Key, m.Seq, &r.HeldBy, "retrying")
	case "retrying", "dead":
		queueHeld(b, m.Destination, *m.Key, m.Seq, &r.Holds)
	}
}
