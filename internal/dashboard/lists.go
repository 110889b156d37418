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
	groupRows   = 100
)

// selection reads which of this destination's messages an address means. It
// travels in the query, since a form would rewrite the line ends in a reason.
func (d *Dashboard) selection(r *request) outboxdb.Filter {
	query := r.URL.Query()
	f := outboxdb.Filter{Destination: d.config.Destination, IDs: query["id"], Statuses: query["status"], ErrorID: query.Get("error")}
	if query.Has("reason") {
		f.Reason = new(query.Get("reason"))
	}
	if query.Has("key") {
		f.Key = new(query.Get("key"))
	}
	return f
}

type deadPage struct {
	*outboxdb.GroupPage
	// Reason is set on the page that splits one into its errors.
	Reason *string
	// First and Last number the groups shown, and Previous and Next are the addresses of the others.
	First, Last    int64
	Previous, Next string
	Elsewhere      []outboxdb.Match
}

func (d *Dashboard) deadLetters(r *request) (view, error) {
	f := outboxdb.Filter{Destination: d.config.Destination, Statuses: []string{"dead"}, Reason: d.selection(r).Reason}
	from := func(skip int64) string {
		query := url.Values{"skip": {strconv.FormatInt(max(0, skip), 10)}}
		if f.Reason != nil {
			query.Set("reason", *f.Reason)
		}
		return "dead?" + query.Encode()
	}
	skip, err := strconv.ParseUint(cmp.Or(r.FormValue("skip"), "0"), 10, 31)
	if err != nil {
		return view{}, outboxdb.Invalid("%.60q is not a number of groups to skip", r.FormValue("skip"))
	}
	groups, err := d.config.Admin.Groups(r.Context(), f, f.Reason != nil, int(skip), groupRows)
	if err != nil {
		return view{}, err
	}
	page := deadPage{GroupPage: groups, Reason: f.Reason, First: int64(skip) + 1, Last: int64(skip) + int64(len(groups.Groups))}
	switch {
	case skip > 0 && len(groups.Groups) == 0:
		return view{redirect: from(0)}, nil
	case skip > 0:
		page.Previous = from(int64(skip) - groupRows)
	case len(groups.Groups) == 0:
		if page.Elsewhere, err = d.elsewhere(r, outboxdb.Discard, f); err != nil {
			return view{}, err
		}
	}
	if page.Last < groups.Total.Groups {
		page.Next = from(page.Last)
	}
	return view{Template: "dead", Title: "Dead letters", Data: page}, nil
}

// elsewhere finds matches in other destinations. With too many of those to ask, a page speaks only for its own.
func (d *Dashboard) elsewhere(r *request, verb outboxdb.Verb, f outboxdb.Filter) ([]outboxdb.Match, error) {
	matches, err := d.config.Admin.Elsewhere(r.Context(), verb, f)
	if errors.Is(err, outboxdb.ErrInvalid) {
		return nil, nil
	}
	return matches, err
}

func (d *Dashboard) blockedKeys(r *request) (view, error) {
	keys, total, err := d.config.Admin.BlockedKeys(r.Context(), d.config.Destination, blockedRows)
	return view{Template: "blocked", Title: "Blocked keys", Data: struct {
		Keys  []outboxdb.BlockedKey
		Total int64
		More  bool
	}{keys, total, total > int64(len(keys))}}, err
}

type listPage struct {
	Heading, Subject string
	*outboxdb.Page
	Older string // the address of the next page
	// Elsewhere marks messages of other destinations, which these pages do not open.
	Elsewhere bool
	// OfKey marks the messages of one key.
	OfKey bool
	// A search looked for these in turn, and found one. OnlyHere is set if it could not ask other destinations.
	LookedFor []admin.Reading
	Found     admin.Reading
	OnlyHere  bool
	// Everywhere is the address of the same search in all outboxes, if there are many.
	Everywhere string
}

func (d *Dashboard) messages(r *request) (view, error) {
	f := d.selection(r)
	page, err := d.config.Admin.List(r.Context(), f, r.FormValue("after"), pageRows)
	if err != nil {
		return view{}, err
	}
	list := listPage{Heading: "Messages", Page: page, Older: older(r.URL.Query(), page), OfKey: f.Key != nil}
	if len(f.Statuses) > 0 {
		list.Heading = "Messages that are " + strings.Join(f.Statuses, " or ")
	}
	if subject := cmp.Or(f.Key, f.Reason); subject != nil {
		list.Subject = *subject
	} else if f.ErrorID != "" && len(page.Messages) > 0 {
		list.Subject = page.Messages[0].LastError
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
