package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const inboxPageSize = 50

// Receiver is the process that serves an inbox's pages. It is zero if that does nothing else.
type Receiver struct {
	Consumer string
	Ready    func() error
}

type inboxPages struct {
	*Dashboard
	store    inboxdb.Store
	receiver Receiver
	journal  journal

	mu         sync.Mutex // all viewers share one reading
	consumers  []admin.ConsumerStatus
	err        error
	freshUntil time.Time
}

// ForInbox serves the pages of an inbox. Of the config it takes Token, Hosts and Log.
func ForInbox(config Config, store inboxdb.Store, receiver Receiver) http.Handler {
	p := &inboxPages{Dashboard: New(config), store: store, receiver: receiver}
	return p.handler(frame{Destination: "Inbox", IsInbox: true}, map[string]pageFunc{
		"GET /{$}":      p.overview,
		"GET /messages": p.private(p.list),
		"GET /search":   p.private(p.list),
		"GET /message":  p.private(p.show),
		"GET /action":   p.private(p.action),
		"GET /retry":    p.confirming(p, outboxdb.Retry),
		"POST /retry":   p.confirming(p, outboxdb.Retry),
		"GET /discard":  p.confirming(p, outboxdb.Discard),
		"POST /discard": p.confirming(p, outboxdb.Discard),
	})
}

func (p *inboxPages) measure(ctx context.Context) ([]admin.ConsumerStatus, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if start := time.Now(); p.status.outdated.Swap(false) || start.After(p.freshUntil) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), p.readLimit)
		defer cancel()
		p.consumers, p.err = admin.InboxStatus(ctx, p.store)
		if p.freshUntil = time.Now().Add(min(statusRest*time.Since(start), longestRest)); p.err != nil {
			p.freshUntil = time.Now().Add(shortestRest)
		}
	}
	return p.consumers, p.err
}

func (p *inboxPages) overview(r *request) (view, error) {
	var notices []notice
	if p.receiver.Ready != nil {
		if err := p.receiver.Ready(); err != nil {
			notices = append(notices, notice{Tone: "bad", Title: "Nothing is being received for " + p.receiver.Consumer + ".", Detail: err.Error(),
				Advice: "Messages wait at the broker. `relay doctor` tests it and the database."})
		}
	}
	consumers, err := p.measure(r.Context())
	if err != nil {
		notices = append(notices, notice{Tone: "bad", Title: "The inbox cannot be read.", Detail: err.Error(),
			Advice: "`relay doctor` checks the database and the role's grants."})
	}
	for _, c := range consumers {
		for _, problem := range c.Problems {
			n := inboxNotices[problem.Kind]
			n.Title, n.Detail = fmt.Sprintf(n.Title, c.Consumer), problem.Text
			notices = append(notices, n)
		}
	}
	for i := range notices {
		if r.operator == "" {
			notices[i].Detail = ""
		}
	}
	return view{Template: "inbox", Title: "Overview", Data: map[string]any{"Notices": notices, "Consumers": consumers, "Known": err == nil}}, nil
}

var inboxNotices = map[string]notice{
	"parked":   {Tone: "bad", Title: "%s has parked messages.", Advice: "They hold their keys until you retry or discard them."},
	"retrying": {Tone: "warn", Title: "%s has messages that are being retried.", Advice: "They go on by themselves once the cause is mended."},
	"stalled":  {Tone: "warn", Title: "%s has messages that have waited over a minute.", Advice: "Start a worker under exactly this name, or more of them."},
}

// inboxFilter reads a page's address.
func inboxFilter(r *request) (f inboxdb.Filter, err error) {
	query := r.URL.Query()
	f = inboxdb.Filter{Consumer: query.Get("consumer"), Reason: query.Get("reason"), State: query.Get("state"), IDOrKey: query.Get("q")}
	if query.Has("id") {
		id, err := strconv.ParseInt(query.Get("id"), 10, 64)
		if err != nil {
			return f, fmt.Errorf("%w: the id is not a number", outboxdb.ErrInvalid)
		}
		f.IDs = []int64{id}
	}
	if f.State != "" && !slices.Contains(inboxdb.States, f.State) {
		return f, fmt.Errorf("%w: the state is not one of %s", outboxdb.ErrInvalid, strings.Join(inboxdb.States, ", "))
	}
	return f, outboxdb.CheckText(f.Consumer + f.Reason + f.IDOrKey)
}

func (p *inboxPages) list(r *request) (view, error) {
	f, err := inboxFilter(r)
	if err != nil {
		return view{}, err
	}
	query := r.URL.Query()
	after, _ := strconv.ParseInt(query.Get("after"), 10, 64)
	var lookedFor []string
	if f.IDOrKey != "" {
		if f, lookedFor, err = admin.SearchInbox(r.Context(), p.store, f, f.IDOrKey); err != nil {
			return view{}, err
		}
	}
	page, err := p.store.List(r.Context(), f, after, inboxPageSize)
	data := map[string]any{"Filter": f, "Messages": page.Messages, "LookedFor": lookedFor}
	if lookedFor != nil {
		data["Reading"] = lookedFor[len(lookedFor)-1]
	}
	if page.NextAfter != nil {
		query.Set("after", fmt.Sprint(*page.NextAfter))
		data["Newer"] = "messages?" + query.Encode()
	}
	return view{Template: "inbox_messages", Title: "Messages", Query: query.Get("q"), Data: data}, err
}

func (p *inboxPages) show(r *request) (view, error) {
	f, err := inboxFilter(r)
	if err != nil || len(f.IDs) == 0 {
		return view{}, cmp.Or(err, fmt.Errorf("%w: it names no message", outboxdb.ErrInvalid))
	}
	m, err := p.store.Get(r.Context(), f.IDs[0])
	if err != nil {
		return view{}, err
	}
	page := struct {
		inboxdb.Message
		content
	}{m, showContent(m.Headers, m.Body[:min(len(m.Body), outboxdb.MaxBody)], len(m.Body))}
	return view{Template: "inbox_message", Title: fmt.Sprint("Message ", m.ID), Data: page}, nil
}
