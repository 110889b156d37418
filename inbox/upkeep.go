package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

const (
	parkedInterval = 500 * time.Millisecond
	expiryInterval = time.Minute
	expiryBatch    = 1000
)

// Run implements Processor. It runs the parked messages that an operator has
// retried or that no longer wait for another, and deletes old claims. It fails
// only when the schema is missing or too old.
func (in *Inbox) Run(ctx context.Context) error {
	for n := 1; ; n++ {
		limited, cancel := context.WithTimeout(ctx, statementTimeout)
		err := migrate.Check(limited, in.db, "inbox")
		cancel()
		if errors.Is(err, migrate.ErrOutdated) {
			return fmt.Errorf("inbox: %w", err)
		} else if err == nil || ctx.Err() != nil {
			break
		}
		in.pause(ctx, n, err)
	}
	var chores sync.WaitGroup
	for _, chore := range []func(context.Context) (time.Duration, error){in.runParked, in.expire} {
		chores.Go(func() {
			for failures := 0; ctx.Err() == nil; {
				if wait, err := chore(ctx); err != nil {
					failures++
					in.pause(ctx, failures, err)
				} else {
					failures = 0
					sleep(ctx, wait)
				}
			}
		})
	}
	chores.Wait()
	return nil
}

// expire deletes one batch, and after a full one rests as long as it took.
func (in *Inbox) expire(ctx context.Context) (time.Duration, error) {
	start := time.Now()
	var deleted int
	if err := in.query(ctx, `SELECT inbox.expire($1::int)`, []any{expiryBatch}, &deleted); err != nil || deleted == expiryBatch {
		return time.Since(start), err
	}
	// These were left by crashes, of messages that then went to another queue or away.
	return expiryInterval, in.query(ctx, `
		WITH gone AS (DELETE FROM inbox.starts WHERE started_at < now() - (SELECT retention FROM inbox.settings))
		SELECT 1`, nil, &deleted)
}

const leaseSQL = `
	SELECT id, claim_id, attempts, coalesce(topic, ''), key, coalesce(type, ''), coalesce(content_type, ''),
	       coalesce(headers, '{}')::text, body
	FROM inbox.lease_parked($1::text, $2::bigint * interval '1 ms', $3::boolean, $4::bigint)`

// runParked makes one round of the parked messages, oldest first.
func (in *Inbox) runParked(ctx context.Context) (time.Duration, error) {
	lease := 2*in.config.Timeout + time.Second // it may have to wait for its turn to run alone
	for after := int64(0); ctx.Err() == nil; {
		var (
			d       delivery
			key     []byte
			headers string
		)
		start := time.Now()
		err := in.query(ctx, leaseSQL, []any{in.config.Consumer, lease.Milliseconds(), !in.config.SkipParked, after},
			&d.parkedID, &d.ID, &d.attempts, &d.Topic, &key, &d.Type, &d.ContentType, &headers, &d.Body)
		if errors.Is(err, sql.ErrNoRows) {
			// The search walks every blocked row, so rest in proportion.
			return max(parkedInterval, min(20*time.Since(start), time.Minute)), nil
		} else if err != nil {
			return 0, err
		}
		after, d.Key, d.Headers = d.parkedID, string(key), decodeHeaders(headers)
		d.digest = in.parkedDigest(d.Message)
		if err := in.runLeased(ctx, &d); err != nil {
			return 0, err
		}
	}
	return 0, nil
}

// parkedDigest is empty if the id is itself a digest, and for a damaged body,
// which must not make its sound copy a conflict.
func (in *Inbox) parkedDigest(m Message) string {
	digest := hexDigest(m.Body)
	if derived, _ := in.config.Identity.Of(Message{Body: m.Body}); derived == m.ID || m.verify(digest) != nil {
		return ""
	}
	return digest
}

// A parked message is not checked for age or damage again: either it passed
// when it came, or an operator has chosen to run it.
func (in *Inbox) runLeased(ctx context.Context, d *delivery) error {
	refusal := &parking{reasonCrashed, errCrashed}
	// Each attempt before this one was counted when it began, and none said that it was the last.
	if d.attempts <= in.config.MaxAttempts {
		var err error
		if refusal, err = in.attempt(ctx, d); err != nil {
			_, _ = in.persist(ctx, refundSQL, d.parkedID)
			return err
		} else if refusal == nil {
			return nil
		}
	}
	wait := sql.NullInt64{Int64: in.retryWait(d).Milliseconds(), Valid: refusal.reason == reasonFailed && !in.givesUp(d, refusal)}
	_, err := in.persist(ctx, reparkSQL, d.parkedID, string(refusal.reason), errorText(refusal.err), wait)
	if err == nil && !wait.Valid {
		in.noteParked(d, refusal)
	}
	return err
}

const (
	refundSQL = `
		WITH changed AS (UPDATE inbox.parked SET attempts = greatest(attempts - 1, 0), run_after = now() WHERE id = $1::bigint)
		SELECT 1`
	reparkSQL = `
		WITH changed AS (
			UPDATE inbox.parked SET reason = $2::text, error = $3::text, run_after = now() + $4::bigint * interval '1 ms',
				claim_id = CASE WHEN $2::text <> 'conflict' THEN claim_id END
			WHERE id = $1::bigint)
		SELECT 1`
)
