package dashboard

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"html/template"
	"math"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

type request struct {
	*http.Request
	response http.ResponseWriter
	operator string // empty unless signed in
	frame
}

// frame is what a page is about, and where it lies.
type frame struct {
	IsInbox, IsMany bool
	IsLost          bool // its address is unknown, so only Root leads anywhere
	Destination     string
	// On the pages of one outbox among many, Root leads up to the table, and Folder from there back down.
	Outbox, Root, Folder string
	// Here is the page's own address, from the top.
	Here string
}

type pageFunc func(*request) (view, error)

// view is a page to show, or a relative address to go to.
type view struct {
	redirect string
	status   int

	Template, Title, Query string
	Data                   any
	Operator               string
	// Live pages refresh as a whole. Others do if they have an element with data-refresh.
	Live bool
	frame
}

// Whatever came from a message goes through visible, lines or cut, which spell
// out the characters that a browser would hide or obey. html/template sees to markup.
var templateFuncs = template.FuncMap{
	"visible": term.Line, "lines": term.Block, "cut": term.Cut,
	"plural": term.Plural[int64], "comma": humanize.Comma, "ago": ago, "stamp": stamp, "span": span, "split": splitProse, "outboxes": outboxCount,
	"odd":   func(n int) bool { return n%2 == 1 },
	"bytes": func(n int) string { return humanize.IBytes(uint64(n)) },
}

// livePages show things that change by themselves.
var livePages = []string{"dead", "blocked", "messages", "message", "inbox_messages", "inbox_message"}

var templates = sync.OnceValue(func() map[string]*template.Template {
	all := map[string]*template.Template{}
	for _, name := range []string{
		"overview", "signin", "dead", "blocked", "messages", "message", "confirm", "action", "problem",
		"table", "found", "unserved", "lost",
		"inbox", "inbox_messages", "inbox_message", "inbox_confirm",
	} {
		all[name] = template.Must(template.New("layout.html").Funcs(templateFuncs).ParseFS(files,
			"templates/layout.html", "templates/parts.html", "templates/"+name+".html"))
	}
	return all
})

func (d *Dashboard) serve(top frame, page pageFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), d.readLimit)
		defer cancel()
		asked := &request{Request: r.WithContext(ctx), response: w, operator: d.operator(r), frame: top}
		asked.Here = strings.TrimPrefix(r.URL.RequestURI(), "/")
		v, err := page(asked)
		if err != nil {
			v = explain(err)
		}
		if v.redirect != "" {
			w.Header().Set("Location", v.redirect) // http.Redirect would make it absolute
			w.WriteHeader(http.StatusSeeOther)
			return
		}
		v.Operator, v.frame = asked.operator, asked.frame
		v.Live = r.Method == http.MethodGet && (slices.Contains(livePages, v.Template) || v.Template == "problem" && v.status == http.StatusServiceUnavailable)
		var html bytes.Buffer
		if err := templates()[v.Template].Execute(&html, v); err != nil {
			d.config.Log.Error("the dashboard cannot draw a page", "page", v.Template, "error", err)
			http.Error(w, "The page cannot be drawn. The relay's log says why.", http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.WriteHeader(cmp.Or(v.status, http.StatusOK))
		_, _ = html.WriteTo(w)
	}
}

func problem(status int, title, advice string, cause error) view {
	return view{status: status, Template: "problem", Title: title, Data: struct {
		Title, Advice string
		Cause         error
	}{title, advice, cause}}
}

// lost answers an address that no page has. Its links are relative like all others, so they climb back to the top.
func lost(r *request) (view, error) {
	r.IsLost, r.Root = true, "./"+strings.Repeat("../", max(0, strings.Count(r.URL.EscapedPath(), "/")-1))
	return view{status: http.StatusNotFound, Template: "lost", Title: "No such page", Data: r.Root}, nil
}

// explain shows the cause, so only private pages may return an error.
func explain(err error) view {
	switch {
	case errors.Is(err, outboxdb.ErrInvalid):
		return problem(http.StatusBadRequest, "That request is not valid", "Nothing was changed.", err)
	case outboxdb.IsDenied(err):
		return problem(http.StatusServiceUnavailable, "This relay's database role lacks a grant", "`relay doctor` names the grant to give.", err)
	case errors.Is(err, inboxdb.ErrNotFound):
		return problem(http.StatusNotFound, "No such message", "It has run or was discarded. Nothing was changed.", nil)
	case errors.Is(err, context.DeadlineExceeded):
		return problem(http.StatusServiceUnavailable, "PostgreSQL did not answer in time",
			"Reload to try again. The relay's commands wait longer than a page does.", nil)
	}
	return problem(http.StatusServiceUnavailable, "The database cannot be read", "Reload to try again. `relay doctor` checks the database.", err)
}

// command is one in backquotes. It may have more of them in a name that is quoted for the shell.
var command = regexp.MustCompile("`((?:\\\\.|'[^']*'|[^`])*)`")

// splitProse gives the words of some advice and its commands in turn.
func splitProse(text string) (parts []string) {
	end := 0
	for _, at := range command.FindAllStringSubmatchIndex(text, -1) {
		parts, end = append(parts, text[end:at[0]], text[at[2]:at[3]]), at[1]
	}
	return append(parts, text[end:])
}

func outboxCount(n int) string {
	if n == 1 {
		return "1 outbox"
	}
	return humanize.Comma(int64(n)) + " outboxes"
}

// figure writes a number with about three digits.
func figure(v float64) string {
	switch {
	case v >= 1e6:
		return figure(v/1e6) + "M"
	case v >= 1e4:
		return figure(v/1e3) + "k"
	case v >= 100:
		return humanize.Comma(int64(math.Round(v)))
	case v >= 1:
		return humanize.Ftoa(math.Round(v*10) / 10)
	}
	return humanize.Ftoa(math.Round(v*100) / 100)
}

// span writes a number of seconds in the unit that suits it.
func span(seconds float64) string {
	switch {
	case seconds <= 0:
		return "0 s"
	case seconds < 1:
		return figure(seconds*1000) + " ms"
	case seconds < 10:
		return figure(seconds) + " s"
	case seconds < 120:
		return figure(math.Round(seconds)) + " s"
	case seconds < 600:
		return figure(seconds/60) + " min"
	case seconds < 2*3600:
		return figure(math.Round(seconds/60)) + " min"
	case seconds < 2*86400:
		return figure(seconds/3600) + " h"
	}
	return figure(seconds/86400) + " days"
}

func ago(t time.Time) string {
	seconds := math.Round(time.Since(t).Seconds())
	switch {
	case seconds < -1:
		return "in " + span(-seconds)
	case seconds < 1:
		return "just now"
	}
	return span(seconds) + " ago"
}

func stamp(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000 UTC") }
