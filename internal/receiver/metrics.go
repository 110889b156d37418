package receiver

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/internal/inboxmetrics"
)

// Collectors returns the receiver's metrics, and those of its consumer's backlog.
func (r *Receiver) Collectors(consumer string) []prometheus.Collector {
	options := func(name, help string) prometheus.Opts {
		return prometheus.Opts{Name: "outbox_inbox_" + name, Help: help, ConstLabels: prometheus.Labels{"consumer": consumer}}
	}
	counter := func(name, help string, read func(State) uint64) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts(options(name, help)), func() float64 { return float64(read(r.State())) })
	}
	flag := func(name, help string, read func(State) bool) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts(options(name, help)), func() float64 { return map[bool]float64{true: 1}[read(r.State())] })
	}
	return []prometheus.Collector{
		counter("received_total", "Messages stored for the workers.", func(s State) uint64 { return s.Received }),
		counter("duplicates_total", "Deliveries dropped because their message had come before.", func(s State) uint64 { return s.Duplicates }),
		counter("parked_total", "Deliveries parked as they came.", func(s State) uint64 { return s.Parked }),
		counter("conflicts_total", "Deliveries whose id came before with a different body.", func(s State) uint64 { return s.Conflicts }),
		flag("database_up", "Whether the database takes messages.", func(s State) bool { return s.Database == nil }),
		flag("source_up", "Whether the broker can be read.", func(s State) bool { return s.Source == nil }),
		flag("standby", "Whether another consumer is reading the queue.", func(s State) bool { return s.Standby }),
		flag("full", "Whether reading has stopped at RELAY_MAX_WAITING.", func(s State) bool { return s.Full }),
		inboxmetrics.Backlog(consumer, r.DB.Backlog),
	}
}
