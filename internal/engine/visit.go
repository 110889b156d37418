package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const (
	// A tenant with a backlog keeps one turn for turnTime, which pays for its connection and plans.
	turnTime = time.Second
	// Jobs wait for the end of a visit, or for jobPatience; behind a backlog, for a turn.
	jobPatience = 250 * time.Millisecond
	// jobInterval takes the place of the poll interval in a tenant's jobs.
	jobInterval = 5 * time.Second

	measurerName, schedulerName part = "measurer", "scheduler"
)

// visitor runs a tenant's dispatcher and jobs in one goroutine, until there is nothing to do.
type visitor struct {
	*dispatcher
	jobs   *jobs
	agenda []*entry
	// makeRoom lets another tenant's visit begin.
	makeRoom func()

	began, left time.Time // the visit or its turn; the visit before
	turnEnds    time.Time
	seen        outboxdb.Stamp // by the last poll
}

// entry is a job, and when it is due.
type entry struct {
	namedJob
	ran                time.Time
	paid               time.Time // when it would be due, had each run waited its usual rest
	rest               rest
	signalled, changed bool // since it ran
}

func (e *entry) due() time.Time {
	select {
	case <-e.early:
		e.signalled = true
	default:
	}
	switch {
	case e.signalled:
		return e.ran.Add(e.rest.least)
	case e.changed:
		// A short burst is dealt with in its own visit, rather than in one more.
		return e.ran.Add(min(e.rest.usual, e.paid.Sub(e.ran)-2*min(e.rest.usual, jobInterval)))
	}
	return e.ran.Add(max(e.rest.usual, e.rest.idle))
}

func newVisitor(e *Engine, share *Share, register func(context.Context) (bool, error)) *visitor {
	d := e.dispatcher
	d.share, d.template.share, d.template.largeRow = share, share, share.largeRow
	v := &visitor{dispatcher: d, jobs: e.newJobs(jobInterval)}
	v.jobs.rivalled = func() bool { return time.Since(d.sawRival) < e.config.ClaimTimeout }
	e.backlog.err, e.backlog.kept = ErrUnmeasured, true
	for _, job := range append(e.namedJobs(v.jobs), namedJob{measurerName, nil, e.measurer()}, namedJob{"registrar", nil, registrar(register)}) {
		v.agenda = append(v.agenda, &entry{namedJob: job})
	}
	return v
}

// visit returns when the tenant must be back if its outbox does not change. While anything fails, it goes on.
func (v *visitor) visit(life lifetimes, changed *atomic.Bool) alarm {
	v.life, v.template.life, v.next, v.began = life, life, time.Time{}, time.Now()
	// Writers pay for each sleep with a notification, so dense traffic is polled for.
	dense := time.Since(v.left) < quietTime
	defer func() {
		v.finishAll()
		v.giveBack(false)
		v.left = time.Now()
	}()
	for v.wait() && v.awaitTurn() {
		if changed.Swap(false) {
			v.noteChange()
		}
		if age := time.Since(v.began); age >= turnTime || (age >= jobPatience && !v.hasTurn) {
			v.work()
		}
		lagged := v.floor.lagging()
		poll, err := v.round(func() {})
		if poll != nil {
			stamp := outboxdb.Stamp{LastSeq: poll.LastSeq, Writes: poll.Writes}
			if stamp != v.seen || lagged || withWork(poll) != 0 {
				v.noteChange()
			}
			v.seen = stamp
		}
		if v.outbid {
			v.makeRoom()
		}
		switch {
		case err != nil:
			v.makeRoom()
			v.giveBack(false)
			v.work()
		case poll == nil: // it stands by
			v.makeRoom()
			v.giveBack(false)
		case v.backlog && v.running == 0 && !v.hasTurn:
			v.next = time.Time{}
		case withWork(poll) != 0 || v.running > 0:
		case v.floor.lagging() || len(v.floor.passed) > 0 || (dense && time.Since(v.sawMove) < quietTime):
			v.makeRoom()
		default:
			v.giveBack(false)
			if v.work(); len(v.bell.wake) == 0 {
				return v.sleep(poll)
			}
		}
	}
	return alarm{}
}

// awaitTurn gives up a turn that is over, and waits for one if there is a backlog to claim.
func (v *visitor) awaitTurn() bool {
	v.giveBack(v.backlog && time.Now().Before(v.turnEnds))
	if v.backlog && v.running == 0 && !v.hasTurn {
		v.makeRoom()
		asked := time.Now()
		if !v.share.turns.take(v.life.accepting) {
			return false
		}
		v.hasTurn, v.turnEnds, v.began = true, time.Now().Add(turnTime), v.began.Add(time.Since(asked))
	}
	return true
}

func (v *visitor) noteChange() {
	v.newRows.raise()
	v.jobs.changed = time.Now()
	for _, e := range v.agenda {
		e.changed = true
	}
}

// work runs the jobs that are due. It lets new rows go first, after one job.
func (v *visitor) work() {
	if !v.monitor.working(partDatabase) {
		return
	}
	var next *entry
	for ran := 0; v.life.accepting.Err() == nil && (ran == 0 || len(v.bell.wake)+len(v.done) == 0) && ran < len(v.agenda); ran++ {
		next = nil
		for _, e := range v.agenda {
			// A halted outbox is only measured.
			if (v.prepared || e.name == measurerName) && (next == nil || e.due().Before(next.due())) {
				next = e
			}
		}
		if time.Now().Before(next.due()) {
			return
		}
		next.signalled, next.changed = false, false
		next.rest, next.ran = v.jobs.step(v.life.accepting, next.namedJob), time.Now()
		next.paid = next.ran.Add(min(max(0, next.paid.Sub(next.ran)), 2*jobInterval) + next.rest.usual)
	}
}

// alarm ends a tenant's sleep. It is urgent if a message is due by then, and not just a job.
type alarm struct {
	in     time.Duration
	urgent bool
}

func (v *visitor) sleep(poll *outboxdb.Poll) alarm {
	first := alarm{in: longestSleep}
	note := func(in time.Duration, urgent bool) {
		if in < first.in {
			first = alarm{in, urgent}
		}
	}
	for _, e := range v.agenda {
		note(time.Until(e.due()), e.name == schedulerName)
	}
	for _, lane := range poll.Lanes {
		if lane.HasRetry && !poll.Paused {
			note(lane.RetryIn-time.Since(v.polled), true)
		}
	}
	return first
}

// measurer keeps the backlog for scrapes, which could not ask thousands of outboxes.
func (e *Engine) measurer() job {
	var work effort
	return func(ctx context.Context) (rest, error) {
		start := time.Now()
		ctx, cancel := context.WithTimeout(ctx, backlogTimeout)
		defer cancel()
		backlog, err := e.db.Backlog(ctx, *e.dispatcher.sharedFloors.Load())
		e.backlog.Lock()
		defer e.backlog.Unlock()
		e.backlog.backlog, e.backlog.err, e.backlog.measured = backlog, err, start
		return rest{usual: max(jobInterval, 50*work.since(start)), idle: longestSleep}, err
	}
}

func registrar(register func(context.Context) (bool, error)) job {
	return func(ctx context.Context) (rest, error) {
		done, err := register(ctx)
		if !done {
			return rest{usual: jobInterval}, err
		}
		return rest{usual: 10 * time.Minute, idle: longestSleep}, nil
	}
}

// ErrLetGo as the cause of a context's end makes a tenant stop within letGoTimeout.
var ErrLetGo = errors.New("the outbox is let go")

const letGoTimeout = 2 * time.Second
