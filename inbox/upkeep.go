package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const parkedInterval, expiryInterval = 500 * time.Millisecond, time.Minute

// Run implements Processor. It runs the parked messages that are due for a
// retry or no longer wait for another, and deletes old claims. It fails
// only when the schema is missing or too old.
func (in *Inbox) Run(ctx context.Context) error {
	for n := 1; ; n++ {
		err := in.db.CheckSchema(ctx)
		if errors.Is(err, migrate.ErrOutdated) {
			return fmt.Errorf("inbox: %w", err)
		} else if err == nil || ctx.Err() != nil {
			break
		}
		in.retry.Pause(ctx, n, err)
	}
	var jobs sync.WaitGroup
	for _, job := range []func(context.Context) (time.Duration, error){in.runParked, in.expire} {
		jobs.Go(func() {
			for failures := 0; ctx.Err() == nil; {
				if rest, err := job(ctx); err != nil {
					failures++
					in.retry.Pause(ctx, failures, err)
				} else {
					failures = 0
					_ = wait.For(ctx, rest)
				}
			}
		})
	}
	jobs.Wait()
	return nil
}

// expire deletes one batch of old claims, and returns how long to rest: as long
// as that took if there are more.
func (in *Inbox) expire(ctx context.Context) (time.Duration, error) {
	start := time.Now()
	if more, err := in.db.Expire(ctx); more || err != nil {
		return time.Since(start), err
	}
	return expiryInterval, nil
}

// runParked runs each parked message that is due, oldest first, and returns how long to rest.
func (in *Inbox) runParked(ctx context.Context) (time.Duration, error) {
	lease := 2*in.config.Timeout + time.Second // it may have to wait for its turn to run alone
	for after := int64(0); ctx.Err() == nil; {
		start := time.Now()
		id, row, err := in.db.Lease(ctx, lease, !in.config.SkipParked, after)
		if errors.Is(err, sql.ErrNoRows) {
			// The search takes a step for each key that is blocked, so rest longer when it was slow.
			return max(parkedInterval, min(20*time.Since(start), time.Minute)), nil
		} else if err != nil {
			return 0, err
		}
		after = id
		m := Message{ID: row.MessageID, Topic: row.Topic, Key: string(row.Key), Type: row.Type, ContentType: row.ContentType,
			Headers: inboxdb.DecodeHeaders(row.Headers), Body: row.Body}
		if err := in.runLeased(ctx, &delivery{Message: m, digest: in.parkedDigest(m), attempts: row.Attempts, parkedID: id}, start.Add(lease)); err != nil {
			return 0, err
		}
	}
	return 0, nil
}

// parkedDigest is the digest to claim a parked message with. There is none if the
// id is itself a digest. Nor is there for a damaged body, or a sound copy that
// came later would differ from the claim and be parked as a conflict.
func (in *Inbox) parkedDigest(m Message) string {
	digest := hexDigest(m.Body)
	if derived, _ := in.config.Identity.Of(Message{Body: m.Body}); derived == m.ID || m.verify(digest) != nil {
		return ""
	}
	return digest
}

// laterFree is how many free failures each attempt after a parked message's first has.
const laterFree = 3

var errTooLate = errors.New("the attempt could outlast its lease")

// attemptLeased tries again for as long as that is free and a whole Timeout of the
// lease remains. Then the last failure counts, or a slow handler could fail for ever.
func (in *Inbox) attemptLeased(ctx context.Context, d *delivery, leaseEnd time.Time) (*retry.Refusal, error) {
	if d.attempts > 1 {
		d.spared = retry.MaxFree - laterFree
	}
	refusal, err := in.attempt(ctx, d)
	d.startBy = leaseEnd.Add(-in.config.Timeout)
	for n := 1; refusal != nil && refusal.Free; n++ {
		failure, pause := refusal.Err, retry.FreeWait.After(n)
		if time.Until(d.startBy) < pause {
			return in.charge(d, failure), nil
		}
		_ = wait.For(ctx, pause) // the next attempt reports an ended context
		if refusal, err = in.attempt(ctx, d); errors.Is(err, errTooLate) {
			return in.charge(d, failure), nil
		}
	}
	return refusal, err
}

// A parked message is not checked for age or damage again: either it passed
// when it came, or an operator has chosen to run it.
func (in *Inbox) runLeased(ctx context.Context, d *delivery, leaseEnd time.Time) error {
	refusal := &retry.Refusal{Reason: retry.Crashed, Err: retry.ErrCrashed}
	// A lease counts its attempt beforehand, and a last attempt that fails leaves the
	// message for an operator. So one after the last means that the last crashed.
	delay, err := in.waitAfter(ctx, d.attempts-1)
	if err == nil && delay.Valid {
		if refusal, err = in.attemptLeased(ctx, d, leaseEnd); refusal == nil && err == nil {
			return nil
		}
	}
	if err != nil {
		_ = in.retry.Persist(ctx, func() error { return in.db.Refund(ctx, d.parkedID, d.attempts) })
		return d.named(err)
	}
	delay = sql.NullInt64{}
	err = in.retry.Persist(ctx, func() (err error) {
		if refusal.Reason == retry.Failed && !refusal.Permanent {
			if delay, err = in.waitAfter(ctx, d.attempts); err != nil {
				return err
			}
		}
		return in.db.Repark(ctx, d.parkedID, refusal.Reason, inboxdb.ErrorText(refusal.Err), delay)
	})
	if err == nil && !delay.Valid {
		in.noteParked(d, refusal)
	}
	return err
}

// waitAfter is the wait in milliseconds after a message's nth attempt, or null if
// that is its last. The quick attempts count as the first of the consumer's policy.
func (in *Inbox) waitAfter(ctx context.Context, n int) (sql.NullInt64, error) {
	if n >= in.config.MaxAttempts && in.config.heals {
		return in.db.RetryWait(ctx, n-in.config.MaxAttempts+1)
	}
	return sql.NullInt64{Int64: in.retry.Handler.After(max(n, 1)).Milliseconds(), Valid: n < in.config.MaxAttempts}, nil
}
