package inboxdb

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"time"
	"unicode/utf8"
)

// Reasons are the values of inbox.parked.reason.
var Reasons = []string{"failed", "crashed", "waiting", "no_id", "corrupt", "conflict", "too_old"}

// States say who a message is waiting for: an operator, or a consumer after a failure or before any.
var States = []string{"parked", "retrying", "waiting"}

// ErrNotFound means that an id is not in inbox.parked. Nothing was changed.
var ErrNotFound = errors.New("no parked message has the id")

// Filter chooses messages. A field left at zero matches any.
type Filter struct {
	IDs              []int64
	Consumer, Reason string
	State            string // one of States
	IDOrKey          string // the message's own id, or its key
	IDStart          string // the start of the message's own id, in lower case
}

// args are the first of a statement that has matches.
func (f Filter) args(more ...any) []any {
	return append([]any{f.IDs, f.Consumer, f.Reason, f.State, []string{f.IDOrKey, f.IDStart}}, more...)
}

const (
	matches = `($1::bigint[] IS NULL OR p.id = ANY ($1)) AND $2::text IN ('', p.consumer) AND $3::text IN ('', p.reason)
		AND $4::text IN ('', CASE WHEN p.run_after IS NULL THEN 'parked' WHEN p.reason = 'waiting' THEN 'waiting' ELSE 'retrying' END)
		AND (($5::text[])[1] IN ('', p.message_id) OR p.key = convert_to(($5::text[])[1], 'UTF8'))
		AND (($5::text[])[2] = '' OR starts_with(lower(p.message_id), ($5::text[])[2]))`
	// sameKey holds for the messages f of p's key. Follow it with inKeyOrder.
	sameKey    = `f.consumer = p.consumer AND sha256(f.key) BETWEEN sha256(p.key) AND sha256(p.key)`
	inKeyOrder = ` ORDER BY sha256(f.key), f.id`
	// firstOfKey is the oldest parked message of p's key.
	firstOfKey = `(SELECT f.id FROM inbox.parked f WHERE ` + sameKey + inKeyOrder + ` LIMIT 1)`

	summaryColumns = `p.id, p.consumer, p.reason, coalesce(p.error, ''), p.attempts, p.parked_at, p.run_after,
		nullif(` + firstOfKey + `, p.id), coalesce(p.message_id, ''), coalesce(p.topic, ''), p.key, coalesce(p.type, ''), p.xmin::text`
)

// Bytes is a string in JSON, or {"base64": "..."} if it is not UTF-8.
type Bytes []byte

func (b Bytes) String() string { return string(b) }

// MarshalJSON implements json.Marshaler.
func (b Bytes) MarshalJSON() ([]byte, error) {
	switch {
	case b == nil:
		return []byte("null"), nil
	case utf8.Valid(b):
		return json.Marshal(string(b))
	}
	return json.Marshal(map[string][]byte{"base64": b})
}

// Summary is a parked message without its bulk.
type Summary struct {
	ID        int64      `json:"id"`
	Consumer  string     `json:"consumer"`
	Reason    string     `json:"reason"`
	Error     string     `json:"error"`
	Attempts  int        `json:"attempts"`
	ParkedAt  time.Time  `json:"parked_at"`
	RunAfter  *time.Time `json:"run_after"` // nil: it waits for an operator
	Behind    *int64     `json:"behind"`    // the oldest parked message of its key, if that is another
	MessageID string     `json:"message_id"`
	Topic     string     `json:"topic"`
	Key       Bytes      `json:"key"`
	Type      string     `json:"type"`
	Version   string     `json:"-"` // changes with each write
}

// Message is a parked message, whole.
type Message struct {
	Summary
	ContentType string          `json:"content_type"`
	Headers     json.RawMessage `json:"headers"`
	Body        Bytes           `json:"body"`
}

// Page is a part of the list.
type Page struct {
	Messages  []Summary `json:"messages"`
	NextAfter *int64    `json:"next_after"` // nil on the last page
}

// List returns up to limit messages with ids above after, oldest first.
func (s Store) List(ctx context.Context, f Filter, after int64, limit int) (Page, error) {
	found, err := collect[Summary](ctx, s, `SELECT `+summaryColumns+` FROM inbox.parked p WHERE `+matches+` AND p.id > $6 ORDER BY p.id LIMIT $7`,
		f.args(after, limit+1)...)
	if len(found) > limit {
		return Page{found[:limit], &found[limit-1].ID}, err
	}
	return Page{Messages: found}, err
}

// Get returns one message.
func (s Store) Get(ctx context.Context, id int64) (Message, error) {
	found, err := collect[Message](ctx, s, `SELECT `+summaryColumns+`, coalesce(p.content_type, ''), coalesce(p.headers, '{}'), p.body
		FROM inbox.parked p WHERE p.id BETWEEN $1 AND $1 ORDER BY p.id`, id)
	if len(found) == 0 {
		return Message{}, cmp.Or(err, fmt.Errorf("%w %d", ErrNotFound, id))
	}
	return found[0], err
}

// Record is one thing that the inbox knows of a message.
type Record struct {
	Step                    string // processed, parked, erased (At means nothing), or expired: claims up to At are gone
	At                      time.Time
	Consumer, Reason, Error string
}

//go:embed sql/history.sql
var historySQL string

// History returns the records of a message id, oldest first.
func (s Store) History(ctx context.Context, messageID string) ([]Record, error) {
	return collect[Record](ctx, s, historySQL, messageID)
}
