package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// delivery is a message on its way through the inbox.
type delivery struct {
	Message
	digest   string       // of the body; empty when the id itself is a digest
	time     sql.NullTime // for the check of its age
	attempts int
	parkedID int64 // when it comes from inbox.parked
}

// admit gives the message its identity, and finds what is wrong with it on its face.
func (in *Inbox) admit(m Message) (*delivery, *parking) {
	m, eventErr := m.OpenEvent()
	d := &delivery{Message: m, digest: hexDigest(m.Body)}
	var err error
	if d.ID, err = in.config.Identity.Of(m); err != nil {
		return d, &parking{reasonNoID, err}
	}
	t, timeErr := m.Time()
	if err := errors.Join(cmp.Or(m.verify(d.digest), eventErr), timeErr); err != nil {
		return d, &parking{reasonCorrupt, err}
	}
	if d.ID != m.ID {
		d.digest = ""
	}
	_, replay := m.Headers[sinks.HeaderReplay]
	d.time = sql.NullTime{Time: t, Valid: !t.IsZero() && (!replay || !in.config.AllowOldReplays)}
	return d, nil
}

// The timeout keeps a frozen consumer from holding a claim that a rival waits for.
const claimSQL = `
	SELECT CASE WHEN NOT inbox.claim($1::text, $2::text, nullif($3::text, ''), $4::timestamptz) THEN 'duplicate'
	            WHEN inbox.is_blocked($1::text, nullif($5::bytea, '')) THEN 'waiting'
	            WHEN set_config('idle_in_transaction_session_timeout', $6::text, true) IS NOT NULL THEN 'new' END`

var claimRefusals = map[string]reason{"IB001": reasonNoID, "IB002": reasonConflict, "IB003": reasonTooOld}

// attempt claims and handles the message in one transaction. An error is not
// the message's fault. With neither that nor a parking, it has had its effect.
func (in *Inbox) attempt(ctx context.Context, d *delivery) (*parking, error) {
	leave, err := in.enter(ctx, d)
	defer leave()
	if errors.Is(err, errCrashed) {
		return &parking{reasonCrashed, err}, nil
	} else if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), in.config.Timeout)
	defer cancel()

	var orderKey []byte
	if !in.config.SkipParked && d.parkedID == 0 {
		orderKey = []byte(d.Key)
	}
	var state string
	tx, err := in.db.begin(ctx, &state, claimSQL, in.config.Consumer, d.ID, d.digest, d.time, orderKey,
		strconv.FormatInt((in.config.Timeout+time.Second).Milliseconds(), 10))
	if reason, refused := claimRefusals[sqlState(err)]; refused {
		return &parking{reason, err}, nil
	} else if err != nil {
		return nil, err
	}
	if state == "waiting" {
		_ = tx.Rollback(ctx)
		return &parking{reasonWaiting, errors.New("an earlier message of its key is parked")}, nil
	}
	if d.parkedID != 0 {
		if err := tx.QueryRow(ctx, `DELETE FROM inbox.parked WHERE id = $1::bigint RETURNING 1`, d.parkedID).Scan(new(int)); err != nil {
			_ = tx.Rollback(ctx)
			if errors.Is(err, sql.ErrNoRows) { // discarded since it was leased
				err = nil
			}
			return nil, err
		}
	}

	if err := in.finish(ctx, tx, d, state == "new"); err != nil {
		if state != "new" {
			return nil, err
		}
		return in.blame(ctx, d, err)
	}
	if state == "new" {
		in.metrics.Processed.Inc()
	} else {
		in.metrics.Duplicates.Inc()
	}
	return nil, nil
}

// finish ends the transaction, one way or the other.
func (in *Inbox) finish(ctx context.Context, tx transaction, d *delivery, run bool) (err error) {
	ctx, span := startSpan(ctx, in.config.Consumer, &d.Message, !run)
	defer endSpan(span, &err)
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
		if err != nil {
			_ = tx.Rollback(ctx)
		}
	}()
	if run {
		m := d.Message
		m.IdempotencyKey = IdempotencyKey(in.config.Consumer, d.ID)
		start := time.Now()
		err := tx.handle(ctx, m)
		in.metrics.HandlerTime.Observe(time.Since(start).Seconds())
		if err != nil {
			return err
		}
	}
	return tx.Commit(ctx)
}

// blame decides whether a failed attempt is the message's or the database's.
func (in *Inbox) blame(ctx context.Context, d *delivery, err error) (*parking, error) {
	switch sqlState(err) {
	// Serialization, deadlock, shutdown, crash, start-up, read-only, disk full.
	case "40001", "40P01", "57P01", "57P02", "57P03", "25006", "53100":
		return nil, err
	}
	if down := in.query(ctx, `SELECT 1`, nil, new(int)); down != nil {
		return nil, down
	}
	in.metrics.Failures.Inc()
	in.log.Warn("the handler failed", "id", d.ID, "topic", d.Topic, "error", errorText(err))
	return &parking{reasonFailed, err}, nil
}
