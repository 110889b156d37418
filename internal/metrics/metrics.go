// Package metrics shows engines' state to Prometheus. No label comes from a
// message, so each engine has a fixed number of series.
package metrics

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// reading is one destination of one outbox, as a scrape found it.
type reading struct {
	engine.State
	backlog outboxdb.Backlog
	// measured is false when the database does not answer. The backlog is then
	// left out, since an old figure would mislead.
	measured bool
	served   bool // it has an engine
	labels   []string
}

func read(e *engine.Engine) reading {
	backlog, err := e.Backlog()
	return reading{State: e.State(), backlog: backlog, measured: err == nil, served: true}
}

// family is the series of one name.
type family struct {
	name, help, label string
	always            bool // it is there without an engine too
	collect           func(*reading, series)
}

var families = []family{
	{name: "publishes_total", help: "Messages handed to the sink, by outcome.", label: "outcome", collect: func(r *reading, s series) {
		for outcome, n := range r.Publishes {
			s.counter(n, sinks.Outcome(outcome).String())
		}
	}},
	{name: "settled_total", help: "Rows that this relay gave a new status.", label: "status", collect: func(r *reading, s series) {
		for status, n := range r.Settled {
			s.counter(n, string(status))
		}
	}},
	{name: "purged_total", help: "Final rows that retention deleted.",
		collect: func(r *reading, s series) { s.counter(r.Purged) }},
	{name: "takeovers_total", help: "Times that this relay started a transactional producer for Kafka.",
		collect: func(r *reading, s series) { s.counter(r.Takeovers) }},
	{name: "transaction_gaps_total", help: "Times that the record of the last Kafka transaction was lost or did not match, so that rows may have gone twice.",
		collect: func(r *reading, s series) { s.counter(r.ReceiptGaps) }},
	{name: "delivery_seconds", help: "Time from a row's insert, or its due time, to the broker's confirm.",
		collect: func(r *reading, s series) { s.histogram(r.Latency) }},
	{name: "batch_rows", help: "Rows in a batch.",
		collect: func(r *reading, s series) { s.histogram(r.BatchRows) }},
	{name: "database_up", help: "Whether the last look at the outbox succeeded.", always: true,
		collect: func(r *reading, s series) { s.flag(r.DatabaseUp) }},
	{name: "sink_up", help: "Whether the broker takes messages.",
		collect: func(r *reading, s series) { s.flag(r.SinkUp) }},
	{name: "sink_blocked", help: "Whether the broker has blocked publishers.",
		collect: func(r *reading, s series) { s.flag(r.SinkBlocked) }},
	{name: "listening", help: "Whether notifications are in use, beside polling.",
		collect: func(r *reading, s series) { s.flag(r.Listening) }},
	{name: "paused", help: "Whether an operator has paused the destination.",
		collect: func(r *reading, s series) { s.flag(r.Paused) }},
	{name: "halted", help: "Whether the relay sends nothing because it could not keep its guarantees on this database.",
		collect: func(r *reading, s series) { s.flag(r.Halted) }},
	{name: "backlog_up", help: "Whether the backlog could be measured.", always: true,
		collect: func(r *reading, s series) { s.flag(r.measured) }},
	{name: "backlog_messages", help: "Unfinished rows by status. Large counts are estimated (pending) or capped (others).", label: "status",
		collect: func(r *reading, s series) {
			if r.measured {
				for status, n := range r.backlog.Rows {
					s.send(prometheus.GaugeValue, float64(n), status)
				}
			}
		}},
	{name: "oldest_pending_seconds", help: "Age of the oldest row that could be sent now. Scheduled, retrying, held and dead rows do not count.",
		collect: func(r *reading, s series) { s.age(r, r.backlog.OldestPending) }},
	{name: "oldest_retrying_seconds", help: "Age of the oldest row that the broker keeps refusing or pushing back.",
		collect: func(r *reading, s series) { s.age(r, r.backlog.OldestRetrying) }},
}

func (f family) describe(fixed prometheus.Labels, labels ...string) *prometheus.Desc {
	if f.label != "" {
		labels = slices.Concat(labels, []string{f.label})
	}
	return prometheus.NewDesc("outbox_relay_"+f.name, f.help, labels, fixed)
}

// series takes one reading's values of one family.
type series struct {
	to          chan<- prometheus.Metric
	description *prometheus.Desc
	labels      []string
}

func (s series) send(kind prometheus.ValueType, value float64, label ...string) {
	s.to <- prometheus.MustNewConstMetric(s.description, kind, value, slices.Concat(s.labels, label)...)
}

func (s series) counter(n uint64, label ...string) {
	s.send(prometheus.CounterValue, float64(n), label...)
}

func (s series) flag(on bool) { s.send(prometheus.GaugeValue, map[bool]float64{true: 1}[on]) }

func (s series) age(r *reading, age time.Duration) {
	if r.measured {
		s.send(prometheus.GaugeValue, age.Seconds())
	}
}

func (s series) histogram(h engine.Histogram) {
	buckets := make(map[float64]uint64, len(h.Bounds))
	for i, bound := range h.Bounds {
		buckets[bound] = h.Within[i]
	}
	s.to <- prometheus.MustNewConstHistogram(s.description, h.Within[len(h.Bounds)], h.Sum, buckets, s.labels...)
}

type collector struct {
	engine       *engine.Engine
	descriptions []*prometheus.Desc // one for each family
}

// New returns the collector of an engine.
func New(e *engine.Engine) prometheus.Collector {
	c := &collector{engine: e}
	for _, f := range families {
		c.descriptions = append(c.descriptions, f.describe(prometheus.Labels{"destination": e.State().Destination}))
	}
	return c
}

func (c *collector) Describe(ch chan<- *prometheus.Desc) {
	for _, description := range c.descriptions {
		ch <- description
	}
}

func (c *collector) Collect(ch chan<- prometheus.Metric) {
	r := read(c.engine)
	for i, f := range families {
		f.collect(&r, series{to: ch, description: c.descriptions[i]})
	}
}
