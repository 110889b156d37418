package outboxdb

import (
	"time"

	"github.com/jackc/pgx/v5"
)

// Retries tells of those retrying rows that use up no attempts, among the first CountCap.
type Retries struct {
	AwaitingRoute int64
	PushedBack    int64
	PushedBackFor time.Duration // the longest wait among them
}

var retriesSQL = `SELECT count(*) FILTER (WHERE awaits), count(since), ` + longestWait + firstOf("retrying",
	`route_deadline > now() AS awaits, CASE WHEN failures -> -1 ->> 'outcome' = 'pushed_back' THEN `+statement("written")+` END AS since`)

func (r *Retries) queue(b *pgx.Batch, destination string) {
	oneRow(b.Queue(retriesSQL, destination, CountCap), &r.AwaitingRoute, &r.PushedBack, &r.PushedBackFor)
}
