package dashboard

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const (
	foundInEach = 10
	// A search looks in no further outbox once it has found this many messages.
	foundInAll = 200
	// The outboxes that a search could not look in are named up to this many.
	missedRows = 100
)

type searchPage struct {
	Text      string
	LookedFor []admin.Reading
	Searched  int
	Found     []findings
	Missed    []miss
	// MoreMissed did not fit on the page.
	MoreMissed int
	// Left were not reached, of which Next is the first. Rest is the address that searches them.
	Left       int
	Next, Rest string
}

// findings is what one outbox has.
type findings struct {
	Outbox  string
	Reading admin.Reading
	Hits    []hit
	More    string // the address of its own search, if that may find more
}

type hit struct {
	outboxdb.Message
	Folder string // empty if this daemon does not serve its destination
}

type miss struct{ Outbox, Folder, Why string }

// search looks in one outbox after another, which leaves a connection for other
// pages. Each gets a fifth of a page's time, so that one which is locked costs little.
func (m *Many) search(r *request) (view, error) {
	page := searchPage{Text: r.FormValue("q")}
	if err := outboxdb.CheckText(page.Text); err != nil {
		return view{}, err
	}
	page.LookedFor = admin.Readings(page.Text)
	each, from := m.site.readLimit/5, r.FormValue("from")
	end, _ := r.Context().Deadline()
	left := slices.DeleteFunc(slices.Clone(m.daemon.Outboxes()), func(o Outbox) bool { return o.Name < from })
	for hits := 0; len(left) > 0 && hits < foundInAll && time.Until(end) > each && r.Context().Err() == nil; left = left[1:] {
		ctx, cancel := context.WithTimeout(r.Context(), each)
		found, err := m.lookIn(ctx, left[0], page.Text, page.LookedFor)
		if err != nil && ctx.Err() != nil {
			err = errors.New("it did not answer in time")
		}
		cancel()
		if err != nil {
			page.Missed = append(page.Missed, miss{left[0].Name, folder(left[0].Name, m.daemon.Destinations[0].Name), err.Error()})
			continue
		}
		page.Searched++
		if hits += len(found.Hits); len(found.Hits) > 0 || found.More != "" {
			page.Found = append(page.Found, found)
		}
	}
	if len(left) > 0 {
		page.Left, page.Next = len(left), left[0].Name
		page.Rest = "search?" + url.Values{"q": {page.Text}, "from": {page.Next}}.Encode()
	}
	if len(page.Missed) > missedRows {
		page.Missed, page.MoreMissed = page.Missed[:missedRows], len(page.Missed)-missedRows
	}
	return view{Template: "found", Title: "Search", Query: page.Text, Data: page}, nil
}

func (m *Many) lookIn(ctx context.Context, o Outbox, text string, readings []admin.Reading) (findings, error) {
	found := findings{Outbox: o.Name}
	if o.Err != nil {
		return found, o.Err
	}
	reading, page, err := admin.Search(ctx, o.DB.Store(), readings, "", foundInEach)
	if err != nil {
		return found, err
	}
	found.Reading = reading
	first := folder(o.Name, m.daemon.Destinations[0].Name)
	for _, message := range slices.Backward(page.Messages) {
		h := hit{Message: message}
		if slices.ContainsFunc(m.daemon.Destinations, func(d Destination) bool { return d.Name == message.Destination }) {
			h.Folder = folder(o.Name, message.Destination)
			first = h.Folder
		}
		found.Hits = slices.Insert(found.Hits, 0, h)
	}
	if page.Next != "" {
		found.More = first + "search?" + url.Values{"q": {text}}.Encode()
	}
	return found, nil
}
