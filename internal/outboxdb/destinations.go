package outboxdb

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

const maxDestinations = 100

// destinationsIn hops from name to name in the index that the condition picks.
func destinationsIn(table, condition string) string {
	first := `SELECT destination FROM outbox.` + table + ` WHERE ` + condition
	return `WITH RECURSIVE hop (name) AS (
			(` + first + ` ORDER BY destination LIMIT 1)
			UNION ALL
			SELECT (` + first + ` AND destination > hop.name ORDER BY destination LIMIT 1) FROM hop WHERE name IS NOT NULL
		) SELECT name FROM hop WHERE name IS NOT NULL LIMIT $1::int`
}

// Destinations returns the names that have messages, a pause, or a relay now or
// earlier, in order. It stops at 100, and more says whether any were left out.
func (s Store) Destinations(ctx context.Context) (names []string, more bool, err error) {
	err = s.read(ctx, func(b *pgx.Batch) {
		var name string
		for _, sql := range []string{
			destinationsIn("lanes", `true`),
			destinationsIn("pauses", `true`),
			destinationsIn("messages", `status = 'pending'`),
			destinationsIn("messages", `status = 'scheduled'`),
			destinationsIn("messages", `status IN ('retrying', 'held', 'dead')`),
			destinationsIn("messages", isFinal),
		} {
			eachRow(b.Queue(sql, maxDestinations+1), []any{&name}, func() { names = append(names, name) })
		}
	})
	slices.Sort(names)
	names = slices.Compact(names)
	return names[:min(len(names), maxDestinations)], len(names) > maxDestinations, err
}

// destinationsOf returns the one that is named, or else all.
func (s Store) destinationsOf(ctx context.Context, name string) ([]string, error) {
	if name != "" {
		return []string{name}, CheckText(name)
	}
	names, more, err := s.Destinations(ctx)
	if more {
		return nil, Invalid("there are over %d destinations: name one", maxDestinations)
	}
	return names, err
}

// Service says whether anything sends a destination's messages.
type Service struct {
	Relays     int     `json:"relays"`      // connected now
	EverServed bool    `json:"ever_served"` // a relay has started for it at some time
	Paused     *Action `json:"paused"`
	Outage     Outage  `json:"outage,omitzero"`
	// RepeatedAt is when a relay with transactions last could not rule out that it sent rows twice.
	RepeatedAt time.Time `json:"-"`
}

// The relays are told apart by the digits that end their connections' names.
const serviceSQL = `
	SELECT count(DISTINCT application_name), EXISTS (SELECT FROM outbox.lanes WHERE destination = $1) FROM pg_stat_activity
	WHERE datname = current_database() AND application_name ~ ' [0-9a-f]{8}$'
	      AND right(' ' || left(application_name, -8), length($2::text) + 1) = ' ' || $2::text
	   OR substring(application_name FROM '(?:^| )outbox-relay \*/([0-9]+) [0-9a-f]{8}$') IN (
	      SELECT unnest(daemons)::text FROM outbox.lanes WHERE destination = $1)`

func (db *DB) queueService(b *pgx.Batch, destination string, v *Service) {
	oneRow(b.Queue(serviceSQL, destination, ApplicationName(db.schema, destination)), &v.Relays, &v.EverServed)
	queuePause(b, destination, &v.Paused)
	oneRow(b.Queue(repeatedSQL, destination), instant{&v.RepeatedAt})
	oneRow(b.Queue(outageSQL, destination), instant{&v.Outage.At}, &v.Outage.Error)
}
