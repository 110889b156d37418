package engine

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
	partOutbox   part = "outbox" // it has a hazard
	partBroker   part = "broker"
	partDelivery part = "delivery"

	// These do not keep messages from flowing.
	partRetries  part = "retries"
	partListener part = "listener"
	partBacklog  part = "backlog"
	partLocks    part = "locks"
)

var errNotChecked = errors.New("not reached yet")

// monitor is where the engine's parts report. It keeps the State, knows what is
// failing and what is taking long, and logs the changes.
type monitor struct {
	log *slog.Logger
	// broker, unless nil, keeps that part for all of a crowd's tenants.
	broker *monitor

	mu      sync.Mutex
	state   State
	stopped bool
	trouble map[part]error
	logged  map[part]time.Time
	steps   map[*step]struct{}
}

func newMonitor(log *slog.Logger) *monitor {
	return &monitor{
		state:   NewState(),
		log:     log,
		trouble: map[part]error{partDatabase: errNotChecked, partBroker: errNotChecked},
		logged:  map[part]time.Time{},
		steps:   map[*step]struct{}{},
	}
}

func (m *monitor) keeper(p part) *monitor {
	if p == partBroker && m.broker != nil {
		return m.broker
	}
	return m
}

// report notes a part's latest result.
func (m *monitor) report(p part, err error) {
	m = m.keeper(p)
	m.mu.Lock()
	before := m.trouble[p]
	m.trouble[p] = err
	if p == partDatabase && before != nil && err == nil {
		delete(m.trouble, partDelivery) // it would go on quoting the outage until the next claim
	}
	if before == nil && p != partDelivery {
		delete(m.logged, p)
	}
	m.mu.Unlock()
	switch {
	case err != nil && m.mayLog(p):
		m.log.Error(string(p)+" failed; trying again", "error", err)
	case err == nil && before != nil:
		m.log.Info(string(p) + " is working")
	}
}

// mayLog lets one line about a part through in each logInterval.
func (m *monitor) mayLog(p part) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if last, ok := m.logged[p]; ok && time.Since(last) < logInterval {
		return false
	}
	m.logged[p] = time.Now()
	return true
}

func (m *monitor) update(change func(*State)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.state)
}

func (m *monitor) stop() { m.update(func(*State) { m.stopped = true }) }

// step is work under way that should end by a deadline.
type step struct {
	monitor  *monitor
	name     string
	start    time.Time
	deadline time.Time
}

func (m *monitor) watch(name string, limit time.Duration) *step {
	s := &step{monitor: m, name: name, start: time.Now(), deadline: time.Now().Add(limit)}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.steps[s] = struct{}{}
	return s
}

func (s *step) rename(name string) {
	s.monitor.mu.Lock()
	defer s.monitor.mu.Unlock()
	s.name, s.start = name, time.Now()
}

func (s *step) end() {
	s.monitor.mu.Lock()
	defer s.monitor.mu.Unlock()
	delete(s.monitor.steps, s)
}

func (m *monitor) ready() error {
	var problems []error
	for _, p := range []part{partDatabase, partOutbox, partBroker, partDelivery} {
		if err := m.troubleOf(p); err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", p, err))
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stopped {
		return errors.New("the relay has stopped")
	}
	return errors.Join(append(problems, m.stalled(func(s *step) time.Time { return s.start.Add(stallTime) }))...)
}

func (m *monitor) live() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stalled(func(s *step) time.Time { return s.deadline.Add(wedgeTime) })
}

// stalled names a step that is past the given time.
func (m *monitor) stalled(limit func(*step) time.Time) error {
	for s := range m.steps {
		if time.Now().After(limit(s)) {
			return fmt.Errorf("stalled for %s %s", time.Since(s.start).Round(time.Second), s.name)
		}
	}
	return nil
}

func (m *monitor) working(p part) bool { return m.troubleOf(p) == nil }

func (m *monitor) troubleOf(p part) error {
	m = m.keeper(p)
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.trouble[p]
}
