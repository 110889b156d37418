package admin

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	defaultPage = 50
	maxPage     = 1000
	// searchBudget is how many retained rows one page may look through.
	searchBudget = 10_000
)

// Page is part of a list.
type Page struct {
	Messages []Message `json:"messages"`
	// Next continues the list, and is empty at its end.
	Next string `json:"next"`
	// SearchedTo is set when the page is short because the search stopped at
	// this time. Older messages may match too.
	SearchedTo time.Time `json:"searched_to,omitzero"`
}

// position is a place in a list. Unfinished rows come first, by seq. Final ones
// follow by time, or by seq within a key, since that is what their indexes give.
type position struct {
	final  bool
	micros int64
	seq    int64
}

var (
	listStart  = position{seq: math.MaxInt64}
	finalStart = position{final: true, micros: latest.UnixMicro(), seq: math.MaxInt64}
)

const positionFormat = "%t_%d_%d"

func (p position) String() string { return fmt.Sprintf(positionFormat, p.final, p.micros, p.seq) }

func parsePosition(text string) (p position, err error) {
	if text == "" {
		return listStart, nil
	}
	_, _ = fmt.Sscanf(text, positionFormat, &p.final, &p.micros, &p.seq)
	if p.String() != text || p.micros < earliest.UnixMicro() || p.micros > latest.UnixMicro() {
		return p, invalid("%.60q does not continue a list: expected the value that the page before gave", text)
	}
	return p, nil
}

func (f Filter) positionOf(m *Message) position {
	p := position{final: slices.Contains(finalStatuses, m.Status), seq: m.Seq}
	if p.final && f.Key == nil {
		p.micros = m.Time.UnixMicro()
	}
	return p
}

func (p position) compare(q position) int {
	switch {
	case p.final && !q.final:
		return 1
	case q.final && !p.final:
		return -1
	}
	return cmp.Or(cmp.Compare(q.micros, p.micros), cmp.Compare(q.seq, p.seq))
}

// candidate is a row that matches, or the last that a search could afford, or both.
type candidate struct {
	Message
	at            position
	matches, last bool
}

// List returns up to limit messages: the unfinished ones, then the final ones,
// each newest first. after is empty, or the Next of the page before. A limit of
// 0 means 50. A filter with ids has only one page.
func (a *Admin) List(ctx context.Context, f Filter, after string, limit int) (*Page, error) {
	f, err := f.cleaned()
	if err != nil {
		return nil, err
	}
	from, err := parsePosition(after)
	if err != nil {
		return nil, err
	}
	if limit < 0 || limit > maxPage {
		return nil, invalid("a page of %d is not possible: expected 1 to %d", limit, maxPage)
	}
	if len(f.IDs) > 0 {
		messages, _, err := a.byID(ctx, f)
		return &Page{Messages: messages}, err
	}
	destinations, err := a.destinationsOf(ctx, f.Destination)
	if err != nil {
		return nil, err
	}
	return a.page(ctx, f, destinations, from, cmp.Or(limit, defaultPage))
}

// byID also returns each message's reason.
func (a *Admin) byID(ctx context.Context, f Filter) (messages []Message, reasons []string, err error) {
	messages = []Message{}
	err = a.transact(ctx, reading, func(b *pgx.Batch) {
		var m Message
		var reason string
		// OFFSET 0 leaves the primary key as the only way in.
		eachRow(b.Queue(`SELECT `+messageColumns+`, `+reasonSQL+`
			FROM (SELECT * FROM outbox.messages WHERE id = ANY (@ids::uuid[]) OFFSET 0) m
			WHERE `+f.where()+` ORDER BY seq DESC`, f.args("")),
			append(m.fields(), &reason), func() { messages, reasons = append(messages, m), append(reasons, reason) })
	})
	return messages, reasons, err
}

