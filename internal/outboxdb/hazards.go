package outboxdb

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// Hazard is something about the database that puts a guarantee at risk. Relays,
// `relay status` and `relay doctor` all take their words from here.
type Hazard struct {
	Cause string
	SQL   string // mends it
	Halts bool   // relays send nothing while it lasts
	// Blinds means that it hides rows from this session's role, which is no relay's.
	Blinds bool
}

// ErrHalted is matched by the errors that name a hazard.
var ErrHalted = errors.New("the relay cannot keep its guarantees")

// Problem says what is wrong, and what follows from it.
func (h Hazard) Problem() string {
	switch {
	case h.Halts:
		return h.Cause + ", so the relay sends nothing"
	case h.Blinds:
		return h.Cause + ", so what this role is shown may be incomplete"
	}
	return h.Cause
}

// Remedy says what to run.
func (h Hazard) Remedy() string { return "As the schema's owner: " + h.SQL }

type haltError struct{ Hazard }

func (e haltError) Error() string      { return e.Problem() + ". " + e.Remedy() }
func (haltError) Is(target error) bool { return target == ErrHalted }

// halt returns an error with a line for each hazard that halts relays, or nil.
func halt(hazards []Hazard) error {
	var causes []error
	for _, h := range hazards {
		if h.Halts {
			causes = append(causes, haltError{h})
		}
	}
	return errors.Join(causes...)
}

var catalogHazardsSQL, renumberSQL = statement("hazards/catalog"), statement("hazards/renumber")

// renumbering is one line of SQL that renumbers the rows that the clause picks, in its order.
func (db *DB) renumbering(clause string) string {
	return db.bind(strings.Join(strings.Fields(strings.Replace(renumberSQL, "NEWER", clause, 1)), " "))
}

// sender runs queued statements in one round trip.
type sender func(context.Context, func(*pgx.Batch)) error

func (db *DB) catalogHazards(ctx context.Context, send sender, asRelay bool) (hazards []Hazard, err error) {
	err = send(ctx, func(b *pgx.Batch) {
		var h Hazard
		eachRow(b.Queue(catalogHazardsSQL, asRelay, db.renumbering(`ORDER BY created_at`)),
			[]any{&h.Cause, &h.SQL, &h.Halts, &h.Blinds}, func() { hazards = append(hazards, h) })
	})
	return hazards, err
}

// hazards returns all that concern a destination, those that halt relays first.
func (db *DB) hazards(ctx context.Context, send sender, destination string, asRelay bool) ([]Hazard, setback, error) {
	hazards, err := db.catalogHazards(ctx, send, asRelay)
	if err != nil || halt(hazards) != nil {
		return hazards, setback{}, err // the rows or their seqs are not to be trusted
	}
	s, err := findSetback(ctx, send, destination)
	if s.lasts {
		hazards = slices.Insert(hazards, 0, Hazard{
			Cause: "the sequence went back behind unsent rows, and newer ones would pass them",
			SQL:   db.renumbering(`AND ` + statement("written") + ` > cut ORDER BY seq`), Halts: true,
		})
	}
	return hazards, s, err
}

// run is the sender of an open transaction.
func (tx *transaction) run(ctx context.Context, queue func(*pgx.Batch)) error {
	b := &pgx.Batch{}
	queue(b)
	return tx.send(ctx, b)
}

// Hazards returns those of a destination.
func (x Exam) Hazards(ctx context.Context, destination string) ([]Hazard, error) {
	hazards, _, err := x.tx.db.hazards(ctx, x.tx.run, destination, false)
	return hazards, err
}

// check fails with ErrHalted while a hazard forbids claims.
func (q *Queue) check(ctx context.Context) error {
	hazards, s, err := q.hazards(ctx, q.transact, q.destination, true)
	if err == nil {
		err = q.note(ctx, s)
	}
	return errors.Join(halt(hazards), err)
}

// signs are what a poll sees, at next to no cost, of the hazards.
type signs struct {
	oddSequence, rowsBeyond bool
	rowSecurity             bool // it applies to this role, though its policies may hide nothing
}

const signsSQL = `
	(SELECT seqcache <> 1 OR seqcycle OR seqincrement < 0 FROM pg_sequence WHERE seqrelid = 'outbox.messages_seq_seq'::regclass),
	row_security_active('outbox.messages'::regclass) OR row_security_active('outbox.lanes'::regclass)
	OR row_security_active('outbox.pauses'::regclass) OR row_security_active('outbox.epoch'::regclass)`

// policyInterval is how long policies that were found to hide nothing are trusted.
const policyInterval = 3 * time.Second

// follow makes the checks that a poll's signs call for.
func (q *Queue) follow(ctx context.Context, s signs) error {
	if s.oddSequence || s.rowsBeyond {
		return q.check(ctx)
	}
	if read := q.policiesRead.Load(); !s.rowSecurity || (read != nil && time.Since(*read) < policyInterval) {
		return nil
	}
	hazards, err := q.catalogHazards(ctx, q.transact, true)
	if err = errors.Join(halt(hazards), err); err == nil {
		q.policiesRead.Store(new(time.Now()))
	}
	return err
}
