package dashboard

import (
	"cmp"
	"errors"
	"net/url"
	"strconv"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const (
	pageRows    = 50
	blockedRows = 100
)

// selection reads which of this destination's messages an address means. It
// travels in the query, since a form would rewrite the line ends in a reason.
func (d *Dashboard) selection(r *request) outboxdb.Filter {
	query := r.URL.Query()
	f := outboxdb.Filter{Destination: d.config.Destination, IDs: query["id"], Statuses: query["status"]}
	if query.Has("reason") {
		f.Reason = new(query.Get("reason"))
	}
	if query.Has("key") {
		f.Key = new(query.Get("key"))
	}
	return f
}

func (d *Dashboard) deadLetters(r *request) (view, error) {
	groups, err := d.config.Admin.DeadLetters(r.Context(), d.config.Destination)
	number := func(name string) int64 {
		n, _ := strconv.ParseInt(r.FormValue(name), 10, 64)
		return n
	}
	return view{Template: "dead", Title: "Dead letters", Data: struct {
		Groups                      []admin.Group
		Retried, Discarded, Skipped int64
	}{groups, number(string(outboxdb.Retry)), number(string(outboxdb.Discard)), number("skipped")}}, err
}

func (d *Dashboard) blockedKeys(r *request) (view, error) {
	keys, more, err := d.config.Admin.BlockedKeys(r.Context(), d.config.Destination, blockedRows)
	return view{Template: "blocked", Title: "Blocked keys", Data: struct {
		Keys []outboxdb.BlockedKey
		More bool
	}{keys, more}}, err
}

type listPage struct {
	Heading, Subject string
	*outboxdb.Page
	Older string // the address of the next page
	// Elsewhere marks messages of other destinations, which these pages do not open.
	Elsewhere bool
	Searched  bool
	// Everywhere is the address of the same search in all outboxes, if there are many.
	Everywhere string
}

func (d *Dashboard) messages(r *request) (view, error) {
	f := d.selection(r)
	page, err := d.config.Admin.List(r.Context(), f, r.FormValue("after"), pageRows)
	if err != nil {
		return view{}, err
	}
	list := listPage{Heading: "Messages", Page: page, Older: older(r.URL.Query(), page)}
	if len(f.Statuses) > 0 {
		list.Heading = "Messages that are " + strings.Join(f.Statuses, " or ")
	}
	if subject := cmp.Or(f.Key, f.Reason); subject != nil {
		list.Subject = *subject
	}
	return view{Template: "messages", Title: list.Heading, Data: list}, nil
}

func older(query url.Values, page *outboxdb.Page) string {
	if page.Next == "" {
		return ""
	}
	query.Set("after", page.Next)
	return "messages?" + query.Encode()
}

// pastedAround is what comes along when people copy a key or a name.
const pastedAround = " \t\r\n\"'\uFEFF"

// guesses tries a text as an id, as a key, and as a key that was pasted with spaces or quotes.
func guesses(text string) (all []outboxdb.Filter) {
	if id, err := outboxdb.ParseID(text); err == nil {
		all = append(all, outboxdb.Filter{IDs: []string{id}})
	}
	all = append(all, outboxdb.Filter{Key: &text})
	if bare := strings.Trim(text, pastedAround); bare != text {
		all = append(all, outboxdb.Filter{Key: &bare})
	}
	return all
}

// search looks in other destinations last rather than not at all, since a
// message in the wrong one is a common reason for "it never arrived".
func (d *Dashboard) search(r *request) (view, error) {
	text := r.FormValue("q")
	list := listPage{Heading: "Search", Subject: text, Searched: true, Page: &outboxdb.Page{}}
	if r.IsMany {
		list.Everywhere = r.Root + "search?" + url.Values{"q": {text}}.Encode()
	}
	found := func() (view, error) { return view{Template: "messages", Title: "Search", Query: text, Data: list}, nil }
	for _, destination := range []string{d.config.Destination, ""} {
		for _, f := range guesses(text) {
			f.Destination = destination
			page, err := d.config.Admin.List(r.Context(), f, "", pageRows)
			switch {
			case destination == "" && errors.Is(err, outboxdb.ErrInvalid): // too many destinations to look through
				continue
			case err != nil:
				return view{}, err
			case destination == "" && len(page.Messages) > 0:
				list.Page, list.Elsewhere = page, true
				return found()
			case destination == "" || len(page.Messages) == 0 && page.Next == "":
				continue
			case f.Key == nil:
				return view{redirect: "message?id=" + f.IDs[0]}, nil
			}
			list.Page, list.Older = page, older(url.Values{"key": {*f.Key}}, page)
			return found()
		}
	}
	return found()
}
