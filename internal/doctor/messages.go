package doctor

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const maxRoutes, maxFailing = 100, 10

// messages finds the routes for the broker's checks, and what the broker has
// said of them: only a refused message shows a missing binding.
func (e *exam) messages(ctx context.Context, x outboxdb.Exam) error {
	samples, err := x.Routes(ctx, e.Destination)
	more := false
	for i, sample := range samples {
		route := sinks.Route{Topic: sample.Topic, Exchange: sample.Exchange}
		if known := slices.Contains(e.routes, route); !known && len(e.routes) < maxRoutes {
			e.routes = append(e.routes, route)
		} else if !known {
			more = true
		}
		if i < maxFailing && (sample.Status == "dead" || sample.Status == "retrying") {
			e.reportFailing(sample)
		}
	}
	switch {
	case err != nil:
		return err
	case more:
		e.warn("Name any other topic that matters with --topic.", "the outbox has over %d routes, and only that many are checked", maxRoutes)
	case len(samples) == 0:
		e.fine("destination %q has no messages to learn topics from; name them with --topic", e.Destination)
	default:
		e.fine("destination %q has none dead or retrying, and %s to check", e.Destination, term.Plural(len(e.routes), "route"))
	}
	return nil
}

func (e *exam) reportFailing(s outboxdb.RouteSample) {
	fix := "Mend that cause, and the relay sends them at their next attempt. `relay list --status retrying` shows them."
	if s.Status == "dead" {
		fix = "Mend that cause, then `relay retry` them, or `relay discard` them. `relay list --status dead` shows them."
	}
	e.warn(fix, "topic %q has at least %s: %s", s.Topic, term.Plural(s.Count, s.Status+" message"), s.Error)
}

func (e *exam) pause(ctx context.Context, x outboxdb.Exam) error {
	since, err := x.PausedSince(ctx, e.Destination)
	if errors.Is(err, pgx.ErrNoRows) {
		e.fine("destination %q is not paused", e.Destination)
		return nil
	}
	if err == nil {
		e.fail("Run `relay resume`, unless whoever paused it still needs that.", "destination %q has been paused since %s", e.Destination, term.Time(since))
	}
	return err
}
