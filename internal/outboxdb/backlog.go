package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	pendingSample = 3000    // rows counted in a lane; the rest is estimated
	waitingCap    = 100_000 // rows counted in each other status
)

// Backlog counts a destination's unfinished rows, at a bounded cost.
type Backlog struct {
	Rows map[string]int64 // by status
	// OldestPending is the age of the oldest row that could be sent now.
	OldestPending time.Duration
	// OldestRetrying is that of the oldest of the retrying rows that were counted.
	OldestRetrying time.Duration
}

var pendingSQL, longestWait = statement("pending"), statement("longest_wait")

// firstOf is a subquery for the first $2 rows of a status, in the order of its index.
func firstOf(status, columns string) string {
	order := timeSQL + ` DESC`
	switch status {
	case "scheduled":
		order = `deliver_at`
	case "retrying", "held", "dead":
		order = `lane`
	}
	return ` FROM (SELECT ` + columns + ` FROM outbox.messages
		WHERE destination = $1 AND status = '` + status + `' ORDER BY ` + order + ` LIMIT $2::int) capped`
}

// Backlog measures the rows at or above the floors.
func (q *Queue) Backlog(ctx context.Context, floors [Lanes]Floor) (Backlog, error) {
	backlog := Backlog{Rows: map[string]int64{}}
	lanes, seqs, _ := columns(floors[:])
	var pending int64
	err := q.transact(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(pendingSQL, q.destination, lanes, seqs, pendingSample), &pending, nil, &backlog.OldestPending)
		oneRow(b.Queue(`SELECT `+longestWait+firstOf("retrying", `greatest(created_at, deliver_at) AS since`), q.destination, waitingCap),
			&backlog.OldestRetrying)
		var n int64
		for _, status := range Unfinished[1:] {
			eachRow(b.Queue(`SELECT count(*)`+firstOf(status, ``), q.destination, waitingCap), []any{&n}, func() { backlog.Rows[status] = n })
		}
	})
	backlog.Rows["pending"] = pending
	return backlog, err
}

// ZeroFloors returns floors that hide nothing.
func ZeroFloors() (floors [Lanes]Floor) {
	for lane := range floors {
		floors[lane].Lane = lane
	}
	return floors
}
