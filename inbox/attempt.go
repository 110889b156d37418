package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// delivery is a message on its way through the inbox.
type delivery struct {
	Message
	digest   string       // of the body; empty when the id itself is a digest
	time     sql.NullTime // when it was written or due; null if its age is not to be checked
	attempts int
	parkedID int64 // its id among the parked messages, or 0 if it comes from the broker

	spared    int  // failures that cost no attempt; see blame
	hadTurn   bool // it has run alone for having used those up
	startLeft bool // an attempt has ended, but its start may still be on record

	startBy time.Time // if set, a later start could outlast the lease
}

// named makes the log say which message a failing statement was for.
func (d *delivery) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("message %.100q: %w", d.ID, err)
}

// admit unwraps a CloudEvent and settles the id. It refuses a message with no id, or a damaged one.
func (in *Inbox) admit(m Message) (*delivery, *retry.Refusal) {
	m, eventErr := m.OpenEvent()
	d := &delivery{Message: m, digest: hexDigest(m.Body)}
	var err error
	if d.ID, err = in.config.Identity.Of(m); err != nil {
		return d, &retry.Refusal{Reason: retry.NoID, Err: err}
	}
	t, timeErr := m.Time()
	if err := errors.Join(cmp.Or(m.verify(d.digest), eventErr), timeErr); err != nil {
		return d, &retry.Refusal{Reason: retry.Corrupt, Err: err}
	}
	if d.ID != m.ID {
		d.digest = ""
	}
	_, replay := m.Headers[sinks.HeaderReplay]
	d.time = sql.NullTime{Time: t, Valid: !t.IsZero() && (!replay || !in.config.AllowOldReplays)}
	return d, nil
}

// claimRefusals are the errors that the SQL function inbox.claim raises, by their SQLSTATE.
var claimRefusals = map[string]string{"IB001": retry.NoID, "IB002": retry.Conflict, "IB003": retry.TooOld}

// attempt claims the message and runs the handler, in one transaction. It
// returns a refusal if the message cannot run or its handler failed, an error if
// the database is at fault, and nil for both if the message needs nothing more.
func (in *Inbox) attempt(ctx context.Context, d *delivery) (*retry.Refusal, error) {
	leave, err := in.enter(ctx, d)
	defer leave()
	if errors.Is(err, retry.ErrCrashed) {
		return &retry.Refusal{Reason: retry.Crashed, Err: err}, nil
	} else if err != nil {
		return nil, err
	} else if !d.startBy.IsZero() && time.Now().After(d.startBy) { // it waited long for its turn
		return nil, errTooLate
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), in.config.Timeout)
	defer cancel()

	var orderKey []byte
	if !in.config.SkipParked && d.parkedID == 0 {
		orderKey = []byte(d.Key)
	}
	tx, state, err := in.db.Claim(ctx, d.ID, d.digest, d.time, orderKey, in.config.Timeout+time.Second)
	if reason, refused := claimRefusals[inboxdb.SQLState(err)]; refused {
		return &retry.Refusal{Reason: reason, Err: err}, nil
	} else if err != nil {
		return nil, err
	}
	if state == "waiting" {
		_ = tx.Rollback(ctx)
		return &retry.Refusal{Reason: retry.Waiting, Err: errors.New("an earlier message of its key is parked")}, nil
	}
	if d.parkedID != 0 {
		if err := in.db.Unpark(ctx, tx, d.parkedID); err != nil {
			_ = tx.Rollback(ctx)
			if errors.Is(err, sql.ErrNoRows) { // discarded since it was leased
				err = nil
			}
			return nil, err
		}
	}

	switch disconnected, err := in.finish(ctx, tx, d, state == "new"); {
	case err != nil && state == "new":
		return in.blame(ctx, d, err, disconnected)
	case err != nil:
		return nil, err
	case state == "new":
		in.metrics.Processed.Inc()
	default:
		in.metrics.Duplicates.Inc()
	}
	return nil, nil
}

var errPanic = errors.New("panic")

// finish runs the handler if run is set, and commits. An error or a panic rolls back.
// Only the commit and the rollback can tell that the connection was lost, since a
// handler's error may be of any other connection.
func (in *Inbox) finish(ctx context.Context, tx inboxdb.Tx, d *delivery, run bool) (disconnected bool, err error) {
	ctx, span := startSpan(ctx, in.config.Consumer, &d.Message, !run)
	defer span.End()
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v\n%s", errPanic, cause, debug.Stack())
		}
		if err != nil {
			disconnected = inboxdb.Disconnected(tx.Rollback(ctx)) || disconnected
			failSpan(span, err)
		}
	}()
	if run {
		m := d.Message
		m.IdempotencyKey = IdempotencyKey(in.config.Consumer, d.ID)
		start := time.Now()
		err := in.handle(ctx, tx, m)
		in.metrics.HandlerTime.Observe(time.Since(start).Seconds())
		if err != nil {
			return false, err
		}
	}
	err = tx.Commit(ctx)
	return inboxdb.Disconnected(err), err
}
