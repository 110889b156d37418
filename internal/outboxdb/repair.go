package outboxdb

import (
	"context"
	"errors"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Target is a message that a repair has chosen, as it was then.
type Target struct {
	ID      uuid.UUID
	Seq     int64
	Lane    int
	Actions int32 // how many operators' actions had changed it
	Dead    bool
}

// Target is what a repair needs to find the message, and to see that nobody has touched it since.
func (m *Message) Target() Target {
	return Target{ID: uuid.MustParse(m.ID), Seq: m.Seq, Lane: m.Lane, Actions: m.Actions, Dead: m.Status == "dead"}
}

// Identity tells a confirmation from every other. One that shares its Ticket or
// what it has Seen with an action on record is a repeat of that action.
type Identity struct {
	// Opened is when its preview was first opened, by the database's clock.
	Opened time.Time `json:"opened,omitzero"`
	Ticket string    `json:"ticket,omitempty"` // stands for that opening
	Seen   string    `json:"seen,omitempty"`   // stands for the messages, as they were shown
}

// Selection is what goes on record of a repair's messages. An action that is
// to happen once, and be followed, has more than the filter.
type Selection struct {
	Filter
	Identity
	Total    int64       `json:"total,omitempty"`
	Followed []uuid.UUID `json:"followed,omitempty"` // the first MostFollowed
}

// ErrRepeat means that an action with this identity is on record. Nothing was changed again.
var ErrRepeat = errors.New("this was confirmed before")

// Repair is a retry, discard or replay in one destination.
type Repair struct {
	store       Store
	verb        Verb
	destination string
	selection   Selection
	by          Operator
	action      int64 // zero until it is on record
}

// NewRepair changes only messages of the selection's statuses.
func (s Store) NewRepair(verb Verb, destination string, selection Selection, by Operator) *Repair {
	return &Repair{store: s, verb: verb, destination: destination, selection: selection, by: by}
}

// Action returns the id of its record, or zero if it has none.
func (r *Repair) Action() int64 { return r.action }

var recordActionSQL, thisAction = statement("record_action"), statement("this_action")

// Change waits for the one lane that the targets share, and changes those that are
// still as they were. It returns their seqs. The first call puts the action on
// record in the same transaction, so one that fails at once can be confirmed again.
func (r *Repair) Change(ctx context.Context, targets []Target) (changed []int64, err error) {
	var seqs, dead []int64
	var actions []int32
	for _, t := range targets {
		seqs, actions = append(seqs, t.Seq), append(actions, t.Actions)
		if t.Dead {
			dead = append(dead, t.Seq)
		}
	}
	var action int64
	err = r.store.operate(ctx, func(b *pgx.Batch) {
		r.store.db.waitForLane(b, r.destination, targets[0].Lane)
		// Someone else's lock on a row must not keep the lane from the relays for long.
		b.Queue(`SET LOCAL lock_timeout = '2s'`)
		r.queueRecord(b)
		// The verb's file defines the rows "changed".
		oneRow(b.Queue(`WITH `+statement(string(r.verb))+`
			UPDATE outbox.actions SET messages = messages + (SELECT count(*) FROM changed) WHERE id = `+thisAction+`
			RETURNING id, ARRAY(SELECT seq FROM changed ORDER BY seq)`,
			r.destination, idsOf(targets), seqs, r.selection.Statuses, actions, dead), &action, &changed)
		r.store.db.ring(b)
	})
	switch {
	case err != nil:
		return nil, err
	case action == 0 && r.action == 0 && r.selection.Seen != "":
		return nil, ErrRepeat
	case action == 0:
		return nil, errors.New("the action's row in outbox.actions is gone or hidden from this role")
	}
	r.action = action
	return changed, nil
}

// queueRecord tells the transaction's later statements which action they are a part of.
func (r *Repair) queueRecord(b *pgx.Batch) {
	if r.action != 0 {
		b.Queue(`SELECT set_config('relay.action', $1::bigint::text, true)`, r.action)
		return
	}
	id := r.selection.Identity
	if id.Seen != "" {
		r.store.db.takeTurn(b, id.Seen)
	}
	b.Queue(recordActionSQL, r.destination, r.verb, id.Opened, id.Ticket, id.Seen, r.by.Name, r.by.Reason, r.selection)
}

// takeTurn waits for the other transactions that are about to record the same thing.
func (db *DB) takeTurn(b *pgx.Batch, subject string) {
	b.Queue(`SELECT pg_advisory_xact_lock(hashtextextended($1::text COLLATE "C", $2::bigint))`, subject, int64(db.lockSpace)+1)
}

// Unsent counts the targets that wait for a relay, and those that are dead.
func (r *Repair) Unsent(ctx context.Context, targets []Target) (waiting, dead int, err error) {
	err = r.store.read(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(`
			SELECT count(*) FILTER (WHERE status IN ('pending', 'retrying', 'held')), count(*) FILTER (WHERE status = 'dead')
			FROM outbox.messages WHERE id = ANY ($2::uuid[]) AND destination || '' = $1`, r.destination, idsOf(targets)), &waiting, &dead)
	})
	return waiting, dead, err
}

func idsOf(targets []Target) (ids []pgtype.UUID) {
	for _, t := range targets {
		ids = append(ids, pgtype.UUID{Bytes: t.ID, Valid: true})
	}
	return ids
}
