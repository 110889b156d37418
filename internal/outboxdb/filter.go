package outboxdb

import (
	"cmp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pasted"
)

const maxIDs = 10_000

// Filter selects the messages that match all of its fields that are set.
type Filter struct {
	Destination string    `json:"destination,omitempty"` // empty means all
	IDs         []string  `json:"ids,omitempty"`
	Statuses    []string  `json:"statuses,omitempty"`
	Topic       string    `json:"topic,omitempty"`
	Key         *string   `json:"key,omitempty"`
	Since       time.Time `json:"since,omitzero"` // Message.Time is at or after this
	Until       time.Time `json:"until,omitzero"` // and before this
	// Reason is exactly the ReasonOf a last error.
	Reason *string `json:"reason,omitempty"`
	// Error is any part of the last error or of its Reason, in any case.
	Error string `json:"error,omitempty"`
	// ErrorID is that of a Group, and stands for one whole last error.
	ErrorID string `json:"error_id,omitempty"`
	// IDStart and IDEnd are hex digits, as from package pasted. Only List takes IDStart.
	IDStart, IDEnd string `json:"-"`
}

// NarrowsIDs tells whether a message that exists can fail the filter, whatever its status.
func (f Filter) NarrowsIDs() bool {
	return f.Destination != "" || f.Topic != "" || f.Key != nil || !f.Since.IsZero() || !f.Until.IsZero() || f.Reason != nil || f.Error != "" || f.ErrorID != ""
}

// ParseID reads a message id as people paste it, and returns its usual form.
func ParseID(text string) (string, error) {
	if id, ok := pasted.ID(text); ok {
		return id, nil
	}
	if digits, ok := pasted.IDStart(text); ok {
		return "", Invalid("%.60q is not a message id, though it may be the start of one: `relay trace %s` gives the whole id", text, digits)
	}
	return "", Invalid("%.60q is not a message id: expected a UUID", text)
}

// CheckText refuses what a text column cannot hold.
func CheckText(texts ...string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) || strings.Contains(text, "\x00") {
			return Invalid("%.60q is not valid: expected UTF-8 with no zero byte", text)
		}
	}
	return nil
}

// Cleaned checks the filter, and returns it with its ids and statuses in their usual form.
func (f Filter) Cleaned() (Filter, error) {
	if len(f.IDs) > maxIDs {
		return f, Invalid("%d ids are over the limit of %d: give fewer, or use a filter", len(f.IDs), maxIDs)
	}
	if !f.Until.IsZero() && !f.Since.Before(f.Until) {
		return f, Invalid("the time range is empty: since must be before until")
	}
	var ids, statuses []string
	for _, text := range f.IDs {
		id, err := ParseID(text)
		if err != nil {
			return f, err
		}
		ids = append(ids, id)
	}
	for _, text := range f.Statuses {
		status := strings.ToLower(strings.TrimSpace(text))
		if !slices.Contains(Statuses, status) {
			return f, Invalid("%.60q is not a status: expected one of %s", text, strings.Join(Statuses, ", "))
		}
		statuses = append(statuses, status)
	}
	if given := f.ErrorID; given != "" {
		if f.ErrorID = strings.ToLower(pasted.Bare(given)); len(f.ErrorID) != 16 || strings.Trim(f.ErrorID, "0123456789abcdef") != "" {
			return f, Invalid("%.60q is not the id of an error: `relay list --group error` gives those", given)
		}
	}
	slices.Sort(ids)
	f.IDs, f.Statuses = slices.Compact(ids), statuses
	return f, CheckText(f.Destination, f.Topic, f.Error, *cmp.Or(f.Key, new("")), *cmp.Or(f.Reason, new("")))
}

// Wants tells whether the filter admits a status.
func (f Filter) Wants(status string) bool {
	return len(f.Statuses) == 0 || slices.Contains(f.Statuses, status)
}

// where is the filter as a condition on outbox.messages, for use with args.
// No index can serve a column with an empty text appended, so each statement
// reads the index range that it names itself.
func (f Filter) where() string {
	sql := `true`
	add := func(set bool, condition string) {
		if set {
			sql += ` AND ` + condition
		}
	}
	add(f.Destination != "", `destination || '' = @only_destination`)
	add(len(f.Statuses) > 0, `status || '' = ANY (@statuses::text[])`)
	add(f.Topic != "", `topic = @topic`)
	add(f.Key != nil, `key || '' = @key::text`)
	add(!f.Since.IsZero(), timeSQL+` >= @since`)
	add(!f.Until.IsZero(), timeSQL+` < @until`)
	add(f.Reason != nil, reasonSQL+` = @reason`)
	add(f.Error != "", `(strpos(lower(last_error), lower(@error)) > 0 OR strpos(lower(`+reasonSQL+`), lower(@error)) > 0)`)
	add(f.ErrorID != "", errorIDSQL+` = @error_id`)
	add(f.IDEnd != "", `right(id::text, 12) = @id_end`)
	return sql
}

func (f Filter) args(destination string) pgx.NamedArgs {
	return pgx.NamedArgs{
		"destination": destination, "only_destination": f.Destination, "ids": f.IDs, "statuses": f.Statuses,
		"topic": f.Topic, "key": f.Key, "since": f.Since, "until": f.Until, "reason": f.Reason, "error": f.Error,
		"error_id": f.ErrorID, "id_end": f.IDEnd,
	}
}

const keyLane = `(hashtext(@key::text COLLATE "C") & 31)::smallint`

// unfinishedSQL reads the matching rows of one unfinished status through its
// partial index. tail may add conditions, an order and a limit; for pending
// rows it applies to each lane.
func (f Filter) unfinishedSQL(status, tail string) string {
	sql := `SELECT ` + messageColumns + ` FROM outbox.messages
		WHERE destination = @destination AND status = '` + status + `' AND ` + f.where()
	switch {
	case status == "pending" && f.Key == nil:
		return `SELECT m.* FROM generate_series(0, 31) l (n), LATERAL (` + sql + ` AND lane = l.n::smallint ` + tail + `) m`
	case status != "scheduled" && f.Key != nil:
		sql += ` AND lane = ` + keyLane + ` AND key = @key::text`
	}
	return sql + ` ` + tail
}
