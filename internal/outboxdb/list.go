package outboxdb

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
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

// position is a place in a list. Unfinished rows come first, by seq. Final ones follow by
// time, since that is what their indexes give. A key's rows all go by seq, as if unfinished.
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
		return p, Invalid("%.60q does not continue a list: expected the value that the page before gave", text)
	}
	return p, nil
}

func (f Filter) positionOf(m *Message) position {
	if f.Key == nil && slices.Contains(finalStatuses, m.Status) {
		return position{final: true, micros: m.Time.UnixMicro(), seq: m.Seq}
	}
	return position{seq: m.Seq}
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
// each newest first. A key's go by seq alone. after is empty, or the Next of the
// page before. A limit of 0 means 50. A filter with ids has only one page. So has
// one with the start of an id, whose Next only tells that more may match.
func (s Store) List(ctx context.Context, f Filter, after string, limit int) (*Page, error) {
	f, err := f.Cleaned()
	if err != nil {
		return nil, err
	}
	from, err := parsePosition(after)
	if err != nil {
		return nil, err
	}
	if limit, err = PageSize(limit); err != nil {
		return nil, err
	}
	if len(f.IDs) > 0 {
		return s.byID(ctx, f)
	} else if f.IDStart != "" {
		return s.byIDStart(ctx, f, limit)
	}
	destinations, err := s.destinationsOf(ctx, f.Destination)
	if err != nil {
		return nil, err
	}
	return s.page(ctx, f, destinations, from, limit)
}

// PageSize checks a limit, and turns 0 into the usual one.
func PageSize(limit int) (int, error) {
	if limit < 0 || limit > maxPage {
		return 0, Invalid("a page of %d is not possible: expected 1 to %d", limit, maxPage)
	}
	return cmp.Or(limit, defaultPage), nil
}

func (s Store) byID(ctx context.Context, f Filter) (*Page, error) {
	page := &Page{Messages: []Message{}}
	return page, s.read(ctx, func(b *pgx.Batch) {
		var m Message
		// OFFSET 0 leaves the primary key as the only way in.
		eachRow(b.Queue(`SELECT `+messageColumns+` FROM (SELECT * FROM outbox.messages WHERE id = ANY (@ids::uuid[]) OFFSET 0) m
			WHERE `+f.where()+` ORDER BY seq DESC`, f.args("")), m.fields(), func() { page.Messages = append(page.Messages, m) })
	})
}

// byIDStart reads a range of the primary key.
func (s Store) byIDStart(ctx context.Context, f Filter, limit int) (*Page, error) {
	args, rest := f.args(""), 32-len(f.IDStart)
	args["low"], args["high"] = f.IDStart+strings.Repeat("0", rest), f.IDStart+strings.Repeat("f", rest)
	args["limit"], args["budget"] = limit+1, searchBudget
	page := &Page{Messages: []Message{}}
	return page, s.read(ctx, func(b *pgx.Batch) {
		var c candidate
		eachRow(b.Queue(f.searchSQL(`SELECT `+searchedColumns+` FROM outbox.messages WHERE id BETWEEN @low::uuid AND @high::uuid ORDER BY id`), args),
			append(c.fields(), &c.matches, &c.last), func() {
				if c.last || len(page.Messages) == limit {
					page.Next = "more"
				}
				if c.matches && len(page.Messages) < limit {
					page.Messages = append(page.Messages, c.Message)
				}
			})
	})
}

// EachUnfinished calls fn with the unfinished messages that match, in no order.
func (s Store) EachUnfinished(ctx context.Context, f Filter, fn func(*Message)) error {
	destinations, err := s.destinationsOf(ctx, f.Destination)
	if err != nil {
		return err
	}
	return s.read(ctx, func(b *pgx.Batch) {
		var m Message
		for _, destination := range destinations {
			for _, status := range Unfinished {
				if f.Wants(status) {
					eachRow(b.Queue(f.unfinishedSQL(status, `OFFSET 0`), f.args(destination)), m.fields(), func() { fn(&m) })
				}
			}
		}
	})
}

// EachFinalPage calls fn with the final messages that match, until it returns
// false. Each page is a transaction, so that none holds a snapshot for long.
func (s Store) EachFinalPage(ctx context.Context, f Filter, fn func([]Message) bool) error {
	destinations, err := s.destinationsOf(ctx, f.Destination)
	for from := finalStart; err == nil; {
		var page *Page
		if page, err = s.page(ctx, f, destinations, from, searchBudget); err != nil || !fn(page.Messages) || page.Next == "" {
			break
		}
		from, err = parsePosition(page.Next)
	}
	return err
}

// page takes the first rows of every index range that may hold matches, and merges them.
func (s Store) page(ctx context.Context, f Filter, destinations []string, from position, limit int) (*Page, error) {
	var found []candidate
	err := s.read(ctx, func(b *pgx.Batch) {
		var c candidate
		keep := func() {
			c.at = f.positionOf(&c.Message)
			found = append(found, c)
		}
		for i, destination := range destinations {
			args := f.args(destination)
			args["limit"], args["budget"], args["open_seq"] = limit+1, searchBudget, from.seq
			for _, status := range Unfinished {
				if f.Wants(status) && !from.final {
					sql := f.unfinishedSQL(status, `AND seq < @open_seq ORDER BY seq DESC LIMIT @limit`)
					eachRow(b.Queue(sql, args), c.fields(), func() { c.matches, c.last = true, false; keep() })
				}
			}
			if f.Key != nil && i > 0 {
				continue // one index range serves all destinations
			}
			final := finalStart
			if from.final || f.Key != nil {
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

var searchedColumns, finalOfKeySQL = statement("searched_columns"), statement("final_of_key")

// searchSQL returns the first matches among some rows, and the row at which its budget ran out.
func (f Filter) searchSQL(rows string) string {
	return `SELECT ` + messageColumns + `, matches, n = @budget FROM (
			SELECT *, coalesce(` + f.where() + `, false) AS matches, row_number() OVER (ROWS UNBOUNDED PRECEDING) AS n
			FROM (` + rows + ` LIMIT @budget::bigint) affordable
		) judged WHERE matches OR n = @budget LIMIT @limit`
}

// finalSQL gives a searchSQL for each index range that the filter needs.
func (f Filter) finalSQL() (statements []string) {
	search := func(rows string) { statements = append(statements, f.searchSQL(rows)) }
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
	case !slices.ContainsFunc(finalStatuses, f.Wants):
	case f.Key != nil:
		search(finalOfKeySQL)
	case f.Wants("sent"):
		searchByTime(isFinal)
	default:
		for _, status := range finalStatuses {
			if f.Wants(status) {
				searchByTime(`status = '` + status + `'`)
			}
		}
	}
	return statements
}
