package inbox

import (
	"context"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
)

// maxStarts is how often a redelivered message may start and never end before it is parked.
const maxStarts = 3

// enter comes before each attempt, and leave after it, also after an error.
//
// They find a message whose handler kills the process, which leaves no error to
// count. The start of a redelivered message is recorded, and the record deleted
// when the attempt ends. So a message that finds its own record was running
// during a crash, perhaps among others. It then runs alone, which shows whether
// it is the cause. So does a parked message that is not on its first attempt.
//
// A message also runs alone once, when it has used up its free failures, so that
// it is not parked merely for losing each conflict with its neighbours.
func (in *Inbox) enter(ctx context.Context, d *delivery) (leave func(), err error) {
	if d.startLeft { // by an outage, which must not count as a crash
		if err := in.db.EndStart(ctx, d.ID); err != nil {
			return func() {}, err
		}
		d.startLeft = false
	}
	in.alone.RLock()
	unlock, suspect := in.alone.RUnlock, d.parkedID != 0 && d.attempts > 1
	if err = ctx.Err(); err == nil && d.Redelivered {
		var first bool
		first, err = in.db.FirstStart(ctx, d.ID)
		suspect = err == nil && !first
	}
	starved := err == nil && d.spared == retry.MaxFree && !d.hadTurn
	if suspect || starved {
		d.hadTurn = d.hadTurn || starved
		unlock()
		in.alone.Lock()
		unlock = in.alone.Unlock
		if err = ctx.Err(); err == nil && suspect && d.Redelivered {
			var starts int
			starts, err = in.db.LaterStart(ctx, d.ID)
			if d.startLeft = err != nil; starts > maxStarts {
				err = retry.ErrCrashed
			}
		}
	}
	if err != nil || !d.Redelivered {
		return unlock, err
	}
	return func() {
		d.startLeft = in.db.EndStart(ctx, d.ID) != nil // after the last attempt, it only makes the next copy run alone
		unlock()
	}, nil
}
