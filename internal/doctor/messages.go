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

const maxRoutes = 100

// Each part follows one index and stops, so the cost does not grow with the
// table. Discarded and expired rows name routes that someone has given up.
const sampleSQL = `
	SELECT topic, coalesce(exchange, ''), status, count(*), coalesce(min(left(last_error, 300)), '') FROM (
		SELECT m.* FROM unnest('{dead,retrying,held}'::text[]) s (status), LATERAL (
			SELECT topic, exchange, status, last_error FROM outbox.messages
			WHERE destination = $1 AND status = s.status AND status IN ('retrying', 'held', 'dead') ORDER BY lane LIMIT 500) m
		UNION ALL
		SELECT m.* FROM generate_series(0, $2::int - 1) l (lane), LATERAL (
			SELECT topic, exchange, status, last_error FROM outbox.messages
			WHERE destination = $1 AND lane = l.lane AND status = 'pending' ORDER BY seq LIMIT 50) m
		UNION ALL (
			SELECT topic, exchange, status, last_error FROM outbox.messages
			WHERE destination = $1 AND status = 'scheduled' ORDER BY deliver_at LIMIT 500)
		UNION ALL (
			SELECT topic, exchange, status, last_error FROM outbox.messages
			WHERE destination = $1 AND status IN ('sent', 'discarded', 'expired', 'unconfirmed')
			ORDER BY coalesce(sent_at, closed_at, created_at) DESC LIMIT 1000)
	) sample
	WHERE status NOT IN ('discarded', 'expired')
	GROUP BY 1, 2, 3
	ORDER BY array_position('{dead,retrying,held,pending,scheduled}', status::text), count(*) DESC, 1, 2`

// messages finds the routes for the broker's checks, and what the broker has
// said of them: only a refused message shows a missing binding.
func (e *exam) messages(ctx context.Context, tx pgx.Tx) error {
	// A queue's statistics are nearly always wrong.
	if _, err := tx.Exec(ctx, `SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off`); err != nil {
		return err
	}
	var (
		route          sinks.Route
		status, reason string
		count          int64
		failing        int
		more           bool
	)
	rows, _ := tx.Query(ctx, sampleSQL, e.Destination, outboxdb.Lanes)
	_, err := pgx.ForEachRow(rows, []any{&route.Topic, &route.Exchange, &status, &count, &reason}, func() error {
		if known := slices.Contains(e.routes, route); !known && len(e.routes) < maxRoutes {
			e.routes = append(e.routes, route)
		} else if !known {
			more = true
		}
		if status == "dead" || status == "retrying" {
			if failing++; failing <= 10 {
				e.reportFailing(route.Topic, status, count, reason)
			}
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case more:
		e.warn("Name any other topic that matters with --topic.", "the outbox has over %d routes, and only that many are checked", maxRoutes)
	case status == "":
		e.fine("destination %q has no messages to learn topics from; name them with --topic", e.Destination)
	default:
		e.fine("destination %q has none dead or retrying, and %s to check", e.Destination, term.Plural(len(e.routes), "route"))
	}
	return nil
}

func (e *exam) reportFailing(topic, status string, count int64, reason string) {
	fix := "Mend that cause, and the relay sends them at their next attempt. `relay list --status retrying` shows them."
	if status == "dead" {
		fix = "Mend that cause, then `relay retry` them, or `relay discard` them. `relay list --status dead` shows them."
	}
	e.warn(fix, "topic %q has at least %s: %s", topic, term.Plural(count, status+" message"), reason)
}

func (e *exam) pause(ctx context.Context, tx pgx.Tx) error {
	var since time.Time
	err := tx.QueryRow(ctx, `SELECT since FROM outbox.pauses WHERE destination = $1`, e.Destination).Scan(&since)
	if errors.Is(err, pgx.ErrNoRows) {
		e.fine("destination %q is not paused", e.Destination)
		return nil
	}
	if err == nil {
		e.fail("Run `relay resume`, unless whoever paused it still needs that.", "destination %q has been paused since %s", e.Destination, term.Time(since))
	}
	return err
}
