// Package metrics holds the relay's Prometheus collectors. No label comes from
// a message, so the number of series is fixed.
package metrics

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/internal/store"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	prefix         = "outbox_relay_"
	backlogTimeout = 3 * time.Second
)

// Relay is one relay's metrics. They count whether or not they are registered.
type Relay struct {
	Outcomes    *prometheus.CounterVec
	Settled     *prometheus.CounterVec
	Purged      prometheus.Counter
	Latency     prometheus.Histogram
	BatchRows   prometheus.Histogram
	DatabaseUp  prometheus.Gauge
	SinkUp      prometheus.Gauge
	SinkBlocked prometheus.Gauge
	Listening   prometheus.Gauge
	Paused      prometheus.Gauge

	backlogRows, oldestPending, oldestRetrying *prometheus.Desc
	readBacklog                                func(context.Context) (store.Backlog, error)

	mu         sync.Mutex
	backlog    store.Backlog
	backlogErr error
	freshUntil time.Time
}

// New makes the metrics of one destination. A scrape may call readBacklog.
func New(destination string, readBacklog func(context.Context) (store.Backlog, error)) *Relay {
	labels := prometheus.Labels{"destination": destination}
	counter := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Name: prefix + name, Help: help, ConstLabels: labels}
	}
	gauge := func(name, help string) prometheus.Gauge {
		return prometheus.NewGauge(prometheus.GaugeOpts(counter(name, help)))
	}
	histogram := func(name, help string, buckets ...float64) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{Name: prefix + name, Help: help, ConstLabels: labels, Buckets: buckets})
	}
	m := &Relay{
		Outcomes: prometheus.NewCounterVec(counter("publishes_total", "Messages handed to the sink, by outcome."), []string{"outcome"}),
		Settled:  prometheus.NewCounterVec(counter("settled_total", "Rows that this relay gave a new status."), []string{"status"}),
		Purged:   prometheus.NewCounter(counter("purged_total", "Final rows that retention deleted.")),
		Latency: histogram("delivery_seconds", "Time from a row's insert, or its due time, to the broker's confirm.",
			.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600),
		BatchRows:   histogram("batch_rows", "Rows in a batch.", 1, 3, 10, 30, 100, 300, 1000, 3000, 10000),
		DatabaseUp:  gauge("database_up", "Whether the last look at the outbox succeeded."),
		SinkUp:      gauge("sink_up", "Whether the broker takes messages."),
		SinkBlocked: gauge("sink_blocked", "Whether the broker has blocked publishers."),
		Listening:   gauge("listening", "Whether notifications are in use, beside polling."),
		Paused:      gauge("paused", "Whether an operator has paused the destination."),

		backlogRows: prometheus.NewDesc(prefix+"backlog_messages",
			"Unfinished rows by status. Large counts are estimated (pending) or capped (others).", []string{"status"}, labels),
		oldestPending: prometheus.NewDesc(prefix+"oldest_pending_seconds",
			"Age of the oldest row that could be sent now. Scheduled, retrying, held and dead rows do not count.", nil, labels),
		oldestRetrying: prometheus.NewDesc(prefix+"oldest_retrying_seconds",
			"Age of the oldest row that the broker keeps refusing or pushing back.", nil, labels),
		readBacklog: readBacklog,
	}
	// A series that starts at zero lets an alert see its first increase.
	for outcome := sinks.Unknown; outcome <= sinks.PushedBack; outcome++ {
		m.Outcomes.WithLabelValues(outcome.String())
	}
	for _, status := range []string{"sent", "retrying", "held", "dead", "expired", "unconfirmed"} {
		m.Settled.WithLabelValues(status)
	}
	return m
}

// Set makes a gauge 1 or 0.
func Set(gauge prometheus.Gauge, on bool) {
	if on {
		gauge.Set(1)
	} else {
		gauge.Set(0)
	}
}

func (m *Relay) collectors() []prometheus.Collector {
	return []prometheus.Collector{
		m.Outcomes, m.Settled, m.Purged, m.Latency, m.BatchRows, m.DatabaseUp, m.SinkUp, m.SinkBlocked, m.Listening, m.Paused,
	}
}

// Describe implements prometheus.Collector.
func (m *Relay) Describe(ch chan<- *prometheus.Desc) {
	for _, c := range m.collectors() {
		c.Describe(ch)
	}
	ch <- m.backlogRows
	ch <- m.oldestPending
	ch <- m.oldestRetrying
}

// Collect implements prometheus.Collector. It leaves the backlog out when the
// database does not answer, since an old figure would mislead.
func (m *Relay) Collect(ch chan<- prometheus.Metric) {
	for _, c := range m.collectors() {
		c.Collect(ch)
	}
	backlog, err := m.cachedBacklog()
	if err != nil {
		return
	}
	for status, n := range backlog.Rows {
		ch <- prometheus.MustNewConstMetric(m.backlogRows, prometheus.GaugeValue, float64(n), status)
	}
	ch <- prometheus.MustNewConstMetric(m.oldestPending, prometheus.GaugeValue, backlog.OldestPending.Seconds())
	ch <- prometheus.MustNewConstMetric(m.oldestRetrying, prometheus.GaugeValue, backlog.OldestRetrying.Seconds())
}

// cachedBacklog keeps scrapes, however frequent, to about a fiftieth of one
// connection's time.
func (m *Relay) cachedBacklog() (store.Backlog, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if start := time.Now(); start.After(m.freshUntil) {
		ctx, cancel := context.WithTimeout(context.Background(), backlogTimeout)
		defer cancel()
		m.backlog, m.backlogErr = m.readBacklog(ctx)
		m.freshUntil = time.Now().Add(min(50*time.Since(start), 10*time.Second))
	}
	return m.backlog, m.backlogErr
}
