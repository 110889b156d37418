package dashboard

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// mostMended bounds the messages of one action.
const mostMended = 1000

type inboxConfirmPage struct {
	Verb, Action, Seen, Problem string
	Meanwhile                   []string
	Total                       int64
	Reasons                     map[string]int
	More                        bool // others match too
	Risky                       bool // a retry skips a check that one of them failed
}

func (p *inboxPages) now(context.Context) (time.Time, error) { return time.Now(), nil }

func (p *inboxPages) recorded(_ context.Context, c confirmation) (string, error) {
	found := p.journal.find(func(m *mending) bool { return m.Verb == c.verb && (m.Ticket == c.Ticket || m.Seen == c.Seen) })
	if len(found) == 0 {
		return "", nil
	}
	return actionAddress(found[0].id), nil
}

func (p *inboxPages) confirm(r *request, c confirmation) (view, error) {
	f, err := inboxFilter(r)
	if err != nil {
		return view{}, err
	} else if len(f.IDs) == 0 && c.verb == outboxdb.Discard {
		return view{}, fmt.Errorf("%w: it names no message", outboxdb.ErrInvalid)
	} else if len(f.IDs) == 0 {
		f.State = "parked"
	}
	found, err := p.store.List(r.Context(), f, 0, mostMended)
	if err != nil {
		return view{}, err
	}
	page := describeMending(found)
	act, status, why := c.verdict(page.Seen, page.Total)
	if act {
		err := p.mend(r, c, found.Messages)
		switch {
		case err == nil:
			address, _ := p.recorded(r.Context(), c)
			return view{redirect: address}, nil
		case errors.Is(err, inboxdb.ErrNotFound), errors.Is(err, inboxdb.ErrChanged):
			// Waiting for the worker that ran it may have used up the page's time.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), p.readLimit)
			defer cancel()
			r.Request, c.sent = r.WithContext(ctx), false
			return p.confirm(r, c)
		case outboxdb.SQLState(err) != "":
			return failed(c.verb, "Nothing was changed.", "Mend the cause, then reload.", err), nil
		}
		return failed(c.verb, "It changed all of the messages or none.", "Reload to see which.", err), nil
	}
	page.Verb, page.Action, page.Problem = string(c.verb), c.address, why
	if status == http.StatusConflict {
		page.Meanwhile = p.meanwhile(c, f.IDs, page.Total == 0)
	}
	return view{status: status, Template: "inbox_confirm", Title: "Confirm the " + page.Verb, Data: &page}, nil
}

func (p *inboxPages) meanwhile(c confirmation, ids []int64, gone bool) (lines []string) {
	if gone && len(ids) > 0 {
		lines = append(lines, "Too late: it has left the inbox, so it has run or was discarded.")
	}
	others := p.journal.find(func(m *mending) bool {
		return !m.At.Before(c.Opened) && (len(ids) == 0 || slices.Contains(m.messages, ids[0]))
	})
	for _, m := range others[:min(len(others), 5)] {
		lines = append(lines, "Since the preview, there was "+admin.Did(&m.Action)+".")
	}
	if len(lines) == 0 {
		lines = append(lines, "That was a worker, a command or another dashboard: the inbox keeps no record of who.")
	}
	return lines
}

func describeMending(found inboxdb.Page) inboxConfirmPage {
	page := inboxConfirmPage{Total: int64(len(found.Messages)), Reasons: map[string]int{}, More: found.NextAfter != nil}
	seen := sha256.New()
	for _, m := range found.Messages {
		_, _ = fmt.Fprintln(seen, m.ID, m.Version)
		page.Reasons[m.Reason]++
		page.Risky = page.Risky || !slices.Contains([]string{"failed", "crashed", "waiting"}, m.Reason)
	}
	page.Seen = fmt.Sprintf("%x", seen.Sum(nil))
	return page
}

func (p *inboxPages) mend(r *request, c confirmation, messages []inboxdb.Summary) (err error) {
	ctx, cancel := unhurried(r)
	defer cancel()
	var ids []int64
	for _, m := range messages {
		ids = append(ids, m.ID)
	}
	if store := p.store.AsSeen(messages); c.verb == outboxdb.Retry {
		_, err = store.Retry(ctx, inboxdb.Filter{IDs: ids})
	} else {
		_, err = store.Discard(ctx, ids)
	}
	p.status.outdated.Store(true)
	if err == nil {
		p.journal.add(c, r.operator+" via the dashboard", ids)
		p.config.Log.Info("an operator used the dashboard", "action", c.verb, "operator", term.Line(r.operator), "ids", ids)
	}
	return err
}
