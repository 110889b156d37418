package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// Outage is a publish with an unknown outcome. That leaves no record on a
// message, and some causes, such as a webhook's 401, show only to one who sends.
type Outage struct {
	At    time.Time `json:"at"`
	Error string    `json:"error"`
}

// The claim has locked this lane, so the note waits for nobody.
const noteOutageSQL = `UPDATE outbox.lanes SET outage = $3, outage_id = $4, outage_at = clock_timestamp() WHERE destination = $1 AND lane = $2`

// A note counts until its message has had another outcome, so no claim has to clear it.
const outageSQL = `
	SELECT l.outage_at, l.outage FROM outbox.lanes l, LATERAL (
		SELECT FROM outbox.messages WHERE destination = $1 AND id = l.outage_id
		AND (status || '' = 'pending' OR status || '' = 'retrying' AND next_attempt_at <= l.outage_at) LIMIT 1) m
	WHERE l.destination = $1 AND l.outage_at > now() - interval '10 minutes' ORDER BY l.outage_at DESC LIMIT 1`

func (c *openClaim) queueOutage(b *pgx.Batch, batch *rules.Batch) {
	if row, cause := batch.Undecided(); row != nil {
		b.Queue(noteOutageSQL, c.destination, row.Lane, storable(cause), row.ID)
	}
}

// Outage returns the one that lasts, and fails with pgx.ErrNoRows if there is none.
func (x Exam) Outage(ctx context.Context, destination string) (Outage, error) {
	return pgx.CollectOneRow(x.query(ctx, outageSQL, destination), pgx.RowToStructByPos[Outage])
}
