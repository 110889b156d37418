package dashboard

import (
	"errors"
	"net/url"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// sureStart is how many digits make it unlikely that an id starts with a text by chance.
const sureStart = 8

// search looks in other destinations last rather than not at all, since a
// message in the wrong one is a common reason for "it never arrived".
func (d *Dashboard) search(r *request) (view, error) {
	text := r.FormValue("q")
	if err := outboxdb.CheckText(text); err != nil {
		return view{}, err
	}
	readings := admin.Readings(text)
	list := listPage{Heading: "Search", Subject: text, Page: &outboxdb.Page{}, LookedFor: readings}
	if r.IsMany {
		list.Everywhere = r.Root + "search?" + url.Values{"q": {text}}.Encode()
	}
	shown := view{Template: "messages", Title: "Search", Query: text, Data: &list}
	for i := range readings {
		for _, destination := range []string{d.config.Destination, ""} {
			found, page, err := admin.Search(r.Context(), d.config.Admin, readings[i:i+1], destination, pageRows)
			switch {
			case destination == "" && errors.Is(err, outboxdb.ErrInvalid): // too many destinations to look through
				list.OnlyHere = true
				continue
			case err != nil:
				return view{}, err
			case found.Kind == "":
				continue
			}
			list.Page, list.Found, list.Elsewhere, list.OfKey = page, found, destination == "", found.Kind == "key"
			switch {
			case list.Elsewhere:
			case list.OfKey:
				list.Older = older(url.Values{"key": {found.Text}}, page)
			case len(page.Messages) == 1 && len(found.Text) >= sureStart:
				return view{redirect: "message?id=" + page.Messages[0].ID}, nil
			}
			return shown, nil
		}
	}
	return shown, nil
}
