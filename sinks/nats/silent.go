package nats

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// rest is how long a silent subject is left alone.
	rest      = 10 * time.Second
	maxSilent = 4096
)

// silentSubjects remembers where an acknowledgement was awaited in vain, so
// that the messages for one such subject do not hold up batch after batch.
type silentSubjects struct {
	mu    sync.Mutex
	known map[string]silence
}

type silence struct {
	result sinks.Result
	until  time.Time
}

func (s *silentSubjects) add(subject string, result sinks.Result) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.known == nil {
		s.known = map[string]silence{}
	}
	if len(s.known) < maxSilent && result.Outcome != sinks.Unknown {
		s.known[subject] = silence{result, time.Now().Add(rest)}
	}
}

// of returns the last results of those of the flights' subjects that rest.
func (s *silentSubjects) of(flights []*flight) map[string]sinks.Result {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(s.known, func(_ string, known silence) bool { return now.After(known.until) })
	resting := map[string]sinks.Result{}
	for _, f := range flights {
		if known, ok := s.known[f.msg.Subject]; ok {
			resting[f.msg.Subject] = known.result
		}
	}
	return resting
}

// skipSilent gives the flights for resting subjects their last result, and
// returns the others. A refusal costs an attempt, so it stands only until the subject has a stream.
func (s *Sink) skipSilent(ctx context.Context, l *link, flights []*flight) ([]*flight, error) {
	resting := s.silent.of(flights)
	if len(resting) == 0 {
		return flights, nil
	}
	var refused []string
	for subject, result := range resting {
		if errors.Is(result.Err, sinks.ErrNoRoute) {
			refused = append(refused, subject)
		}
	}
	streams, err := s.streamsOf(ctx, l, refused)
	if err != nil {
		return nil, err
	}
	for subject, stream := range streams {
		if !stream.none() && !errors.Is(stream.err, errMayNotAsk) {
			delete(resting, subject)
		}
	}
	return slices.DeleteFunc(slices.Clone(flights), func(f *flight) (rests bool) {
		*f.result, rests = resting[f.msg.Subject]
		return rests
	}), nil
}
