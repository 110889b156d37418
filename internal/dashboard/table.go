package dashboard

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

const tableRows = 200

type row struct {
	Outbox, Destination, Folder string
	condition                   // the worst
	Also                        []health
	Measured                    bool
	Backlog, Dead               int64
	Oldest                      time.Duration
}

// tally is how many rows have one health.
type tally struct {
	Health health
	Rows   int64
	Link   string
}

func (t tally) String() string {
	if t.Health == deadLetters {
		return humanize.Comma(t.Rows) + " with dead letters" // a bare number would seem to count messages
	}
	return humanize.Comma(t.Rows) + " " + t.Health.String()
}

type tablePage struct {
	About, Name, State string
	Summary            []tally
	Rows               []row
	LeftOut            []tally
}

// table is public, and asks no database.
func (m *Many) table(r *request) (view, error) {
	page := tablePage{Name: strings.Trim(r.FormValue("name"), " \t\r\n\"'“”‘’`\u00a0\u200b\uFEFF"), State: r.FormValue("state")}
	var rows []row
	var waiting int64
	for _, p := range m.places() {
		row := m.row(p)
		if r.operator == "" {
			row.Detail = ""
		}
		rows, waiting = append(rows, row), waiting+row.Backlog
	}
	slices.SortStableFunc(rows, worseFirst)
	page.About = fmt.Sprintf("%s · %s · %s waiting",
		outboxCount(len(rows)/len(m.daemon.Destinations)), term.Plural(len(m.daemon.Destinations), "destination"), term.Plural(waiting, "message"))
	page.Summary = tallies(rows, "")

	part := strings.ToLower(page.Name)
	rows = slices.DeleteFunc(rows, func(row row) bool {
		return page.State != "" && row.Health.String() != page.State ||
			!strings.Contains(strings.ToLower(row.Outbox), part) && !strings.Contains(strings.ToLower(row.Destination), part)
	})
	page.Rows = rows[:min(len(rows), tableRows)]
	page.LeftOut = tallies(rows[len(page.Rows):], page.Name)

	title := "Overview"
	if len(page.Summary) > 0 && page.Summary[0].Health < starting {
		title = page.Summary[0].String()
	}
	return view{Template: "table", Title: title, Data: page}, nil
}

// worseFirst leaves healthy rows in the order of their names, so that traffic does not shuffle them.
func worseFirst(a, b row) int {
	if a.Health != b.Health || a.Health == healthy {
		return cmp.Compare(a.Health, b.Health)
	}
	return cmp.Or(cmp.Compare(b.Dead, a.Dead), cmp.Compare(b.Oldest, a.Oldest))
}

// tallies counts sorted rows. Each links to those of its health that have the name.
func tallies(rows []row, name string) (all []tally) {
	for _, row := range rows {
		if len(all) == 0 || all[len(all)-1].Health != row.Health {
			query := url.Values{"state": {row.Health.String()}}
			if name != "" {
				query.Set("name", name)
			}
			all = append(all, tally{Health: row.Health, Link: "?" + query.Encode()})
		}
		all[len(all)-1].Rows++
	}
	return all
}

func (m *Many) row(p place) row {
	r := row{Outbox: p.outbox.Name, Destination: p.destination.Name, Folder: folder(p.outbox.Name, p.destination.Name)}
	if p.engine == nil {
		r.condition = unservedBy(p.outbox.Err)
		if strings.Contains(r.Outbox, "*") {
			r.Cause = "The relay cannot look for the outboxes that the * stands for."
		}
		return r
	}
	b, err := p.engine.Backlog()
	if err != nil {
		b = outboxdb.Backlog{}
	}
	r.Measured, r.Backlog, r.Dead = err == nil, b.Rows["pending"]+b.Rows["retrying"]+b.Rows["held"], b.Rows["dead"]
	r.Oldest = max(b.OldestPending, b.OldestRetrying)
	all := conditions(p.engine, b, err, m.flowOf(p.engine, b))
	r.condition = all[0]
	for _, c := range all[1:] {
		if c.Health < starting && c.Health != r.Health {
			r.Also = append(r.Also, c.Health)
		}
	}
	return r
}