// page takes the first rows of every index range that may hold matches, and merges them.
func (a *Admin) page(ctx context.Context, f Filter, destinations []string, from position, limit int) (*Page, error) {
	var found []candidate
	err := a.transact(ctx, reading, func(b *pgx.Batch) {
		var c candidate
		keep := func() {
			c.at = f.positionOf(&c.Message)
			found = append(found, c)
		}
		for i, destination := range destinations {
			args := f.args(destination)
			args["limit"], args["budget"], args["open_seq"] = limit+1, searchBudget, from.seq
			for _, status := range unfinishedStatuses {
				if f.wants(status) && !from.final {
					sql := f.unfinishedSQL(status, `AND seq < @open_seq ORDER BY seq DESC LIMIT @limit`)
					eachRow(b.Queue(sql, args), append(c.fields(), nil), func() { c.matches, c.last = true, false; keep() })
				}
			}
			if f.Key != nil && i > 0 {
				continue // one index range serves all destinations
			}
			final := finalStart
			if from.final {
				final = from
			}
			args["time"], args["seq"] = time.UnixMicro(final.micros), final.seq
			for _, sql := range f.finalSQL() {
				eachRow(b.Queue(sql, args), append(c.fields(), &c.matches, &c.last), keep)
			}
		}
	})
	if err != nil {
		return nil, err
	}

	slices.SortFunc(found, func(x, y candidate) int { return x.at.compare(y.at) })
	page := &Page{Messages: []Message{}}
	for i, c := range found {
		if len(page.Messages) == limit {
			page.Next = found[i-1].at.String()
			break
		}
		if c.matches {
			page.Messages = append(page.Messages, c.Message)
		}
		if c.last {
			page.Next, page.SearchedTo = c.at.String(), c.Time
			break
		}
	}
	return page, nil
}

const searchedColumns = `id, destination, seq, status, topic, key, size, attempts, replays, last_error,
	created_at, sent_at, closed_at, deliver_at, expires_at, lane`

// The index on keys is divided into eras of seqs. This steps back through
// those that have rows, and looks for the key in each.
const finalOfKeySQL = `
	WITH RECURSIVE eras (era) AS (
		SELECT (@seq::bigint >> 18) + 1
		UNION ALL
		SELECT (SELECT seq >> 18 FROM outbox.messages WHERE ` + isFinal + ` AND key IS NOT NULL AND seq >> 18 < era
		        ORDER BY seq >> 18 DESC LIMIT 1)
		FROM eras WHERE era IS NOT NULL
	)
	SELECT m.* FROM eras, LATERAL (
		SELECT ` + searchedColumns + ` FROM outbox.messages
		WHERE ` + isFinal + ` AND seq >> 18 = era AND key = @key::text AND seq < @seq::bigint
		ORDER BY seq DESC LIMIT @budget::bigint) m`

// finalSQL gives a statement for each index range that the filter needs. Each
// returns its first matches, and the row at which its budget ran out.
func (f Filter) finalSQL() (statements []string) {
	search := func(rows string) {
		statements = append(statements, `
			SELECT `+messageColumns+`, matches, n = @budget FROM (
				SELECT *, coalesce(`+f.where()+`, false) AS matches, row_number() OVER (ROWS UNBOUNDED PRECEDING) AS n
				FROM (`+rows+` LIMIT @budget::bigint) affordable
			) judged WHERE matches OR n = @budget LIMIT @limit`)
	}
	inRange := ` AND destination = @destination AND ` + timeSQL + ` <= @time AND (` + timeSQL + ` < @time OR seq < @seq)`
	if !f.Since.IsZero() {
		inRange += ` AND ` + timeSQL + ` >= @since`
	}
	if !f.Until.IsZero() {
		inRange += ` AND ` + timeSQL + ` < @until`
	}
	searchByTime := func(statuses string) {
		search(`SELECT ` + searchedColumns + ` FROM outbox.messages WHERE ` + statuses + inRange +
			` ORDER BY ` + timeSQL + ` DESC, seq DESC`)
	}
	switch {
	case !slices.ContainsFunc(finalStatuses, f.wants):
	case f.Key != nil:
		search(finalOfKeySQL)
	case f.wants("sent"):
		searchByTime(isFinal)
	default:
		for _, status := range finalStatuses {
			if f.wants(status) {
				searchByTime(`status = '` + status + `'`)
			}
		}
	}
	return statements
}
