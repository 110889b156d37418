package engine

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	jobRows    = 1000 // rows or keys in one statement
	jobTimeout = time.Minute
	// strandedRows is how many held rows of a key the rescuer frees. Workers free the rest.
	strandedRows = 8
	// laneWait is how long the rescuer waits for a lane before it leaves it for next time.
	laneWait = 2 * time.Second
)

// job does one step of background work, and returns the wait before its next.
type job func(context.Context) (time.Duration, error)

// effort times a job that rests in proportion to its work.
type effort struct{ last time.Duration }

// since returns the lesser of this step's time and the last one's, so that one
// stall of the database does not put the job to sleep for minutes.
func (e *effort) since(start time.Time) time.Duration {
	before := e.last
	e.last = time.Since(start)
	return min(before, e.last)
}

// jobs is what the background jobs have in common.
type jobs struct {
	db           jobDatabase
	monitor      *monitor
	wake         signal // to the dispatcher: there may be work
	pollInterval time.Duration
	claimTimeout time.Duration
}

func (e *Engine) startJobs(ctx context.Context, group *sync.WaitGroup) {
	c := e.config
	j := &jobs{db: e.db, monitor: e.monitor, wake: e.bell.wake, pollInterval: c.PollInterval, claimTimeout: c.ClaimTimeout}
	start := func(name part, early signal, step job) {
		group.Go(func() { j.repeat(ctx, name, early, step) })
	}
	start("scheduler", e.dispatcher.newRows, j.scheduler)
	start("rescuer", nil, j.rescuer(e.dispatcher.template.policy, e.dispatcher.sharedFloors.Load))
	start("prober", nil, j.prober(max(c.RetryMin, c.PollInterval)))
	start("waker", e.dispatcher.template.routes.back, j.waker(e.dispatcher.template.routes))
	start("reaper", nil, j.reaper)
	if c.Retention != RetainForever {
		start("cleaner", nil, j.cleaner(max(0, c.Retention)))
	}
	if !c.PollOnly {
		group.Go(func() { e.bell.run(ctx, c.PollInterval) })
	}
}

// repeat runs a job again after the wait that it asks for, or early if signalled.
func (j *jobs) repeat(ctx context.Context, name part, early signal, step job) {
	for ctx.Err() == nil {
		start := time.Now()
		limited, cancel := context.WithTimeout(ctx, jobTimeout)
		next, err := step(limited)
		cancel()
		if err != nil {
			next = j.pollInterval
			if ctx.Err() == nil && j.monitor.mayLog(name) {
				j.monitor.log.Warn("the "+string(name)+" failed; trying again", "error", err)
			}
		}
		// Steady traffic signals all the time, so rest first.
		rest := min(next, max(awakePoll, 10*time.Since(start)))
		_ = wait.For(ctx, rest)
		select {
		case <-ctx.Done():
		case <-early:
		case <-time.After(next - rest):
		}
	}
}

// scheduler makes scheduled rows pending when they are due.
func (j *jobs) scheduler(ctx context.Context) (time.Duration, error) {
	due, err := j.db.NextDue(ctx)
	if err != nil || due > 0 {
		return max(shortestPoll, min(due, j.pollInterval)), err
	}
	// A relay that freezes here keeps the others from this job, as a claim would.
	ctx, cancel := context.WithTimeout(ctx, j.claimTimeout*8/10)
	defer cancel()
	n, err := j.db.Promote(ctx, jobRows)
	if n == 0 {
		return awakePoll, err // another relay is at it
	}
	j.wake.raise()
	return 0, err
}

// cleaner deletes old final rows a batch at a time, and rests after each for as
// long as it took.
func (j *jobs) cleaner(age time.Duration) job {
	var cursor outboxdb.PurgeCursor
	var work effort
	return func(ctx context.Context) (time.Duration, error) {
		start := time.Now()
		n, err := j.db.Purge(ctx, &cursor, age, jobRows)
		if err != nil {
			return 0, err
		}
		j.monitor.update(func(s *State) { s.Purged += uint64(n) })
		if n == jobRows {
			return time.Since(start), nil
		}
		cursor = outboxdb.PurgeCursor{}
		return max(min(age/2, 30*time.Second), j.pollInterval, 20*work.since(start)), nil
	}
}

// reaper ends the connections of frozen relays, so that their lanes come free.
func (j *jobs) reaper(ctx context.Context) (time.Duration, error) {
	n, err := j.db.EndOverdue(ctx)
	if n > 0 {
		j.monitor.log.Warn("ended the database connections of a frozen relay", "count", n)
	}
	return j.claimTimeout / 10, err
}

// rescuer finds the rows that no claim would come to, which changes made by hand
// leave behind: pending below a floor, or held behind nothing.
// It takes a page of held keys each time, and rests so that it
// uses at most a fiftieth of the time.
func (j *jobs) rescuer(policy rules.Policy, floors func() *[outboxdb.Lanes]outboxdb.Floor) job {
	after := outboxdb.BeforeAllKeys
	var work effort
	return func(ctx context.Context) (time.Duration, error) {
		interval := min(2*j.pollInterval, 5*time.Second)
		start := time.Now()
		reopen := map[int][]rules.Release{}
		if after == outboxdb.BeforeAllKeys {
			if err := j.findBelowFloors(ctx, floors(), reopen); err != nil {
				return 0, err
			}
		}
		keys, stuck, err := j.db.HeldKeys(ctx, after, jobRows)
		if err != nil {
			return 0, err
		}
		rest := min(50*work.since(start), 10*time.Minute)
		// During an outage, each round would free more of a key that is already moving.
		if j.monitor.working(partBroker) {
			for _, key := range keys {
				if policy.Stranded(stuck[key]) {
					reopen[key.Lane] = append(reopen[key.Lane], rules.Release{Key: key, Rows: strandedRows})
				}
			}
		}
		after = outboxdb.BeforeAllKeys
		if len(keys) == jobRows {
			after, interval = keys[len(keys)-1], 0
		}
		return max(interval, rest), j.reopen(ctx, reopen)
	}
}

func (j *jobs) findBelowFloors(ctx context.Context, floors *[outboxdb.Lanes]outboxdb.Floor, reopen map[int][]rules.Release) error {
	poll, err := j.db.Poll(ctx, outboxdb.PollRequest{Floors: outboxdb.ZeroFloors()})
	if err != nil {
		return err
	}
	for i, lane := range poll.Lanes {
		if lane.Head != 0 && lane.Head < floors[i].Seq && lane.Floor.Generation == floors[i].Generation {
			reopen[i] = nil
		}
	}
	return nil
}

func (j *jobs) reopen(ctx context.Context, lanes map[int][]rules.Release) error {
	var failures []error
	for _, lane := range slices.Sorted(maps.Keys(lanes)) {
		limited, cancel := context.WithTimeout(ctx, laneWait)
		failures = append(failures, j.db.Reopen(limited, lane, lanes[lane]))
		cancel()
		j.wake.raise()
	}
	return errors.Join(failures...)
}
