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
	// longestSleep is how long a tenant leaves an outbox alone in which nothing seems to change.
	longestSleep = time.Hour
)

// job does one step of background work, and returns the wait before its next.
type job func(context.Context) (rest, error)

type rest struct {
	usual time.Duration
	idle  time.Duration // if longer, for as long as the outbox is known not to change
	least time.Duration // if it is signalled; step sets this
}

type namedJob struct {
	name  part
	early signal
	run   job
}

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

	// A tenant knows when its outbox last changed, and whether another relay has had its lanes lately.
	changed  time.Time
	rivalled func() bool
}

func (e *Engine) newJobs(pollInterval time.Duration) *jobs {
	return &jobs{
		db: e.db, monitor: e.monitor, wake: e.bell.wake, pollInterval: pollInterval, claimTimeout: e.config.ClaimTimeout,
		rivalled: func() bool { return true },
	}
}

func (e *Engine) namedJobs(j *jobs) []namedJob {
	c, d := e.config, e.dispatcher
	all := []namedJob{
		{schedulerName, d.newRows, j.scheduler},
		{"rescuer", nil, j.rescuer(d.template.policy, d.sharedFloors.Load)},
		{"prober", nil, j.prober(max(c.RetryMin, j.pollInterval))},
		{"waker", d.template.routes.back, j.waker(d.template.routes)},
		{"reaper", nil, j.reaper},
	}
	if c.Retention != RetainForever {
		all = append(all, namedJob{"cleaner", nil, j.cleaner(max(0, c.Retention))})
	}
	return all
}

func (e *Engine) startJobs(ctx context.Context, group *sync.WaitGroup) {
	j := e.newJobs(e.config.PollInterval)
	for _, job := range e.namedJobs(j) {
		group.Go(func() { j.repeat(ctx, job) })
	}
	if !e.config.PollOnly {
		group.Go(func() { e.bell.run(ctx, e.config.PollInterval) })
	}
}

// repeat runs a job again after the wait that it asks for, or early if signalled.
func (j *jobs) repeat(ctx context.Context, job namedJob) {
	for ctx.Err() == nil {
		rest := j.step(ctx, job)
		_ = wait.For(ctx, rest.least)
		select {
		case <-ctx.Done():
		case <-job.early:
		case <-time.After(rest.usual - rest.least):
		}
	}
}

func (j *jobs) step(ctx context.Context, job namedJob) rest {
	start := time.Now()
	limited, cancel := context.WithTimeout(ctx, jobTimeout)
	defer cancel()
	next, err := job.run(limited)
	if err != nil {
		next = rest{usual: j.pollInterval}
		if ctx.Err() == nil && j.monitor.mayLog(job.name) {
			j.monitor.log.Warn("the "+string(job.name)+" failed; trying again", "error", err)
		}
	}
	// Steady traffic signals all the time, so rest first.
	next.least = min(next.usual, max(awakePoll, 10*time.Since(start)))
	return next
}

// scheduler makes scheduled rows pending when they are due.
func (j *jobs) scheduler(ctx context.Context) (rest, error) {
	due, err := j.db.NextDue(ctx)
	if err != nil || due > 0 {
		return rest{usual: max(shortestPoll, min(due, j.pollInterval)), idle: due}, err
	}
	// A relay that freezes here keeps the others from this job, as a claim would.
	ctx, cancel := context.WithTimeout(ctx, j.claimTimeout*8/10)
	defer cancel()
	n, err := j.db.Promote(ctx, jobRows)
	if n == 0 {
		return rest{usual: awakePoll}, err // another relay is at it
	}
	j.wake.raise()
	return rest{}, err
}

// cleaner deletes old final rows a batch at a time, and rests after each for as
// long as it took.
func (j *jobs) cleaner(age time.Duration) job {
	var cursor outboxdb.PurgeCursor
	var work effort
	return func(ctx context.Context) (rest, error) {
		start := time.Now()
		n, err := j.db.Purge(ctx, &cursor, age, jobRows)
		if err != nil {
			return rest{}, err
		}
		j.monitor.update(func(s *State) { s.Purged += uint64(n) })
		if n == jobRows {
			return rest{usual: time.Since(start)}, nil
		}
		cursor.Rewind()
		next := rest{usual: max(min(age/2, 30*time.Second), j.pollInterval, 20*work.since(start))}
		if n == 0 && !j.changed.IsZero() {
			next.usual = max(next.usual, min(age/2, longestSleep))
		}
		if start.Sub(j.changed) > age {
			next.idle = longestSleep // no final row is left
		}
		return next, nil
	}
}

// reaper ends the connections of frozen relays, so that their lanes come free.
func (j *jobs) reaper(ctx context.Context) (rest, error) {
	next := rest{usual: j.claimTimeout / 10, idle: longestSleep}
	if !j.rivalled() {
		return next, nil
	}
	n, err := j.db.EndOverdue(ctx)
	if n > 0 {
		j.monitor.log.Warn("ended the database connections of a frozen relay", "count", n)
	}
	return next, err
}

// rescuer finds the rows that no claim would come to, which changes made by hand
// leave behind: pending below a floor, or held behind nothing.
// It takes a page of held keys each time, and rests so that it
// uses at most a fiftieth of the time.
func (j *jobs) rescuer(policy rules.Policy, floors func() *[outboxdb.Lanes]outboxdb.Floor) job {
	after := outboxdb.BeforeAllKeys
	var work effort
	return func(ctx context.Context) (rest, error) {
		interval := min(2*j.pollInterval, 5*time.Second)
		start := time.Now()
		reopen := map[int][]rules.Release{}
		if after == outboxdb.BeforeAllKeys {
			if err := j.findBelowFloors(ctx, floors(), reopen); err != nil {
				return rest{}, err
			}
		}
		keys, stuck, err := j.db.HeldKeys(ctx, after, jobRows)
		if err != nil {
			return rest{}, err
		}
		earned := min(50*work.since(start), 10*time.Minute)
		// During an outage, each round would free more of a key that is already moving.
		if j.monitor.working(partBroker) {
			for _, key := range keys {
				if policy.Stranded(stuck[key]) {
					reopen[key.Lane] = append(reopen[key.Lane], rules.Release{Key: key, Rows: strandedRows})
				}
			}
		}
		var idle time.Duration
		if after == outboxdb.BeforeAllKeys && len(keys) < jobRows && len(reopen) == 0 && (len(keys) == 0 || j.monitor.working(partBroker)) {
			idle = longestSleep
		}
		after = outboxdb.BeforeAllKeys
		if len(keys) == jobRows {
			after, interval = keys[len(keys)-1], 0
		}
		return rest{usual: max(interval, earned), idle: idle}, j.reopen(ctx, reopen)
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
