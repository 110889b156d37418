package dashboard

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// mostMended bounds the messages of one action.
const mostMended = 1000

type inboxConfirmPage struct {
	Verb, Action, Seen, Problem string
	Total                       int64
	Reasons                     map[string]int
	More                        bool // others match too
	Risky                       bool // a retry skips a check that one of them failed
}

// confirm shows what an action would change, and on a POST does it, if the
// messages are still those that were shown.
func (p *inboxPages) confirm(verb string) pageFunc {
	return func(r *request) (view, error) {
		f, err := inboxFilter(r)
		if err != nil {
			return view{}, err
		} else if len(f.IDs) == 0 && verb == "discard" {
			return view{}, fmt.Errorf("%w: it names no message", outboxdb.ErrInvalid)
		} else if len(f.IDs) == 0 {
			f.State = "parked"
		}
		if r.Method == http.MethodPost {
			if !p.acting.TryLock() {
				return problem(http.StatusConflict, "Another action is running", "Nothing was changed. Go back and try again in a moment.", nil), nil
			}
			defer p.acting.Unlock()
		}
		found, err := p.store.List(r.Context(), f, 0, mostMended)
		if err != nil {
			return view{}, err
		}
		page, ids := describeMending(found)
		page.Verb, page.Action = verb, verb+"?"+r.URL.Query().Encode()
		v := view{Template: "inbox_confirm", Title: "Confirm the " + verb, Data: &page}
		if r.Method != http.MethodPost {
			return v, nil
		} else if len(ids) == 0 || page.Seen != r.PostFormValue("seen") {
			v.status, page.Problem = http.StatusConflict, "The messages have changed since the preview, so nothing was done."
			return v, nil
		}
		return p.mend(r, verb, ids)
	}
}

func describeMending(found inboxdb.Page) (page inboxConfirmPage, ids []int64) {
	page = inboxConfirmPage{Total: int64(len(found.Messages)), Reasons: map[string]int{}, More: found.NextAfter != nil}
	seen := sha256.New()
	for _, m := range found.Messages {
		ids = append(ids, m.ID)
		_, _ = fmt.Fprintln(seen, m.ID, m.Version)
		page.Reasons[m.Reason]++
		page.Risky = page.Risky || !slices.Contains([]string{"failed", "crashed", "waiting"}, m.Reason)
	}
	page.Seen = fmt.Sprintf("%x", seen.Sum(nil))
	return page, ids
}

func (p *inboxPages) mend(r *request, verb string, ids []int64) (v view, err error) {
	_ = http.NewResponseController(r.response).SetWriteDeadline(time.Now().Add(answerLimit))
	ctx := context.WithoutCancel(r.Context()) // the store has a deadline of its own
	done := "Discarded %s."
	if verb == "retry" {
		done = "Made %s due, for a running worker to pick up. Any that fail again come back."
		_, err = p.store.Retry(ctx, inboxdb.Filter{IDs: ids})
	} else {
		_, err = p.store.Discard(ctx, ids)
	}
	p.status.outdated.Store(true)
	if err != nil {
		return view{}, err
	}
	p.config.Log.Info("an operator used the dashboard", "action", verb, "operator", term.Line(r.operator), "ids", ids)
	return problem(http.StatusOK, "Done", fmt.Sprintf(done, term.Plural(len(ids), "message")), nil), nil
}
