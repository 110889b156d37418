package inbox

import (
	"context"
	"errors"
)

// A message that comes again after this many unfinished starts is parked. All
// but the first of them ran alone.
const maxStarts = 3

var errCrashed = errors.New("the process ended each time that the handler ran this message")

const (
	firstStartSQL = `
		WITH added AS (INSERT INTO inbox.starts (consumer, message_id) VALUES ($1::text, $2::text) ON CONFLICT DO NOTHING RETURNING 1)
		SELECT count(*) FROM added`
	laterStartSQL = `
		INSERT INTO inbox.starts AS s (consumer, message_id) VALUES ($1::text, $2::text)
		ON CONFLICT (message_id, consumer) DO UPDATE SET count = s.count + 1, started_at = now()
		RETURNING count`
	endStartSQL = `
		WITH gone AS (DELETE FROM inbox.starts WHERE consumer = $1::text AND message_id = $2::text)
		SELECT 1`
)

// enter comes before each attempt, and leave after it, also after an error.
//
// A handler that kills the process leaves no error to count. So the start of a
// redelivered message is recorded until its attempt ends. One that finds such a
// record runs with no other message beside it, and so is the only one to blame
// for another crash.
func (in *Inbox) enter(ctx context.Context, d *delivery) (leave func(), err error) {
	args := []any{in.config.Consumer, d.ID}
	var n int
	in.alone.RLock()
	unlock, suspect := in.alone.RUnlock, d.parkedID != 0 && d.attempts > 1
	if err = ctx.Err(); err == nil && d.Redelivered {
		err = in.query(ctx, firstStartSQL, args, &n)
		suspect = err == nil && n == 0
	}
	if suspect {
		unlock()
		in.alone.Lock()
		unlock = in.alone.Unlock
		if err = ctx.Err(); err == nil && d.Redelivered {
			if err = in.query(ctx, laterStartSQL, args, &n); err == nil && n > maxStarts {
				err = errCrashed
			}
		}
	}
	if err != nil || !d.Redelivered {
		return unlock, err
	}
	return func() {
		_ = in.query(ctx, endStartSQL, args, &n) // a record left behind only makes the next copy run alone
		unlock()
	}, nil
}
