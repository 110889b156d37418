// Package metrics shows an engine's state to Prometheus. No label comes from a
// message, so the number of series is fixed.
package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/sinks"
)

type collector struct {
	engine       *engine.Engine
	descriptions map[string]*prometheus.Desc
}

// New returns the collector of an engine.
func New(e *engine.Engine) prometheus.Collector {
	c := &collector{e, map[string]*prometheus.Desc{}}
	describe := func(name, help string, labels ...string) {
		c.descriptions[name] = prometheus.NewDesc("outbox_relay_"+name, help, labels, prometheus.Labels{"destination": e.State().Destination})
	}
	describe("publishes_total", "Messages handed to the sink, by outcome.", "outcome")
	describe("settled_total", "Rows that this relay gave a new status.", "status")
	describe("purged_total", "Final rows that retention deleted.")
	describe("delivery_seconds", "Time from a row's insert, or its due time, to the broker's confirm.")
	describe("batch_rows", "Rows in a batch.")
	describe("database_up", "Whether the last look at the outbox succeeded.")
	describe("sink_up", "Whether the broker takes messages.")
	describe("sink_blocked", "Whether the broker has blocked publishers.")
	describe("listening", "Whether notifications are in use, beside polling.")
	describe("paused", "Whether an operator has paused the destination.")
	describe("halted", "Whether the relay sends nothing because it could not keep its guarantees on this database.")
	describe("backlog_up", "Whether the backlog could be measured.")
	describe("backlog_messages", "Unfinished rows by status. Large counts are estimated (pending) or capped (others).", "status")
	describe("oldest_pending_seconds", "Age of the oldest row that could be sent now. Scheduled, retrying, held and dead rows do not count.")
	describe("oldest_retrying_seconds", "Age of the oldest row that the broker keeps refusing or pushing back.")
	return c
}

func (c *collector) Describe(ch chan<- *prometheus.Desc) {
	for _, description := range c.descriptions {
		ch <- description
	}
}

func (c *collector) Collect(ch chan<- prometheus.Metric) {
	counter := func(name string, n uint64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(c.descriptions[name], prometheus.CounterValue, float64(n), labels...)
	}
	gauge := func(name string, value float64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(c.descriptions[name], prometheus.GaugeValue, value, labels...)
	}
	s := c.engine.State()
	for outcome, n := range s.Publishes {
		counter("publishes_total", n, sinks.Outcome(outcome).String())
	}
	for status, n := range s.Settled {
		counter("settled_total", n, string(status))
	}
	counter("purged_total", s.Purged)
	for name, h := range map[string]engine.Histogram{"delivery_seconds": s.Latency, "batch_rows": s.BatchRows} {
		buckets := map[float64]uint64{}
		for i, bound := range h.Bounds {
			buckets[bound] = h.Within[i]
		}
		ch <- prometheus.MustNewConstHistogram(c.descriptions[name], h.Within[len(h.Bounds)], h.Sum, buckets)
	}
	backlog, err := c.engine.Backlog()
	for name, on := range map[string]bool{
		"database_up": s.DatabaseUp, "sink_up": s.SinkUp, "sink_blocked": s.SinkBlocked, "listening": s.Listening, "paused": s.Paused,
		"halted": s.Halted, "backlog_up": err == nil,
	} {
		gauge(name, map[bool]float64{true: 1}[on])
	}

	// The backlog is left out when the database does not answer, since an old figure would mislead.
	if err == nil {
		for status, n := range backlog.Rows {
			gauge("backlog_messages", float64(n), status)
		}
		gauge("oldest_pending_seconds", backlog.OldestPending.Seconds())
		gauge("oldest_retrying_seconds", backlog.OldestRetrying.Seconds())
	}
}
