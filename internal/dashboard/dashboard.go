// Package dashboard serves a relay's web pages. Anyone who can reach them sees
// totals. Whatever came from a message, and every action, needs the token.
package dashboard

import (
	"embed"
	"io/fs"
	"log/slog"
	"net/http"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

//go:embed static templates
var files embed.FS

// Engine is the *engine.Engine that a dashboard shows.
type Engine interface {
	State() engine.State
	Ready() error
	Backlog() (outboxdb.Backlog, error)
}

// Config describes the relay that a dashboard shows.
type Config struct {
	Destination, Sink string
	// Retains is whether sent rows stay long enough for rates to be read from them.
	Retains bool
	Engine  Engine
	// Admin must not share connections with the engine. Only requests use it.
	Admin *admin.Admin

	// Service, unless nil, answers /healthz and /readyz.
	Service Service
	// Token returns the admin token as it is now, or "" if there is none.
	Token func() (string, error)
	// Hosts are the names to answer to, beside localhost and IP addresses, as from Hostname.
	Hosts []string
	Log   *slog.Logger
}

// Dashboard is the pages, and the history behind their charts.
type Dashboard struct {
	config  Config
	history history
	status  statusCache
	// acting lets one action run at a time, which leaves a connection for pages.
	acting chan struct{}
	gate   *gate
	// readLimit is how long a page may wait for the database.
	readLimit time.Duration
}

// New does no work in the background. Record fills the charts.
func New(config Config) *Dashboard {
	return &Dashboard{config: config, acting: make(chan struct{}, 1), gate: new(gate), readLimit: 10 * time.Second}
}

// Handler serves the pages.
func (d *Dashboard) Handler() http.Handler {
	return d.handler(frame{Destination: d.config.Destination}, d.pages())
}

func (d *Dashboard) pages() map[string]pageFunc {
	return map[string]pageFunc{
		"GET /{$}":      d.overview,
		"GET /dead":     d.private(d.deadLetters),
		"GET /blocked":  d.private(d.blockedKeys),
		"GET /messages": d.private(d.messages),
		"GET /search":   d.private(d.search),
		"GET /message":  d.private(d.message),
		"GET /retry":    d.confirming(d, outboxdb.Retry),
		"POST /retry":   d.confirming(d, outboxdb.Retry),
		"GET /discard":  d.confirming(d, outboxdb.Discard),
		"POST /discard": d.confirming(d, outboxdb.Discard),
		"GET /action":   d.private(d.action),
	}
}

// handler adds signing in to the pages. They link to each other by relative
// addresses, so a proxy can put them under any path.
func (d *Dashboard) handler(top frame, pages map[string]pageFunc) http.Handler {
	mux := http.NewServeMux()
	static, _ := fs.Glob(files, "static/*")
	for _, name := range static {
		mux.Handle("GET /"+name, http.FileServerFS(files))
	}
	mux.Handle("GET /", d.serve(top, lost))
	pages["GET /signin"], pages["POST /signin"], pages["POST /signout"] = d.signInPage, d.signIn, d.signOut
	for pattern, page := range pages {
		mux.Handle(pattern, d.serve(top, page))
	}
	return d.withProbes(guard(d.config.Hosts, mux))
}
