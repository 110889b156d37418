package outboxdb

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// Group is the messages that failed for one reason, or with one error.
type Group struct {
	// Reason is ReasonOf their last errors. It is empty for messages that never failed.
	Reason string `json:"reason"`
	Count  Count  `json:"messages"`
	// Errors counts the different last errors among them.
	Errors int64 `json:"errors"`
	// ErrorID selects them in a Filter, and is set only in a list by error.
	ErrorID string    `json:"error_id,omitempty"`
	Oldest  time.Time `json:"oldest"` // by Message.Time
	Newest  time.Time `json:"newest"`
	Example Message   `json:"example"`
}

// Text is the group's error if it has only one, and else its reason.
func (g Group) Text() string {
	if g.Errors == 1 {
		return g.Example.LastError
	}
	return g.Reason
}

// Tally counts groups, and the messages in them.
type Tally struct {
	Groups   int64 `json:"groups"`
	Messages int64 `json:"messages"`
}

// GroupPage is part of a list of groups.
type GroupPage struct {
	Groups []Group `json:"groups"`
	// Total is of the whole list. It is zero on a page past the end.
	Total Tally `json:"total"`
}

const (
	reasonLength = 300
	// reasonSQL must agree with ReasonOf.
	reasonSQL  = `regexp_replace(left(coalesce(last_error, '') COLLATE "C", 300), '[0-9]{4,}', 'N', 'g')`
	errorIDSQL = `lpad(to_hex(hashtextextended(coalesce(last_error, '') COLLATE "C", 0)), 16, '0')`
)

// ReasonOf is the start of an error, with long numbers written as N. Those are
// mostly sizes and offsets, which would make each message its own group.
func ReasonOf(lastError string) string {
	characters := 0
	for i := range lastError {
		if characters++; characters > reasonLength {
			lastError = lastError[:i]
			break
		}
	}
	reason := make([]byte, 0, len(lastError))
	for start, end := 0, 0; start < len(lastError); start = end {
		for end < len(lastError) && '0' <= lastError[end] && lastError[end] <= '9' {
			end++
		}
		if end-start >= 4 {
			reason = append(reason, 'N')
			continue
		}
		end = max(end, start+1)
		reason = append(reason, lastError[start:end]...)
	}
	return string(reason)
}

var groupsSQL = statement("groups")

// Groups counts all the dead or retrying messages that match, by reason or by exact error. It
// returns up to limit groups after the skip largest. A filter without statuses takes the dead ones.
func (s Store) Groups(ctx context.Context, f Filter, byError bool, skip, limit int) (*GroupPage, error) {
	f, err := f.Cleaned()
	if err != nil {
		return nil, err
	}
	if limit, err = PageSize(limit); err != nil {
		return nil, err
	}
	if len(f.Statuses) == 0 {
		f.Statuses = []string{"dead"}
	}
	if slices.ContainsFunc(f.Statuses, func(status string) bool { return status != "dead" && status != "retrying" }) {
		return nil, Invalid("only dead and retrying messages are grouped by their errors")
	}
	destinations, err := s.destinationsOf(ctx, f.Destination)
	if err != nil {
		return nil, err
	}
	label := reasonSQL
	if byError {
		label = errorIDSQL
	}
	sql := strings.NewReplacer("{label}", label, "{columns}", messageColumns, "{match}", f.where(), "{rows}", `FROM outbox.messages
		WHERE destination = ANY (@destinations::text[]) AND status IN ('`+strings.Join(f.Statuses, `', '`)+`')`).Replace(groupsSQL)
	args := f.args("")
	args["destinations"], args["skip"], args["limit"] = destinations, skip, limit

	page := &GroupPage{Groups: []Group{}}
	return page, s.read(ctx, func(b *pgx.Batch) {
		b.Queue(roomToGroup)
		var g Group
		eachRow(b.Queue(sql, args), append([]any{
			&g.Reason, &g.Count.N, &g.Errors, instant{&g.Oldest}, instant{&g.Newest}, &page.Total.Groups, &page.Total.Messages,
		}, g.Example.fields()...), func() {
			if byError {
				g.ErrorID, g.Reason = g.Reason, ReasonOf(g.Example.LastError)
			}
			page.Groups = append(page.Groups, g)
		})
	})
}

// roomToGroup keeps 100,000 different errors or keys off the disk.
const roomToGroup = `SET LOCAL work_mem = '32MB'`

// Match counts what a filter matches in one destination.
type Match struct {
	Outbox      string `json:"outbox,omitempty"`
	Destination string `json:"destination"`
	// Count is capped if only the newest final messages were looked through. It may then be 0.
	Count Count `json:"messages"`
}

// MatchesElsewhere applies a filter to every destination but its own, and returns those that have matches or may have.
func (s Store) MatchesElsewhere(ctx context.Context, f Filter) ([]Match, error) {
	destinations, err := s.destinationsOf(ctx, "")
	if err != nil {
		return nil, err
	}
	var matches []Match
	for _, name := range destinations {
		if name == f.Destination {
			continue
		}
		there := f
		there.Destination = name
		count, err := s.count(ctx, there)
		if err != nil {
			return nil, err
		} else if count != (Count{}) {
			matches = append(matches, Match{Destination: name, Count: count})
		}
	}
	return matches, nil
}

// count takes a filter whose statuses are all final, or all unfinished.
func (s Store) count(ctx context.Context, f Filter) (count Count, err error) {
	if slices.ContainsFunc(finalStatuses, f.Wants) {
		page, err := s.page(ctx, f, []string{f.Destination}, finalStart, maxPage)
		if err != nil {
			return count, err
		}
		return Count{N: int64(len(page.Messages)), Capped: page.Next != ""}, nil
	}
	err = s.read(ctx, func(b *pgx.Batch) {
		var n int64
		for _, status := range Unfinished {
			if f.Wants(status) {
				eachRow(b.Queue(`SELECT count(*) FROM (`+f.unfinishedSQL(status, `OFFSET 0`)+`) m`, f.args(f.Destination)), []any{&n}, func() { count.N += n })
			}
		}
	})
	return count, err
}
