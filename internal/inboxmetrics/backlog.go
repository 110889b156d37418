// Package inboxmetrics shows Prometheus what a consumer has in the inbox.
package inboxmetrics

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

const (
	measureTimeout = 8 * time.Second
	// A measurement is reused for this many times as long as it took, up to a minute.
	rest = 50
)

type collector struct {
	measure              func(context.Context) (inboxdb.Backlog, error)
	up, messages, oldest *prometheus.Desc

	mu         sync.Mutex
	latest     inboxdb.Backlog
	err        error
	freshUntil time.Time
}

// Backlog returns a collector that measures when it is scraped.
func Backlog(consumer string, measure func(context.Context) (inboxdb.Backlog, error)) prometheus.Collector {
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("outbox_inbox_"+name, help, labels, prometheus.Labels{"consumer": consumer})
	}
	return &collector{
		measure:  measure,
		up:       describe("backlog_up", "Whether the backlog could be measured."),
		messages: describe("backlog_messages", "Messages in the inbox, by state.", "state"),
		oldest:   describe("oldest_seconds", "Age of the oldest message in each state, from when it was stored.", "state"),
	}
}

func (c *collector) Describe(ch chan<- *prometheus.Desc) {
	ch <- c.up
	ch <- c.messages
	ch <- c.oldest
}

func (c *collector) Collect(ch chan<- prometheus.Metric) {
	gauge := func(description *prometheus.Desc, value float64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(description, prometheus.GaugeValue, value, labels...)
	}
	b, err := c.current()
	if err != nil { // an old figure would mislead
		gauge(c.up, 0)
		return
	}
	gauge(c.up, 1)
	for state, n := range map[string]int64{"waiting": b.Waiting, "retrying": b.Retrying, "held": b.Held, "parked": b.Parked} {
		gauge(c.messages, float64(n), state)
	}
	for state, age := range map[string]float64{"waiting": b.OldestWaitingSeconds, "retrying": b.OldestRetryingSeconds, "parked": b.OldestParkedSeconds} {
		gauge(c.oldest, age, state)
	}
}

func (c *collector) current() (inboxdb.Backlog, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if start := time.Now(); start.After(c.freshUntil) {
		ctx, cancel := context.WithTimeout(context.Background(), measureTimeout)
		defer cancel()
		c.latest, c.err = c.measure(ctx)
		c.freshUntil = time.Now().Add(min(rest*time.Since(start), time.Minute))
	}
	return c.latest, c.err
}
