package admin

import (
	"cmp"
	"context"
	"encoding/base64"
	"slices"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// cursor is a place in a list across outboxes. That has two rounds, for the unfinished messages and
// then the final ones, and each takes the outboxes by name. So a cursor holds when others come and go.
// A key's messages all go in the first round, to keep their order.
type cursor struct{ round, after, outbox string }

const unfinishedRound, finalRound = "1", "2"

func (c cursor) String() string {
	return base64.RawURLEncoding.EncodeToString([]byte(c.round + " " + c.after + " " + c.outbox))
}

func parseCursor(text string) (cursor, error) {
	if text == "" {
		return cursor{round: unfinishedRound}, nil
	}
	decoded, err := base64.RawURLEncoding.DecodeString(text)
	parts := strings.SplitN(string(decoded), " ", 3)
	if err != nil || len(parts) != 3 || parts[0] != unfinishedRound && parts[0] != finalRound {
		return cursor{}, outboxdb.Invalid("%.60q does not continue a list: expected the value that the page before gave", text)
	}
	return cursor{parts[0], parts[1], parts[2]}, nil
}

// List is Store.List for them all, with no filter by ids.
func (x *Across) List(ctx context.Context, f outboxdb.Filter, after string, limit int) (*outboxdb.Page, error) {
	f, err := f.Cleaned()
	if err != nil {
		return nil, err
	}
	from, err := parseCursor(after)
	if err != nil {
		return nil, err
	}
	if limit, err = outboxdb.PageSize(limit); err != nil {
		return nil, err
	}
	l := &listing{Across: x, limit: limit, page: outboxdb.Page{Messages: []outboxdb.Message{}}}
	for _, round := range []string{unfinishedRound, finalRound} {
		l.filter = f
		l.filter.Statuses = slices.DeleteFunc(slices.Clone(outboxdb.Statuses), func(status string) bool {
			first := f.Key != nil || f.IDStart != "" || slices.Contains(outboxdb.Unfinished, status)
			return !f.Wants(status) || first != (round == unfinishedRound)
		})
		if round > from.round {
			from = cursor{round: round}
		}
		if round == from.round && len(l.filter.Statuses) > 0 {
			if err := l.round(ctx, from); err != nil || l.page.Next != "" {
				return &l.page, err
			}
		}
	}
	return &l.page, nil
}

// listing is a page being filled.
type listing struct {
	*Across
	filter outboxdb.Filter
	limit  int
	page   outboxdb.Page
}

// round goes on until the page has its Next, or no outbox is left.
func (l *listing) round(ctx context.Context, from cursor) error {
	start := func(outbox string) cursor {
		if outbox == from.outbox {
			return from
		}
		return cursor{round: from.round, outbox: outbox}
	}
	ask := func(members []*member, limit int) ([]*outboxdb.Page, error) {
		return each(ctx, l.Across, members, func(ctx context.Context, a *Admin) (*outboxdb.Page, error) {
			return a.List(ctx, l.filter, start(a.Outbox).after, limit)
		})
	}
	first, _ := slices.BinarySearchFunc(l.members, from.outbox, func(m *member, name string) int { return cmp.Compare(m.Outbox, name) })
	// Most outboxes have no match, so several are asked at once, before it is known how much room each has.
	for members := range slices.Chunk(l.members[first:], 4*l.connections) {
		pages, err := ask(members, max(1, l.limit-len(l.page.Messages)))
		if err != nil {
			return err
		}
		for i, part := range pages {
			at, room := start(members[i].Outbox), l.limit-len(l.page.Messages)
			if part == nil || len(part.Messages) == 0 && part.Next == "" {
				continue
			}
			if room == 0 {
				l.page.Next = at.String()
				return nil
			}
			if len(part.Messages) > room {
				again, err := ask(members[i:i+1], room)
				if err != nil {
					return err
				}
				part = cmp.Or(again[0], &outboxdb.Page{})
			}
			l.add(at.outbox, part.Messages)
			if at.after = part.Next; part.Next != "" {
				l.page.Next, l.page.SearchedTo = at.String(), part.SearchedTo
				return nil
			}
		}
	}
	return nil
}

// add leaves out a message that has finished since the first round listed it.
func (l *listing) add(outbox string, messages []outboxdb.Message) {
	for _, m := range messages {
		m.Outbox = outbox
		if !slices.ContainsFunc(l.page.Messages, func(o outboxdb.Message) bool { return o.Seq == m.Seq && o.Outbox == outbox }) {
			l.page.Messages = append(l.page.Messages, m)
		}
	}
}

// BlockedKeys is Store.BlockedKeys for them all.
func (x *Across) BlockedKeys(ctx context.Context, destination string, limit int) (keys []outboxdb.BlockedKey, total int64, err error) {
	if limit, err = outboxdb.PageSize(limit); err != nil {
		return nil, 0, err
	}
	type blocked struct {
		keys  []outboxdb.BlockedKey
		total int64
	}
	all, err := each(ctx, x, x.members, func(ctx context.Context, a *Admin) (b blocked, err error) {
		b.keys, b.total, err = a.BlockedKeys(ctx, destination, limit)
		for i := range b.keys {
			b.keys[i].Outbox = a.Outbox
		}
		return b, err
	})
	keys = []outboxdb.BlockedKey{}
	for _, b := range all {
		keys, total = append(keys, b.keys...), total+b.total
	}
	slices.SortStableFunc(keys, func(a, b outboxdb.BlockedKey) int { return a.Since.Compare(b.Since) })
	return keys[:min(len(keys), limit)], total, err
}
