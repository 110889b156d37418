package admin

import (
	"context"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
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
func (a *Admin) Destinations(ctx context.Context) (names []string, more bool, err error) {
	err = a.transact(ctx, reading, func(b *pgx.Batch) {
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
func (a *Admin) destinationsOf(ctx context.Context, name string) ([]string, error) {
	if name != "" {
		return []string{name}, checkText(name)
	}
	names, more, err := a.Destinations(ctx)
	if more {
		return nil, invalid("there are over %d destinations: name one", maxDestinations)
	}
	return names, err
}

// Nearest returns the other name that this one may be a misspelling of, or "".
func Nearest(name string, others []string) (nearest string) {
	least := min(3, len(name)/2+1)
	for _, other := range others {
		distance := levenshtein.ComputeDistance(strings.ToLower(strings.TrimSpace(name)), strings.ToLower(other))
		if other != name && distance < least {
			nearest, least = other, distance
		}
	}
	return nearest
}

const connectionsSQL = `
	SELECT DISTINCT application_name FROM pg_stat_activity
	WHERE datname = current_database() AND application_name LIKE 'outbox-relay %'`

// countRelays counts the relays of a destination among the names of connections.
func countRelays(destination string, connections []string) (relays int) {
	const instanceDigits = 8
	for _, name := range connections {
		if instance, ok := strings.CutPrefix(name, outboxdb.ApplicationName(destination)); ok &&
			len(instance) == instanceDigits && !strings.HasSuffix(instance, "ms") { // not a claim's time limit
			relays++
		}
	}
	return relays
}
