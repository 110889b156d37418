package outboxdb

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/sinks"
)

var probeRoutesSQL, wakeRouteSQL = statement("probe_routes"), statement("wake_route")

// ProbeRoutes makes one of the rows that await each missing route due, for up
// to limit routes, and returns how many.
func (q *Queue) ProbeRoutes(ctx context.Context, limit int) (n int, err error) {
	err = q.transact(ctx, func(b *pgx.Batch) { countRows(b.Queue(probeRoutesSQL, q.destination, limit), &n) })
	return n, err
}

// WakeRoute makes up to limit of a lane's rows that await the route due, and
// returns how many. It needs no lock on the lane, since they hold their keys as before.
func (q *Queue) WakeRoute(ctx context.Context, route sinks.Route, lane, limit int) (n int, err error) {
	err = q.transact(ctx, func(b *pgx.Batch) {
		countRows(b.Queue(wakeRouteSQL, q.destination, lane, route.Topic, route.Exchange, limit), &n)
	})
	return n, err
}
