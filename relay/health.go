package relay

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"
)

const (
	stallTime   = 5 * time.Second  // a step that takes longer makes the relay unready
	wedgeTime   = 30 * time.Second // a step this far past its deadline will never end
	logInterval = 30 * time.Second // a lasting problem is logged this often
)

// part is something that can be in trouble.
type part string

const (
	partDatabase part = "database"
	partBroker   part = "broker"
	partDelivery part = "delivery"

	// These do not keep messages from flowing.
	partRetries  part = "retries"
	partListener part = "listener"
	partLocks    part = "locks"
)

var errNotChecked = errors.New("not reached yet")

// health knows what is failing and what is taking long, and logs the changes.
type health struct {
	log *slog.Logger

	mu      sync.Mutex
	stopped bool
	trouble map[part]error
	logged  map[part]time.Time
	steps   map[*step]struct{}
}

func newHealth(log *slog.Logger) *health {
	return &health{
		log:     log,
		trouble: map[part]error{partDatabase: errNotChecked, partBroker: errNotChecked},
		logged:  map[part]time.Time{},
		steps:   map[*step]struct{}{},
	}
}

// report notes a part's latest result.
func (h *health) report(p part, err error) {
	h.mu.Lock()
	before := h.trouble[p]
	h.trouble[p] = err
	if before == nil && p != partDelivery {
		delete(h.logged, p)
	}
	h.mu.Unlock()
	switch {
	case err != nil && h.mayLog(p):
		h.log.Error(string(p)+" failed; trying again", "error", err)
	case err == nil && before != nil:
		h.log.Info(string(p) + " is working")
	}
}

// mayLog lets one line about a part through in each logInterval.
func (h *health) mayLog(p part) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if last, ok := h.logged[p]; ok && time.Since(last) < logInterval {
		return false
	}
	h.logged[p] = time.Now()
	return true
}

func (h *health) stop() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stopped = true
}

// step is work under way that should end by a deadline.
type step struct {
	health   *health
	name     string
	start    time.Time
	deadline time.Time
}

func (h *health) watch(name string, limit time.Duration) *step {
	s := &step{health: h, name: name, start: time.Now(), deadline: time.Now().Add(limit)}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.steps[s] = struct{}{}
	return s
}

func (s *step) rename(name string) {
	s.health.mu.Lock()
	defer s.health.mu.Unlock()
	s.name, s.start = name, time.Now()
}

func (s *step) end() {
	s.health.mu.Lock()
	defer s.health.mu.Unlock()
	delete(s.health.steps, s)
}

func (h *health) ready() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.stopped {
		return errors.New("the relay has stopped")
	}
	var problems []error
	for _, p := range []part{partDatabase, partBroker, partDelivery} {
		if err := h.trouble[p]; err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", p, err))
		}
	}
	return errors.Join(append(problems, h.stalled(func(s *step) time.Time { return s.start.Add(stallTime) }))...)
}

func (h *health) live() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stalled(func(s *step) time.Time { return s.deadline.Add(wedgeTime) })
}

// stalled names a step that is past the given time.
func (h *health) stalled(limit func(*step) time.Time) error {
	for s := range h.steps {
		if time.Now().After(limit(s)) {
			return fmt.Errorf("stalled for %s %s", time.Since(s.start).Round(time.Second), s.name)
		}
	}
	return nil
}

func (h *health) working(p part) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.trouble[p] == nil
}
