package outboxdb

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// Verb is a kind of action.
type Verb string

// The verbs that change messages.
const (
	Retry   Verb = "retry"
	Discard Verb = "discard"
	Replay  Verb = "replay"
)

// Operator says who asks for a change, and why. A discard needs a reason.
type Operator struct {
	Name   string
	Reason string
}

// Check refuses what cannot go on record for this verb.
func (o Operator) Check(verb Verb) error {
	const maxName, maxReason = 255, 2000
	switch {
	case strings.TrimSpace(o.Name) == "":
		return Invalid("the operator's name is empty: it goes on record")
	case verb == Discard && strings.TrimSpace(o.Reason) == "":
		return Invalid("a discard needs a reason: it goes on record")
	case len(o.Name) > maxName || len(o.Reason) > maxReason:
		return Invalid("the name may have %d bytes and the reason %d: shorten them", maxName, maxReason)
	}
	return CheckText(o.Name, o.Reason)
}

// Action is a row of outbox.actions.
type Action struct {
	At     time.Time `json:"at"`
	Verb   Verb      `json:"action"`
	Actor  string    `json:"actor"`
	Role   string    `json:"role"` // in the database
	Reason string    `json:"reason"`
}

const actionColumns = `at, action, actor, role, coalesce(reason, '')`

func (a *Action) fields() []any { return []any{instant{&a.At}, &a.Verb, &a.Actor, &a.Role, &a.Reason} }

// By says who did it, and why.
func (a *Action) By() string {
	if a.Actor == "" {
		return "by hand"
	}
	text := "by " + a.Actor
	if a.Role != "" {
		text += " (role " + a.Role + ")"
	}
	if a.Reason != "" {
		text += ": " + a.Reason
	}
	return text
}

func queuePause(b *pgx.Batch, destination string, paused **Action) {
	action := &Action{}
	eachRow(b.Queue(`
		SELECT p.since, 'pause', coalesce(a.actor, ''), coalesce(a.role, ''), coalesce(a.reason, '')
		FROM outbox.pauses p LEFT JOIN outbox.actions a ON a.id = p.action_id WHERE p.destination = $1`, destination),
		action.fields(), func() { *paused = action })
}

const pauseSQL = `
	WITH action AS (
		INSERT INTO outbox.actions (destination, action, actor, reason)
		SELECT $1::text, 'pause', $2, nullif($3, '') WHERE NOT EXISTS (SELECT FROM outbox.pauses WHERE destination = $1::text)
		RETURNING id)
	INSERT INTO outbox.pauses (destination, action_id) SELECT $1::text, id FROM action ON CONFLICT DO NOTHING RETURNING true`

const resumeSQL = `
	WITH gone AS (DELETE FROM outbox.pauses WHERE destination = $1 RETURNING destination)
	INSERT INTO outbox.actions (destination, action, actor, reason)
	SELECT destination, 'resume', $2, nullif($3, '') FROM gone RETURNING true`

// Pause stops every relay from claiming the destination's messages, and
// returns once their claims have ended. It reports false if it was paused already.
func (s Store) Pause(ctx context.Context, destination string, by Operator) (changed bool, err error) {
	if changed, err = s.toggle(ctx, pauseSQL, destination, by); err != nil {
		return false, err
	}
	// Raising a lane's generation waits for the claim that holds it, and voids the
	// next claim of a relay that has not seen the pause. Each lane has its own
	// transaction, since relays need the locks of the others to finish.
	for lane := range Lanes {
		err := s.operate(ctx, func(b *pgx.Batch) {
			s.db.waitForLane(b, destination, lane)
			b.Queue(`UPDATE outbox.lanes SET generation = generation + 1 WHERE destination = $1 AND lane = $2`, destination, lane)
		})
		if err != nil {
			return changed, fmt.Errorf("the pause stands, but a batch may still be in flight; pause again to wait for it: %w", err)
		}
	}
	return changed, nil
}

// Resume ends a pause. It reports false if there was none.
func (s Store) Resume(ctx context.Context, destination string, by Operator) (changed bool, err error) {
	return s.toggle(ctx, resumeSQL, destination, by)
}

func (s Store) toggle(ctx context.Context, sql, destination string, by Operator) (changed bool, err error) {
	if destination == "" {
		return false, Invalid("name a destination")
	}
	const maxDestination = 255
	if sql == pauseSQL && len(destination) > maxDestination {
		return false, Invalid("the destination has %d bytes, over the limit of %d", len(destination), maxDestination)
	}
	if err := cmp.Or(CheckText(destination), by.Check("")); err != nil {
		return false, err
	}
	err = s.operate(ctx, func(b *pgx.Batch) {
		s.db.takeTurn(b, "pause "+destination)
		oneRow(b.Queue(sql, destination, by.Name, by.Reason), &changed)
		s.db.ring(b)
	})
	return changed && err == nil, err
}

// Resumed returns the action that ended the destination's last pause, or nil if that is long ago.
func (s Store) Resumed(ctx context.Context, destination string) (resumed *Action, err error) {
	err = s.read(ctx, func(b *pgx.Batch) {
		var a Action
		eachRow(b.Queue(`SELECT `+actionColumns+` FROM (SELECT * FROM outbox.actions ORDER BY id DESC LIMIT 1000) latest
			WHERE destination = $1 AND action = 'resume' ORDER BY id DESC LIMIT 1`, destination), a.fields(), func() { resumed = &a })
	})
	return resumed, err
}

// Paused returns the pause that a destination is under, or nil.
func (s Store) Paused(ctx context.Context, destination string) (paused *Action, err error) {
	err = s.read(ctx, func(b *pgx.Batch) { queuePause(b, destination, &paused) })
	return paused, err
}
