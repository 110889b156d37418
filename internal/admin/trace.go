package admin

import (
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"
)

// MaxBody is how many bytes of a body a trace carries.
const MaxBody = 64 << 10

// Trace is the story of a message in one destination.
type Trace struct {
	Message     Message         `json:"message"`
	Exchange    string          `json:"exchange"`
	Type        string          `json:"type"`
	ContentType string          `json:"content_type"`
	Headers     json.RawMessage `json:"headers"` // an object, or nil
	// Body is the first MaxBody bytes, or nil for a tombstone. Text may be cut within a character.
	Body      []byte `json:"body_base64"`
	BodyBytes int    `json:"body_bytes"`
	Binary    bool   `json:"binary"` // it came as payload_binary

	// Timeline is what happened, in order, then the steps that have no evidence.
	Timeline []Event  `json:"timeline"`
	HeldBy   *Message `json:"held_by"` // the retrying or dead message ahead of it
	Holds    Count    `json:"holds"`   // the held messages behind it
	Next     string   `json:"next"`    // what an operator can do, if anything

	now, closedAt, firstSentAt, nextAttemptAt time.Time

	failures   []byte
	actionIDs  []int64
	actions    []Action
	paused     *Action
	relays     int
	everServed bool
}

// Event is a step in a message's story.
type Event struct {
	// Step is written, failed, retry, discard, replay, confirmed, expired,
	// unconfirmed, processed, parked or consumed.
	Step string `json:"step"`
	// Evidence is false for a step of which there is no record. At is then zero.
	Evidence bool      `json:"evidence"`
	At       time.Time `json:"at,omitzero"`
	Text     string    `json:"text"`
}

// substr reads only the start of a large value. It counts text in characters.
const traceSQL = `
	SELECT ` + messageColumns + `, coalesce(exchange, ''), coalesce(type, ''), coalesce(content_type, ''), headers::text,
	       substr(coalesce(substr(payload_binary, 1, $3), convert_to(substr(payload, 1, $3), 'UTF8')), 1, $3),
	       coalesce(octet_length(payload), octet_length(payload_binary), 0), payload_binary IS NOT NULL,
	       now(), closed_at, first_sent_at, next_attempt_at, failures::text, array_remove(action_ids, NULL)
	FROM outbox.messages WHERE id = $1 AND $2 IN ('', destination) ORDER BY id, destination LIMIT $4::int`

// Trace returns one story for each destination that has the id, or for the one
// that is named. It returns none if there is no such message.
func (a *Admin) Trace(ctx context.Context, id, destination string) ([]Trace, error) {
	id, err := ParseID(id)
	if err != nil {
		return nil, err
	}
	if err := checkText(destination); err != nil {
		return nil, err
	}
	traces := []Trace{}
	err = a.transact(ctx, reading, func(b *pgx.Batch) {
		var t Trace
		eachRow(b.Queue(traceSQL, id, destination, MaxBody, maxDestinations), append(t.Message.fields(),
			&t.Exchange, &t.Type, &t.ContentType, (*[]byte)(&t.Headers), &t.Body, &t.BodyBytes, &t.Binary, instant{&t.now},
			instant{&t.closedAt}, instant{&t.firstSentAt}, instant{&t.nextAttemptAt}, &t.failures, &t.actionIDs,
		), func() { traces = append(traces, t) })
	})
	if err != nil || len(traces) == 0 {
		return traces, err
	}

	var connections []string
	err = a.transact(ctx, reading, func(b *pgx.Batch) {
		var name string
		eachRow(b.Queue(connectionsSQL), []any{&name}, func() { connections = append(connections, name) })
		for i := range traces {
			traces[i].queueContext(b)
		}
	})
	if err != nil {
		return nil, err
	}
	for i := range traces {
		t := &traces[i]
		t.relays = countRelays(t.Message.Destination, connections)
		t.tell()
	}
	return traces, nil
}

func (t *Trace) queueContext(b *pgx.Batch) {
	m := &t.Message
	var action Action
	eachRow(b.Queue(`SELECT at, action, actor, role, coalesce(reason, '') FROM outbox.actions WHERE id = ANY ($1) ORDER BY id`, t.actionIDs),
		action.fields(), func() { t.actions = append(t.actions, action) })
	queuePause(b, m.Destination, &t.paused)
	oneRow(b.Queue(`SELECT EXISTS (SELECT FROM outbox.lanes WHERE destination = $1)`, m.Destination), &t.everServed)
	if m.Key == nil {
		return
	}
	switch m.Status {
	case "held", "pending":
		queueBlocker(b, m.Destination, *m.Key, m.Seq, &t.HeldBy)
	case "retrying", "dead":
		queueHeld(b, m.Destination, *m.Key, m.Seq, &t.Holds)
	}
}
