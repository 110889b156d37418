// Package metrics holds the Prometheus collectors that every kind of inbox shares.
package metrics

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
)

// Inbox is one consumer's metrics.
type Inbox struct {
	Processed, Duplicates, Conflicts, Failures, Parked prometheus.Counter
	HandlerTime                                        prometheus.Histogram
}

// New makes a consumer's metrics, and registers them and any others unless registerer is nil.
func New(consumer string, registerer prometheus.Registerer, others ...prometheus.Collector) (*Inbox, error) {
	labels := prometheus.Labels{"consumer": consumer}
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: "outbox_inbox_" + name, Help: help, ConstLabels: labels})
	}
	m := &Inbox{
		Processed:  counter("processed_total", "Messages whose effect was committed."),
		Duplicates: counter("duplicates_total", "Deliveries dropped because their message had had its effect."),
		Conflicts:  counter("conflicts_total", "Deliveries whose id came before with a different body."),
		Failures:   counter("failures_total", "Attempts in which the handler failed."),
		Parked:     counter("parked_total", "Deliveries parked, including those that wait behind their key."),
		HandlerTime: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "outbox_inbox_handler_seconds", Help: "Time in the handler.", ConstLabels: labels,
			Buckets: prometheus.ExponentialBucketsRange(.001, 60, 14),
		}),
	}
	if registerer == nil {
		return m, nil
	}
	for _, c := range append(others, m.Processed, m.Duplicates, m.Conflicts, m.Failures, m.Parked, m.HandlerTime) {
		if err := registerer.Register(c); err != nil {
			return nil, fmt.Errorf("register the metrics of consumer %q: %w", consumer, err)
		}
	}
	return m, nil
}
