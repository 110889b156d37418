package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// MostFollowed is how many of an action's messages are looked up one by one.
const MostFollowed = 10_000

// Fate is what has become of some of the messages that an action was meant for.
type Fate struct {
	Status   string `json:"status"`
	Messages int64  `json:"messages"`
	// Example is one's id, and Error one's last error.
	Example string `json:"example"`
	Error   string `json:"-"`
	// Changed is whether the action changed them.
	Changed  bool `json:"-"`
	Replayed bool `json:"-"`
	// Other is the action that changed them last, if that is another and a later one.
	Other *Action `json:"changed_by"`
}

const (
	fateColumns = `id, status, replays, action_ids, last_error`
	// OFFSET 0 leaves the primary key as the only way in.
	subjectByID = `SELECT ` + fateColumns + ` FROM (
		SELECT destination, ` + fateColumns + ` FROM outbox.messages WHERE id = ANY ($2::uuid[]) OFFSET 0) m WHERE destination = $1`
	// Failing messages have an index, so all of them are found, however many the action changed.
	subjectFailingToo = subjectByID + ` AND NOT (status IN ('retrying', 'dead') AND coalesce($3::bigint = ANY (action_ids), false))
		UNION ALL SELECT ` + fateColumns + ` FROM outbox.messages
		WHERE destination = $1 AND status IN ('retrying', 'dead') AND $3::bigint = ANY (action_ids)`
)

var fatesSQL, sameActionSQL = statement("fates"), statement("same_action")

func queueFates(b *pgx.Batch, subject, destination string, ids []string, action int64, since time.Time, fates *[]Fate) {
	var f Fate
	var other Action
	eachRow(b.Queue(`WITH subject AS (`+subject+`) `+fatesSQL, destination, ids, action, since),
		append([]any{&f.Status, &f.Changed, &f.Replayed, &f.Messages, &f.Example, &f.Error}, other.fields()...), func() {
			if f.Other = nil; other.Verb != "" {
				f.Other = new(other)
			}
			*fates = append(*fates, f)
		})
}

// Fates says what has become of messages, and who has changed them since a time.
// It leaves out those that are no longer in the outbox.
func (s Store) Fates(ctx context.Context, destination string, ids []string, since time.Time) (fates []Fate, err error) {
	err = s.read(ctx, func(b *pgx.Batch) { queueFates(b, subjectByID, destination, ids, 0, since, &fates) })
	return fates, err
}

// ActionWith returns the id of the action that a confirmation would repeat, or zero.
func (s Store) ActionWith(ctx context.Context, verb Verb, destination string, id Identity) (action int64, err error) {
	if err := CheckText(id.Ticket, id.Seen); err != nil {
		return 0, err
	}
	err = s.read(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(sameActionSQL, destination, verb, id.Opened, id.Ticket, id.Seen), &action)
	})
	return action, err
}

// ActionsSince returns the latest few that changed messages of a destination, the newest first.
func (s Store) ActionsSince(ctx context.Context, destination string, since time.Time) (actions []Action, err error) {
	err = s.read(ctx, func(b *pgx.Batch) {
		var a Action
		eachRow(b.Queue(`SELECT `+actionColumns+` FROM (SELECT * FROM outbox.actions ORDER BY id DESC LIMIT 1000) latest
			WHERE destination = $1 AND at >= $2 AND messages > 0 ORDER BY id DESC LIMIT 5`, destination, since),
			a.fields(), func() { actions = append(actions, a) })
	})
	return actions, err
}

// Outcome is an action that was confirmed once, and what has become of its messages.
type Outcome struct {
	Action
	Service
	Now time.Time
	// Total is how many messages it was meant for, and Changed how many of them it has changed.
	Total, Changed int64
	// Fates covers the first MostFollowed that are still in the outbox, and all that it changed and that fail.
	Fates []Fate
}

// Outcome returns nil unless the destination has such an action on record.
func (s Store) Outcome(ctx context.Context, destination string, action int64) (*Outcome, error) {
	var o Outcome
	var followed []string
	var opened time.Time
	err := s.read(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(`SELECT `+actionColumns+`, (selection ->> 'total')::bigint, (selection ->> 'opened')::timestamptz, selection -> 'followed'
			FROM outbox.actions WHERE id = $1 AND destination = $2 AND selection ? 'followed'`, action, destination),
			append(o.fields(), &o.Total, instant{&opened}, &followed)...)
	})
	if err != nil || o.Verb == "" {
		return nil, err
	}
	subject := subjectByID
	if o.Total > int64(len(followed)) && o.Verb != Discard {
		subject = subjectFailingToo
	}
	return &o, s.read(ctx, func(b *pgx.Batch) {
		// In the messages' snapshot, since the action may still be running.
		oneRow(b.Queue(`SELECT messages, now() FROM outbox.actions WHERE id = $1`, action), &o.Changed, instant{&o.Now})
		queueFates(b, subject, destination, followed, action, opened, &o.Fates)
		s.db.queueService(b, destination, &o.Service)
	})
}

// Service says whether anything sends a destination's messages.
func (s Store) Service(ctx context.Context, destination string) (service Service, err error) {
	err = s.read(ctx, func(b *pgx.Batch) { s.db.queueService(b, destination, &service) })
	return service, err
}
