package dashboard

import (
	"errors"
	"log/slog"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// oddName would break a path, a query, a page or a command that took it for anything but text.
const oddName = "eu/Ac me%2F/../\"o'k`\" <img src=x onerror=window.ran=1>?#,~é"

// played is an engine whose state the test decides.
type played struct {
	state               engine.State
	backlog             outboxdb.Backlog
	unready, unmeasured error
}

func (p *played) State() engine.State                { return p.state }
func (p *played) Ready() error                       { return p.unready }
func (p *played) Backlog() (outboxdb.Backlog, error) { return p.backlog, p.unmeasured }

func working(changes ...func(*played)) *played {
	p := &played{state: engine.NewState(), backlog: outboxdb.Backlog{Rows: map[string]int64{}}}
	p.state.DatabaseUp, p.state.SinkUp = true, true
	for _, change := range changes {
		change(p)
	}
	return p
}

func waiting(status string, n int64, oldest time.Duration) func(*played) {
	return func(p *played) { p.backlog.Rows[status], p.backlog.OldestPending = n, oldest }
}

// manyRig is a table of outboxes that the test adds and drops. Of its rig, only the requests work.
type manyRig struct {
	*rig
	many *Many

	listMu sync.Mutex
	list   []Outbox
}

func newManyRig(t *testing.T, destinations ...string) *manyRig {
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	m := &manyRig{rig: &rig{t: t, client: &http.Client{Jar: jar, Timeout: 2 * time.Minute}}}
	var all []Destination
	for _, name := range destinations {
		all = append(all, Destination{Name: name, Sink: "kafka", Retains: true})
	}
	config := Config{Log: slog.New(slog.NewTextHandler(t.Output(), nil)), Token: func() (string, error) { return testToken, nil }}
	m.many = ForMany(config, Daemon{Several: true, Destinations: all, Outboxes: func() []Outbox {
		m.listMu.Lock()
		defer m.listMu.Unlock()
		return slices.Clone(m.list)
	}})
	m.many.site.readLimit = time.Minute
	m.server = httptest.NewServer(m.many.Handler())
	t.Cleanup(m.server.Close)
	return m
}

// put adds an outbox, or replaces the one of its name.
func (m *manyRig) put(o Outbox) {
	m.listMu.Lock()
	defer m.listMu.Unlock()
	if i, found := slices.BinarySearchFunc(m.list, o.Name, func(o Outbox, name string) int { return strings.Compare(o.Name, name) }); found {
		m.list[i] = o
	} else {
		m.list = slices.Insert(m.list, i, o)
	}
}

func (m *manyRig) drop(name string) {
	m.listMu.Lock()
	defer m.listMu.Unlock()
	m.list = slices.DeleteFunc(m.list, func(o Outbox) bool { return o.Name == name })
}

// tenant adds a real outbox, and returns the rig that writes to it.
func (m *manyRig) tenant(name string, changes ...func(*played)) *rig {
	r := newRig(m.t)
	o := Outbox{Name: name, DB: outboxdb.New(r.pool, outboxdb.DefaultSchema)}
	for range m.many.daemon.Destinations {
		o.Engines = append(o.Engines, working(changes...))
	}
	m.put(o)
	return r
}

// address resolves a page's link as a browser would, and gives it from the top.
func (m *manyRig) address(p page, pattern string) string {
	m.t.Helper()
	to, err := p.url.Parse(p.find(m.t, pattern))
	require.NoError(m.t, err)
	return strings.TrimPrefix(to.RequestURI(), "/")
}

// follow opens the first link whose text starts with these words.
func (m *manyRig) follow(p page, words string) page {
	m.t.Helper()
	return m.get(m.address(p, `href="([^"]*)"[^>]*>`+regexp.QuoteMeta(words)))
}

// submit sends a page's form whose tag ends in this way, with its hidden fields and these others.
func (m *manyRig) submit(p page, tag string, fields ...string) page {
	m.t.Helper()
	form := map[string][]string{}
	for _, name := range []string{"next", "until", "seen"} {
		if strings.Contains(p.html, `name="`+name+`"`) {
			form[name] = []string{p.find(m.t, `name="`+name+`" value="([^"]*)"`)}
		}
	}
	for i := 0; i < len(fields); i += 2 {
		form[fields[i]] = fields[i+1 : i+2]
	}
	return m.send(http.MethodPost, m.address(p, tag), form)
}

const (
	signInTag  = `action="([^"]*signin)"`
	signOutTag = `action="([^"]*signout)"`
	confirmTag = `confirm" method="post" action="([^"]*)"`
)

func (m *manyRig) signIn(form page) page {
	m.t.Helper()
	return m.submit(form, signInTag, "name", "on-call", "token", testToken)
}

// troubles adds an outbox in each state, with names that sort the best first.
func (m *manyRig) troubles() {
	secret := errors.New("private-cause")
	for name, e := range map[string]*played{
		"a/ok":       working(waiting("pending", 3, time.Second)),
		"b/starting": working(func(p *played) { p.state.Starting, p.state.DatabaseUp, p.unmeasured = true, false, secret }),
		"c/behind":   working(waiting("pending", 1_000_000, time.Hour)),
		"d/paused":   working(waiting("pending", 9, time.Hour), func(p *played) { p.state.Paused = true }),
		"e/retrying": working(waiting("retrying", 2, 0), waiting("held", 5, 0)),
		"f/dead":     working(waiting("dead", 1200, 0), func(p *played) { p.state.Paused = true }),
		"g/stalled":  working(waiting("pending", 40, 5*time.Minute)),
		"h/broker":   working(func(p *played) { p.state.SinkUp, p.unready = false, secret }),
		"i/halted":   working(func(p *played) { p.state.Halted, p.unready = true, secret }),
		"j/locked":   working(func(p *played) { p.state.DatabaseUp, p.unready = false, &pgconn.PgError{Code: "55P03"} }),
	} {
		m.put(Outbox{Name: name, Engines: []Engine{e}})
	}
	m.put(Outbox{Name: "k/old", Err: migrate.ErrOutdated})
	m.put(Outbox{Name: "l/*", Err: secret})
	m.many.survey(time.Now().Add(-2 * time.Minute))
	m.list[2].Engines[0].(*played).state.Settled[rules.Sent]++
	m.many.survey(time.Now())
}
