package doctor

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const maxRoutes, maxFailing = 100, 10

// messages finds the routes for the broker's checks, and what the broker has
// said of them: only a refused message shows a missing binding.
func (e *exam) messages(ctx context.Context, x outboxdb.Exam) error {
	samples, err := x.Routes(ctx, e.destination)
	var routes []sinks.Route
	for i, sample := range samples {
		routes = append(routes, sinks.Route{Topic: sample.Topic, Exchange: sample.Exchange})
		if i < maxFailing && (sample.Status == "dead" || sample.Status == "retrying") {
			e.reportFailing(sample)
		}
	}
	e.addRoutes(routes)
	switch {
	case err != nil:
		return err
	case len(samples) == 0:
		e.fine("destination %q has no messages to learn topics from; name them with --topic", e.destination)
	default:
		e.fine("destination %q has none dead or retrying, and %s to check", e.destination, term.Plural(len(e.routes[e.destination]), "route"))
	}
	return nil
}

func (e *exam) addRoutes(routes []sinks.Route) {
	for _, route := range routes {
		if known := e.routes[e.destination]; slices.Contains(known, route) {
			continue
		} else if len(known) >= maxRoutes {
			e.warn("Name any other topic that matters with --topic.", "the outbox has over %d routes, and only that many are checked", maxRoutes)
			return
		}
		e.routes[e.destination] = append(e.routes[e.destination], route)
	}
}

func (e *exam) reportFailing(s outboxdb.RouteSample) {
	fix := "Mend that cause, and the relay sends them at their next attempt."
	if s.Status == "dead" {
		fix = "Mend that cause, then " + e.command("retry") + " them, or " + e.command("discard") + " them."
	}
	e.warn(fix+" "+e.command("list --status "+s.Status)+" shows them.",
		"topic %q has at least %s: %s", s.Topic, term.Plural(s.Count, s.Status+" message"), s.Error)
}

func (e *exam) pause(ctx context.Context, x outboxdb.Exam) error {
	since, err := x.PausedSince(ctx, e.destination)
	if errors.Is(err, pgx.ErrNoRows) {
		e.fine("destination %q is not paused", e.destination)
		return nil
	}
	if err == nil {
		e.fail("Run "+e.command("resume")+", unless whoever paused it still needs that.",
			"destination %q has been paused since %s", e.destination, term.Time(since))
	}
	return err
}

// outage only warns of an old one, since its relay may have been stopped to mend it.
func (e *exam) outage(ctx context.Context, x outboxdb.Exam) error {
	o, err := x.Outage(ctx, e.destination)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	} else if err != nil {
		return err
	}
	report := e.warn
	if time.Since(o.At) < 30*time.Second {
		report = e.fail
	}
	report("Mend that cause, and the relay sends them within seconds.",
		"messages of destination %q wait, since a relay's last publish failed: %s", e.destination, o.Error)
	return nil
}

func (e *exam) repeats(ctx context.Context, x outboxdb.Exam) error {
	at, err := x.RepeatedAt(ctx, e.destination)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	}
	if err == nil && time.Since(at) < 24*time.Hour {
		e.warn("Find the cause in the relay's log, and have consumers look for repeated ids. This shows for a day.",
			"destination %q may have sent messages twice at %s: the record of the last Kafka transaction was lost or did not match", e.destination, term.Time(at))
	}
	return err
}
