package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// State is how an engine is doing, and what it has done since it started.
type State struct {
	Destination string

	DatabaseUp, SinkUp, SinkBlocked, Listening, Paused, Halted bool
	// Starting is set until the database, and after it the broker, has first been checked.
	Starting bool

	Publishes   [sinks.PushedBack + 1]uint64 // by outcome
	Settled     map[rules.Status]uint64
	Purged      uint64
	Takeovers   uint64    // of the broker's transactions
	ReceiptGaps uint64    // takeovers that could not rule out sending rows twice
	Latency     Histogram // seconds from insert to confirm
	Delays      Spread    // the same, for quantiles
	BatchRows   Histogram
}

// NewState returns the state of an engine that has done nothing yet. Each count
// is there at zero, so that an alert can see its first increase.
func NewState() State {
	return State{
		Settled:   map[rules.Status]uint64{rules.Sent: 0, rules.Retrying: 0, rules.Held: 0, rules.Dead: 0, rules.Expired: 0, rules.Unconfirmed: 0},
		Latency:   newHistogram(.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 90, 150, 300, 900, 3600),
		Delays:    Spread{},
		BatchRows: newHistogram(1, 3, 10, 30, 100, 300, 1000, 3000, 10000),
	}
}

// Histogram counts values by size.
type Histogram struct {
	Bounds []float64
	Within []uint64 // how many were at most each bound; one more item counts all
	Sum    float64
}

func newHistogram(bounds ...float64) Histogram {
	return Histogram{Bounds: bounds, Within: make([]uint64, len(bounds)+1)}
}

// Observe adds a value.
func (h *Histogram) Observe(value float64) {
	for i, _ := slices.BinarySearch(h.Bounds, value); i < len(h.Within); i++ {
		h.Within[i]++
	}
	h.Sum += value
}

// State returns a copy, and does not ask the database.
func (e *Engine) State() (copied State) {
	broker := e.monitor.troubleOf(partBroker)
	e.monitor.update(func(s *State) {
		copied = *s
		copied.Settled, copied.Latency.Within, copied.BatchRows.Within = maps.Clone(s.Settled), slices.Clone(s.Latency.Within), slices.Clone(s.BatchRows.Within)
		copied.Delays = maps.Clone(s.Delays)
		copied.Halted = e.monitor.trouble[partOutbox] != nil
		copied.DatabaseUp, copied.SinkUp, copied.SinkBlocked = e.monitor.trouble[partDatabase] == nil, broker == nil, errors.Is(broker, sinks.ErrBlocked)
		copied.Starting = errors.Is(cmp.Or(e.monitor.trouble[partDatabase], broker), errNotChecked)
	})
	copied.Destination, copied.Listening = e.config.Destination, e.listening()
	return copied
}

type backlogCache struct {
	sync.Mutex
	backlog    outboxdb.Backlog
	err        error
	freshUntil time.Time
	// A tenant's is kept by a job, which last ran at measured.
	kept     bool
	measured time.Time
}

// ErrUnmeasured is what a tenant's Backlog gives at first.
var ErrUnmeasured = errors.New("not measured yet")

const backlogTimeout = 3 * time.Second

// Backlog asks the database for the unfinished rows. However often it is
// called, it takes about a fiftieth of one connection's time at most.
// A tenant gives what it measured after the last change instead.
func (e *Engine) Backlog() (outboxdb.Backlog, error) {
	c := &e.backlog
	c.Lock()
	defer c.Unlock()
	if c.kept {
		backlog := c.backlog
		if backlog.Rows["pending"] > 0 {
			backlog.OldestPending += time.Since(c.measured)
		}
		if backlog.Rows["retrying"] > 0 {
			backlog.OldestRetrying += time.Since(c.measured)
		}
		return backlog, cmp.Or(e.monitor.troubleOf(partDatabase), c.err)
	}
	if start := time.Now(); start.After(c.freshUntil) {
		ctx, cancel := context.WithTimeout(context.Background(), backlogTimeout)
		defer cancel()
		c.backlog, c.err = e.db.Backlog(ctx, *e.dispatcher.sharedFloors.Load())
		e.monitor.report(partBacklog, c.err)
		c.freshUntil = time.Now().Add(min(50*time.Since(start), 10*time.Second))
	}
	return c.backlog, c.err
}
