package outboxdb

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Erase is the verb under which an erasure goes on record.
const Erase Verb = "erase"

// State is the status to show: an erased message keeps a final one, which alone would mislead.
func (m Message) State() string {
	if m.ErasedAt.IsZero() {
		return m.Status
	}
	return "erased"
}

// Erasable is a message as it was before its erasure.
type Erasable struct {
	ID          uuid.UUID `json:"id"`
	Destination string    `json:"destination"`
	Status      string    `json:"status"`
	// Delivery is sent, unsent, or tried: an attempt may have arrived.
	Delivery string `json:"delivery"`

	Seq     int64   `json:"-"`
	Lane    int     `json:"-"`
	Erased  bool    `json:"-"` // by an earlier command
	Actions []int64 `json:"-"`
	Key     *string `json:"-"`
}

func (e *Erasable) fields() []any {
	return []any{(*[16]byte)(&e.ID), &e.Destination, &e.Status, &e.Delivery, &e.Seq, &e.Lane, &e.Erased, &e.Actions}
}

var (
	erasableColumns, erasableOfKeySQL = statement("erasable"), statement("erasable_of_key")
	eraseSQL, hiddenFromEraserSQL     = statement("erase"), statement("hidden_from_eraser")
)

// Erasables returns up to most messages with a cleaned filter's key or else its ids,
// whatever their destination and status. It fails rather than look at a part of the rows.
func (s Store) Erasables(ctx context.Context, f Filter, most int) (found []Erasable, err error) {
	var hidden []string
	err = s.read(ctx, func(b *pgx.Batch) {
		var table string
		eachRow(b.Queue(hiddenFromEraserSQL), []any{&table}, func() { hidden = append(hidden, table) })
		e := Erasable{Key: f.Key}
		keep := func() { found = append(found, e) }
		if f.Key != nil {
			eachRow(b.Queue(erasableOfKeySQL, *f.Key, most), e.fields(), keep)
		} else {
			eachRow(b.Queue(`SELECT `+erasableColumns+`, key FROM outbox.messages WHERE id = ANY ($1::uuid[]) LIMIT $2::bigint`, f.IDs, most),
				append(e.fields(), &e.Key), keep)
		}
	})
	if len(hidden) > 0 {
		return nil, fmt.Errorf("row-level security can hide rows of %s from this role, and an erasure would miss them; "+
			"use a role that bypasses it, or give this one a policy of USING (true)", strings.Join(hidden, " and "))
	}
	return found, err
}

// Note is what an operator wrote into a row of outbox.actions.
type Note struct {
	ID          int64
	Destination string
	Messages    int64 // how many it changed
	Reason      string
	Selection   any // decoded JSON
}

// EachNote calls fn with every action that has a reason or a selection.
func (s Store) EachNote(ctx context.Context, fn func(Note)) error {
	const pageRows = 1000
	for after, rows := int64(0), pageRows; rows == pageRows; {
		rows = 0
		if err := s.read(ctx, func(b *pgx.Batch) {
			var n Note
			eachRow(b.Queue(`SELECT id, destination, messages, coalesce(reason, ''), selection FROM outbox.actions
				WHERE id > $1 AND (reason IS NOT NULL OR selection IS NOT NULL) ORDER BY id LIMIT $2::int`, after, pageRows),
				[]any{&n.ID, &n.Destination, &n.Messages, &n.Reason, &n.Selection}, func() {
					fn(n)
					after, rows, n = n.ID, rows+1, Note{}
				})
		}); err != nil {
			return err
		}
	}
	return nil
}

// eraserGrants are those of docs/schema.md.
var eraserGrants = slices.Concat(operatorGrants, []string{
	`UPDATE (topic, exchange, key, payload, payload_binary, type, content_type, headers, properties, size, last_error, failures, expires_at, erased_at) ON outbox.messages`,
	`UPDATE (reason, selection) ON outbox.actions`,
})

// Erasure is one that is on record.
type Erasure struct {
	store   Store
	actions map[string]*int64 // by destination
}

// StartErasure puts it on record in each destination, and rewrites the notes. The record has
// no selection, since an id can be derived from personal data too.
func (s Store) StartErasure(ctx context.Context, destinations []string, notes []Note, by Operator) (*Erasure, error) {
	e, rewritten := &Erasure{s, map[string]*int64{}}, 0
	err := s.writeWith(ctx, eraserGrants, func(b *pgx.Batch) {
		// It changes nothing, but a missing grant fails here and leaves no record.
		b.Queue(eraseSQL, "", []pgtype.UUID{}, 0)
		for _, destination := range destinations {
			e.actions[destination] = new(int64)
			oneRow(b.Queue(`INSERT INTO outbox.actions (destination, action, actor, reason) VALUES ($1, $2, $3, nullif($4, '')) RETURNING id`,
				destination, Erase, by.Name, by.Reason), e.actions[destination])
		}
		for _, n := range notes {
			countRows(b.Queue(`UPDATE outbox.actions SET reason = nullif($2, ''), selection = nullif($3::jsonb, 'null') WHERE id = $1`,
				n.ID, n.Reason, n.Selection), &rewritten)
		}
	})
	if err == nil && rewritten < len(notes) {
		err = skippedErasure(len(notes)-rewritten, "actions")
	}
	return e, err
}

// Erase waits for the one lane that the messages share, and empties them. It returns
// those that still existed, as they were once no relay had them in flight.
func (e *Erasure) Erase(ctx context.Context, messages []Erasable) (found map[uuid.UUID]Erasable, err error) {
	const these = ` FROM outbox.messages WHERE id = ANY ($2::uuid[]) AND destination || '' = $1`
	destination, ids, left := messages[0].Destination, make([]pgtype.UUID, len(messages)), 0
	for i, m := range messages {
		ids[i] = pgtype.UUID{Bytes: m.ID, Valid: true}
	}
	found = map[uuid.UUID]Erasable{}
	err = e.store.write(ctx, func(b *pgx.Batch) {
		e.store.db.waitForLane(b, destination, messages[0].Lane)
		// Someone else's lock on a row must not keep the lane from the relays for long.
		b.Queue(`SET LOCAL lock_timeout = '2s'`)
		var m Erasable
		eachRow(b.Queue(`SELECT `+erasableColumns+these+` FOR UPDATE`, destination, ids), m.fields(), func() { found[m.ID] = m })
		b.Queue(eraseSQL, destination, ids, e.actions[destination])
		oneRow(b.Queue(`SELECT count(*)`+these+` AND (erased_at IS NULL OR num_nonnulls(key, payload, payload_binary, headers, properties) > 0)`,
			destination, ids), &left)
		e.store.db.ring(b)
	})
	if SQLState(err) == "55P03" {
		err = fmt.Errorf("another transaction keeps one of the messages locked; let it end: %w", err)
	} else if err == nil && left > 0 {
		err = skippedErasure(left, "messages")
	}
	return found, err
}

func skippedErasure(rows int, table string) error {
	return fmt.Errorf("the database kept %d of the rows in the table %s as they were; drop the trigger or rule that stands in the way, and erase again", rows, table)
}
