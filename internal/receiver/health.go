package receiver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/feed"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

const (
	warningInterval = 30 * time.Second
	// slowAfter is more than an idle or a full receiver takes for a step.
	slowAfter = 20 * time.Second
	// stuckAfter is more than the deadlines of a step allow.
	stuckAfter = 5 * time.Minute
)

var errStarting = errors.New("not connected yet")

// State is what a receiver has done, and what keeps it from reading.
type State struct {
	Received, Duplicates, Parked, Conflicts uint64
	Database, Source                        error
	Standby, Full                           bool
}

type health struct {
	log *slog.Logger

	mu        sync.Mutex
	state     State
	steppedAt time.Time
	warnedAt  map[string]time.Time
}

func newHealth(log *slog.Logger) health {
	return health{log: log, state: State{Database: errStarting, Source: errStarting}, steppedAt: time.Now(), warnedAt: map[string]time.Time{}}
}

func (h *health) change(f func(*State)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f(&h.state)
}

// State returns a copy.
func (h *health) State() (s State) {
	h.change(func(now *State) { s = *now })
	return s
}

// Ready says why nothing is being received, or nil. A standby is ready.
func (h *health) Ready() error {
	switch s := h.State(); {
	case s.Database != nil:
		return fmt.Errorf("the database: %w", s.Database)
	case s.Full:
		return errors.New("the inbox is full: workers must finish messages, or an operator mend the parked ones")
	case s.Source != nil:
		return fmt.Errorf("the broker: %w", s.Source)
	}
	return h.steppedWithin(slowAfter)
}

// Live fails when only a restart would help.
func (h *health) Live() error { return h.steppedWithin(stuckAfter) }

func (h *health) steppedWithin(limit time.Duration) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if took := time.Since(h.steppedAt); took > limit {
		return fmt.Errorf("the database has not answered for %s", took.Round(time.Second))
	}
	return nil
}

// NoteSource implements feed.Receiver. The source logs for itself.
func (h *health) NoteSource(err error) {
	h.change(func(s *State) {
		if s.Source, s.Standby = err, errors.Is(err, feed.ErrStandby); s.Standby {
			s.Source = nil
		}
	})
}

func (h *health) noteDatabase(ctx context.Context, err error) {
	h.change(func(s *State) { s.Database, h.steppedAt = err, time.Now() })
	if err != nil && ctx.Err() == nil {
		h.warn("waiting for the database", "error", err)
	}
}

func (h *health) noteFull(full bool, limit int) {
	h.change(func(s *State) { s.Full = full })
	if full {
		h.warn("the inbox is full, so nothing is read until workers make room; see `relay status`", "limit", limit)
	}
}

func (h *health) noteOutcome(a inboxdb.Arrival, outcome string) {
	h.change(func(s *State) {
		switch outcome {
		case inboxdb.Waiting:
			s.Received++
		case inboxdb.Duplicate:
			s.Duplicates++
		case "conflict":
			s.Conflicts++
			fallthrough
		default:
			s.Parked++
		}
	})
	if outcome != inboxdb.Waiting && outcome != inboxdb.Duplicate {
		h.log.Error("parked a message; see `relay inbox list`", "id", a.MessageID, "topic", a.Topic, "reason", outcome)
	}
}

// warn leaves out a text that it has logged lately.
func (h *health) warn(text string, args ...any) {
	h.mu.Lock()
	due := time.Since(h.warnedAt[text]) >= warningInterval
	if due {
		h.warnedAt[text] = time.Now()
	}
	h.mu.Unlock()
	if due {
		h.log.Warn(text, args...)
	}
}
