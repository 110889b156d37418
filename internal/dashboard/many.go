package dashboard

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// Outbox is one that a daemon serves, or would if Err did not stand in the way.
type Outbox struct {
	Name string
	Err  error
	DB   *outboxdb.DB
	// Engines is in the order of the destinations, and empty while Err is set.
	// None of their methods may ask the database.
	Engines []Engine
}

// Destination is what Config says of one, for a daemon that has several.
type Destination struct {
	Name, Sink string
	Retains    bool
}

// Daemon describes what a Many shows.
type Daemon struct {
	// Several is whether its settings can select more than one outbox.
	Several      bool
	Destinations []Destination
	// Outboxes gives them in the order of their names, without asking a database.
	Outboxes func() []Outbox
}

// Many is a table of a daemon's outboxes, which leads to the pages of each.
type Many struct {
	site   *Dashboard
	daemon Daemon

	mu       sync.Mutex
	boards   map[Engine]*board
	activity map[Engine]activity
}

// ForMany takes Token, Hosts and Log from the config. Record fills the charts and notices stalls.
func ForMany(config Config, daemon Daemon) *Many {
	return &Many{site: New(config), daemon: daemon, boards: map[Engine]*board{}}
}

// sole reports whether there can be only one place, which needs no table.
func (m *Many) sole() bool { return !m.daemon.Several && len(m.daemon.Destinations) == 1 }

// Handler serves the table at the top, and the pages of each place in a folder.
// Their relative links thus stay with that place.
func (m *Many) Handler() http.Handler {
	if m.sole() {
		return m.soleHandler()
	}
	pages := map[string]pageFunc{
		"GET /{$}":    m.table,
		"GET /search": m.site.private(m.search),
		"GET /outbox/{place}/signin": m.within(func(r *request, _ place) (view, error) {
			return m.site.signInPage(r)
		}),
	}
	for pattern := range m.site.pages() {
		pages[strings.Replace(pattern, "/", "/outbox/{place}/", 1)] = m.within(func(r *request, p place) (view, error) {
			return m.open(p).pages()[pattern](r)
		})
	}
	return m.site.handler(frame{IsMany: true, Destination: "All outboxes"}, pages)
}

// soleHandler has the routes of a Dashboard.
func (m *Many) soleHandler() http.Handler {
	pages := m.site.pages()
	for pattern := range pages {
		pages[pattern] = func(r *request) (view, error) {
			switch p := append(m.places(), place{})[0]; {
			case p.engine != nil:
				return m.open(p).pages()[pattern](r)
			case r.URL.Path == "/":
				return m.overviewWithout(r, p.outbox.Err), nil
			default:
				return unserved(r, http.StatusServiceUnavailable, unservedBy(p.outbox.Err)), nil
			}
		}
	}
	return m.site.handler(frame{Destination: m.daemon.Destinations[0].Name}, pages)
}

// place is one destination of one outbox.
type place struct {
	outbox      Outbox
	destination Destination
	engine      Engine // nil while the outbox is not served
}

func (m *Many) places() (all []place) {
	for _, o := range m.daemon.Outboxes() {
		for i, destination := range m.daemon.Destinations {
			p := place{outbox: o, destination: destination}
			if i < len(o.Engines) {
				p.engine = o.Engines[i]
			}
			all = append(all, p)
		}
	}
	return all
}

// within finds the place that an address names, and serves a page if it has any.
func (m *Many) within(page func(*request, place) (view, error)) pageFunc {
	return func(r *request) (view, error) {
		outbox, destination, _ := strings.Cut(r.PathValue("place"), ",")
		outbox, destination = unslug(outbox), unslug(destination)
		r.Root, r.Folder = "../../", folder(outbox, destination)
		all := m.places()
		i := slices.IndexFunc(all, func(p place) bool { return p.outbox.Name == outbox && p.destination.Name == destination })
		r.Outbox, r.Destination = cmp.Or(outbox, "(none)"), cmp.Or(destination, "(none)")
		switch {
		case i < 0:
			return unserved(r, http.StatusNotFound, condition{Cause: "It was dropped or renamed, or this relay's settings do not select it."}), nil
		case all[i].engine == nil:
			return unserved(r, http.StatusServiceUnavailable, unservedBy(all[i].outbox.Err)), nil
		}
		return page(r, all[i])
	}
}

func unserved(r *request, status int, why condition) view {
	title := "This outbox is not being served"
	if status == http.StatusNotFound {
		title = "This outbox is not here"
	}
	if r.operator == "" {
		why.Detail = ""
	}
	return view{status: status, Template: "unserved", Title: title, Data: map[string]any{
		"Title": title, "Why": why, "Root": r.Root, "Posted": r.Method == http.MethodPost,
	}}
}

// folder is the address of a place's pages, from the top.
func folder(outbox, destination string) string {
	return "outbox/" + slug(outbox) + "," + slug(destination) + "/"
}

// slug writes a name without slashes or percent signs, which proxies rewrite.
// A slash becomes a dot, and any other odd byte a tilde and two hex digits.
func slug(name string) string {
	var text strings.Builder
	for _, c := range []byte(name) {
		switch {
		case c == '/':
			text.WriteByte('.')
		case c == '_', c == '-', '0' <= c && c <= '9', 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z':
			text.WriteByte(c)
		default:
			fmt.Fprintf(&text, "~%02X", c)
		}
	}
	return text.String()
}

// unslug leaves a text as it is if slug cannot have written it.
func unslug(text string) string {
	if name, err := url.PathUnescape(strings.NewReplacer(".", "/", "~", "%").Replace(text)); err == nil {
		return name
	}
	return text
}
