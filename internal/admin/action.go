package admin

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// Verb is a kind of action.
type Verb string

// The verbs that Preview takes.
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

func (o Operator) check(verb Verb) error {
	const maxName, maxReason = 255, 2000
	switch {
	case strings.TrimSpace(o.Name) == "":
		return invalid("the operator's name is empty: it goes on record")
	case verb == Discard && strings.TrimSpace(o.Reason) == "":
		return invalid("a discard needs a reason: it goes on record")
	case len(o.Name) > maxName || len(o.Reason) > maxReason:
		return invalid("the name may have %d bytes and the reason %d: shorten them", maxName, maxReason)
	}
	return checkText(o.Name, o.Reason)
}

// Action is a row of outbox.actions.
type Action struct {
	At     time.Time `json:"at"`
	Verb   Verb      `json:"action"`
	Actor  string    `json:"actor"`
	Role   string    `json:"role"` // in the database
	Reason string    `json:"reason"`
}

func (a *Action) fields() []any { return []any{instant{&a.At}, &a.Verb, &a.Actor, &a.Role, &a.Reason} }

func (a *Action) by() string {
	if a.Actor == "" {
		return "by hand"
	}
	text := fmt.Sprintf("by %s (role %s)", a.Actor, a.Role)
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

// Of two pauses at once, both go on record and the first stands.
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
func (a *Admin) Pause(ctx context.Context, destination string, by Operator) (changed bool, err error) {
	if changed, err = a.toggle(ctx, pauseSQL, destination, by); err != nil {
		return false, err
	}
	// A relay that has not seen the pause claims with an old generation. One
	// lane at a time, since relays need the locks of the others to finish.
	for lane := range outboxdb.Lanes {
		err := a.transact(ctx, writing, func(b *pgx.Batch) {
			b.Queue(`UPDATE outbox.lanes SET generation = generation + 1 WHERE destination = $1 AND lane = $2`, destination, lane)
		})
		if err != nil {
			return changed, fmt.Errorf("the pause stands, but a batch may still be in flight; pause again to wait for it: %w", err)
		}
	}
	return changed, nil
}

// Resume ends a pause. It reports false if there was none.
func (a *Admin) Resume(ctx context.Context, destination string, by Operator) (changed bool, err error) {
	return a.toggle(ctx, resumeSQL, destination, by)
}

func (a *Admin) toggle(ctx context.Context, sql, destination string, by Operator) (changed bool, err error) {
	if destination == "" {
		return false, invalid("name a destination")
	}
	if err := checkText(destination); err != nil {
		return false, err
	}
	if err := by.check(""); err != nil {
		return false, err
	}
	err = a.transact(ctx, writing, func(b *pgx.Batch) {
		oneRow(b.Queue(sql, destination, by.Name, by.Reason), &changed)
		b.Queue(`NOTIFY outbox`)
	})
	return changed && err == nil, err
}
