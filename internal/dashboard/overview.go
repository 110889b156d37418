package dashboard

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// ranges are the choices of how far back the charts reach. The first is the default.
var ranges = []chartRange{{"5m", 5 * time.Minute}, {"15m", 15 * time.Minute}, {"1h", time.Hour}}

type chartRange struct {
	Name   string
	length time.Duration
}

type tile struct{ ID, Name, Value, Note, Tone, Link string }

type overviewPage struct {
	Destination, About string
	Ranges             []chartRange
	Range              string
	Working            bool
	Notices            []notice
	Tiles              []tile
	Charts             []chart
}

// overview is the one public page: nothing from a message or an error may reach it unless signed in.
func (d *Dashboard) overview(r *request) (view, error) {
	now := d.currentStatus()
	return d.overviewOf(r, now.status, d.notices(now)), nil
}

// overviewOf takes a status that may be nil, and what keeps messages from flowing.
func (d *Dashboard) overviewOf(r *request, s *admin.Status, trouble []notice) view {
	chosen := ranges[max(0, slices.IndexFunc(ranges, func(c chartRange) bool { return c.Name == r.FormValue("range") }))]
	lag := d.lag(s, len(trouble) == 0)
	page := overviewPage{
		Destination: d.config.Destination, About: "to " + d.config.Sink, Ranges: ranges, Range: chosen.Name,
		Working: len(trouble)+len(lag) == 0, Notices: slices.Concat(trouble, failures(s), lag),
		Tiles: tiles(s, len(trouble) == 0), Charts: d.charts(window{time.Now(), chosen.length}, s),
	}
	if s != nil && !d.config.Retains {
		sent := outboxdb.Count{N: int64(sentBy(d.config.Engine.State()))}
		page.Tiles[len(page.Tiles)-1].Value, page.Tiles[len(page.Tiles)-1].Note = sent.String(), "by this relay, since it started"
	}
	if s != nil && s.Relays > 0 {
		page.About += " · " + term.Plural(s.Relays, "relay")
	}
	if r.operator == "" {
		for i := range page.Notices {
			page.Notices[i].Detail = ""
		}
	}
	title := "Overview"
	if len(page.Notices) > 0 {
		title = strings.TrimSuffix(page.Notices[0].Title, ".")
	}
	return view{Template: "overview", Title: title, Data: page}
}

func tiles(s *admin.Status, flowing bool) []tile {
	known := cmp.Or(s, &admin.Status{})
	count := func(id, name string, c outboxdb.Count, tone, link, note string) tile {
		t := tile{ID: id, Name: name, Value: c.String(), Note: note, Link: link}
		if s == nil {
			t.Value, t.Note = "–", "not known"
		} else if c.N > 0 {
			t.Tone = tone
		}
		return t
	}
	status := func(status, name, tone, note string) tile {
		return count(status, name, known.Counts[status], tone, "messages?status="+status, note)
	}
	drain := "not draining"
	switch left := known.DrainSeconds; {
	// With under a second's work waiting, the difference of the rates is noise.
	case left != nil && *left < 1, flowing && float64(known.Counts["pending"].N) < known.OutPerSecond:
		drain = "keeping up"
	case !flowing:
	case known.Flow.Growing():
		drain = "growing"
	case left != nil:
		drain = "drains in " + span(*left)
	case known.OutPerSecond == 0 && !known.Flow.Quiet(): // no rate is known yet
		drain = "being sent"
	}
	late := ""
	if known.Flow.Behind() {
		late = "warn"
	}
	lastSent := "none in the table"
	if !known.LastSentAt.IsZero() {
		lastSent = "latest " + ago(known.LastSentAt)
	}
	return []tile{
		status("pending", "Pending", late, drain),
		status("retrying", "Retrying", "warn", "awaiting an attempt"),
		count("held", "Held", known.Counts["held"], "warn", "blocked", "blocked keys: "+known.BlockedKeys.String()),
		count("dead", "Dead", known.Counts["dead"], "bad", "dead", "awaiting an operator"),
		status("scheduled", "Scheduled", "", "not yet due"),
		status("sent", "Sent", "", lastSent),
	}
}

func (d *Dashboard) charts(w window, s *admin.Status) []chart {
	h := &d.history
	flow := []series{{"Sent by this relay", "green", h.changes(w, time.Minute, sendRate)}}
	if d.config.Retains {
		if s != nil && s.Relays != 1 {
			flow = append(flow, series{"Sent by all", "violet", levels(&h.rates, w, func(r rates) float64 { return r.out })})
		}
		flow = append(flow, series{"Written", "blue", levels(&h.rates, w, func(r rates) float64 { return r.in })})
	}
	waiting := "messages"
	if s != nil && s.OldestSeconds >= 1 {
		waiting = "the oldest has waited " + span(s.OldestSeconds)
	}
	return []chart{
		drawChart("rates", "In and out", "messages a second, over up to a minute", w, figure, flow...),
		drawChart("backlog", "Backlog", waiting, w, figure,
			series{"Pending", "blue", levels(&h.backlog, w, func(b backlog) float64 { return b.pending })},
			series{"Retrying or held", "amber", levels(&h.backlog, w, func(b backlog) float64 { return b.stuck })},
			series{"Dead", "red", levels(&h.backlog, w, func(b backlog) float64 { return b.dead })}),
		drawChart("latency", "Latency", "from insert to confirm, on this relay", w, span,
			series{"Median", "green", h.peaks(w, func(c counters) float64 { return c.median })},
			series{"99th percentile", "violet", h.peaks(w, func(c counters) float64 { return c.slowest })}),
	}
}
