package inbox

import (
	"context"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

func (in *Inbox) park(ctx context.Context, d *delivery, r *retry.Refusal) error {
	row := inboxdb.Row{MessageID: d.ID, Topic: inboxdb.AsText(d.Topic), Type: inboxdb.AsText(d.Type), ContentType: inboxdb.AsText(d.ContentType),
		Headers: inboxdb.EncodeHeaders(d.Headers), Key: []byte(d.Key), Body: d.Body, Attempts: d.attempts}
	again := false
	err := in.retry.Persist(ctx, func() (err error) {
		if in.config.heals && r.Reason == retry.Failed && !r.Permanent {
			again, err = in.db.ParkForRetry(ctx, row, inboxdb.ErrorText(r.Err))
			return d.named(err)
		}
		return d.named(in.db.Park(ctx, row, r.Reason, inboxdb.ErrorText(r.Err)))
	})
	if err == nil && again {
		in.log.Warn("stored a message, to try it again later", "id", d.ID, "topic", d.Topic, "error", inboxdb.ErrorText(r.Err))
	} else if err == nil {
		in.noteParked(d, r)
	}
	return err
}

func (in *Inbox) noteParked(d *delivery, r *retry.Refusal) {
	in.metrics.Parked.Inc()
	if r.Reason == retry.Conflict {
		in.metrics.Conflicts.Inc()
	}
	if r.Reason != retry.Waiting {
		in.log.Error("parked a message; see `relay inbox list`", "id", d.ID, "topic", d.Topic, "reason", r.Reason, "error", inboxdb.ErrorText(r.Err))
	}
}
