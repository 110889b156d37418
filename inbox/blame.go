package inbox

import (
	"context"
	"errors"
	"slices"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

// passingCodes are the SQLSTATEs that are usually not the message's fault:
// serialization, deadlock, shutdown, crash, start-up, read-only, disk full.
var passingCodes = []string{"40001", "40P01", "57P01", "57P02", "57P03", "25006", "53100"}

// blame decides who pays for a failed attempt. While the database is down, it
// does. While it answers, a failure that looks like the database's is free only
// so often, since a handler can cause any of them every time.
func (in *Inbox) blame(ctx context.Context, d *delivery, err error, disconnected bool) (*retry.Refusal, error) {
	// A driver also drops the connection when a statement runs out of time.
	disconnected = disconnected && ctx.Err() == nil && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, context.Canceled)
	if down := in.db.Ping(ctx); down != nil {
		return nil, down
	}
	permanent := errors.Is(err, ErrPermanent)
	if d.spared < retry.MaxFree && (disconnected || !permanent && slices.Contains(passingCodes, inboxdb.SQLState(err))) {
		d.spared++
		in.log.Debug("trying again at no cost", "id", d.ID, "topic", d.Topic, "error", inboxdb.ErrorText(err))
		return &retry.Refusal{Reason: retry.Failed, Err: err, Free: true}, nil
	}
	return in.charge(d, err), nil
}

// charge makes a handler's failure cost the message an attempt.
func (in *Inbox) charge(d *delivery, err error) *retry.Refusal {
	in.metrics.Failures.Inc()
	in.log.Warn("the handler failed", "id", d.ID, "topic", d.Topic, "error", inboxdb.ErrorText(err))
	return &retry.Refusal{Reason: retry.Failed, Err: err, Permanent: errors.Is(err, ErrPermanent)}
}
