package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// While traffic lasts, polls come between shortestPoll and awakePoll
	// apart. The lower bound lets rows gather, which spares the database.
	shortestPoll = 4 * time.Millisecond
	awakePoll    = 50 * time.Millisecond
	// quietTime is how long the sequence must stand still before the relay
	// asks writers to notify.
	quietTime = 25 * time.Millisecond
	// writersInterval spaces the reads of pg_locks, which pause all locking briefly.
	writersInterval = 50 * time.Millisecond

	// A first poll under an old snapshot may have far to walk, so the limit
	// doubles each time it is missed.
	shortestPollLimit, longestPollLimit = 5 * time.Second, 5 * time.Minute
	sinkReadyTimeout                    = 20 * time.Second

	// Batches shrink towards this size while publishes run out of time, as on a slow link.
	smallestBatchBytes = 64 << 10

	shortestOutageWait, longestOutageWait = 100 * time.Millisecond, 3 * time.Second
)

// dispatcher is the engine's main loop. It polls the lanes, and starts a worker
// for each group that has work.
type dispatcher struct {
	db           pollDatabase
	sink         sinks.Sink
	monitor      *monitor
	bell         *doorbell
	template     worker // what each worker starts from
	workers      int
	pollInterval time.Duration

	// For the background jobs.
	newRows      signal // the sequence has moved
	sharedFloors atomic.Pointer[[outboxdb.Lanes]outboxdb.Floor]

	// The rest belongs to the goroutine of run.
	life    lifetimes
	floor   floors
	lanes   lanes
	pace    pace
	running int
	done    chan *worker

	prepared   bool
	paused     bool
	pollLimit  time.Duration
	failures   int
	batchBytes int64

	next      time.Time // the next poll
	notBefore time.Time // the end of a backoff
	polled    time.Time
	sawWriter time.Time
	sawMove   time.Time
	sawWork   time.Time
}

func newDispatcher(c Config, db database, m *monitor, bell *doorbell) *dispatcher {
	d := &dispatcher{
		db: db, sink: c.Sink, monitor: m, bell: bell, template: newWorker(c, db, m), workers: c.Workers, pollInterval: c.PollInterval,
		newRows: newSignal(), floor: newFloors(), done: make(chan *worker, c.Workers), pace: pace{perSecond: c.RateLimit},
		pollLimit: shortestPollLimit, batchBytes: c.BatchBytes, sawWork: time.Now(),
	}
	d.sharedFloors.Store(new(d.floor.lanes))
	return d
}

// run calls connected each time that it finds the schema in order.
func (d *dispatcher) run(life lifetimes, connected func()) error {
	d.life, d.template.life = life, life
	defer func() {
		for d.running > 0 {
			d.finish(<-d.done)
		}
	}()
	for d.wait() {
		armed := d.bell.armed.Load() // before the poll, or a commit between the two would be missed
		poll, err := d.poll()
		if d.life.accepting.Err() != nil {
			break
		}
		if errors.Is(err, migrate.ErrOutdated) {
			return err
		}
		d.monitor.report(partDatabase, err)
		if err == nil {
			connected()
			d.notePause(poll.Paused)
			err = d.checkSink()
		}
		if err != nil {
			d.backOff()
			continue
		}
		d.dispatch(poll)
		d.next = time.Now().Add(d.pause(poll, armed))
	}
	return nil
}

// wait returns when a poll is due and a worker is free, or false to stop.
func (d *dispatcher) wait() bool {
	for d.life.accepting.Err() == nil {
		var due <-chan time.Time
		if d.running < d.workers {
			left := max(time.Until(d.next), time.Until(d.notBefore), d.pace.wait())
			if left <= 0 && len(d.done) == 0 {
				d.bell.wake.clear() // this poll answers it
				return true
			}
			due = time.After(left)
		}
		select {
		case w := <-d.done:
			d.finish(w)
		case <-d.bell.wake:
			d.next = time.Time{}
		case <-due:
		case <-d.life.accepting.Done():
		}
	}
	return false
}

func (d *dispatcher) poll() (*outboxdb.Poll, error) {
	ctx, cancel := context.WithTimeout(d.life.accepting, d.pollLimit)
	defer cancel()
	defer d.monitor.watch("reading the database", d.pollLimit).end()

	d.polled = time.Now()
	poll, err := d.pollFromValidFloors(ctx)
	switch {
	case err == nil:
		d.pollLimit = shortestPollLimit
	case time.Since(d.polled) >= d.pollLimit*9/10:
		d.pollLimit = min(2*d.pollLimit, longestPollLimit)
	}
	d.prepared = err == nil
	return poll, err
}

func (d *dispatcher) pollFromValidFloors(ctx context.Context) (*outboxdb.Poll, error) {
	for {
		if !d.prepared {
			if err := d.db.Prepare(ctx); err != nil {
				return nil, err
			}
		}
		withWriters := d.floor.epoch == "" || (d.floor.lagging() && time.Since(d.sawWriter) >= writersInterval)
		poll, err := d.db.Poll(ctx, outboxdb.PollRequest{Floors: d.floor.lanes, Passed: d.floor.passedIDs(), Writers: withWriters})
		if errors.Is(err, outboxdb.ErrUnprepared) && d.prepared {
			// New lanes start again at generation 0, which old floors might match.
			d.prepared, d.floor = false, newFloors()
			continue
		}
		if err != nil {
			return nil, err
		}
		if withWriters {
			d.sawWriter = time.Now()
		}
		if poll.LastSeq != d.floor.lastSeq {
			d.sawMove = time.Now()
			d.newRows.raise()
		}
		valid := d.floor.update(poll, withWriters)
		d.sharedFloors.Store(new(d.floor.lanes))
		if valid {
			return poll, d.passSlowWriters(ctx)
		}
		if d.floor.epoch == "" {
			d.monitor.log.Info("the database restarted or its sequence went back; scanning from the start")
		}
	}
}

func (d *dispatcher) passSlowWriters(ctx context.Context) error {
	writers := d.floor.slowWriters()
	if len(writers) == 0 {
		return nil
	}
	ids, err := d.db.Transactions(ctx, writers)
	if err == nil {
		d.floor.pass(ids)
	}
	return err
}

func (d *dispatcher) notePause(paused bool) {
	switch {
	case paused && !d.paused:
		d.monitor.log.Warn("paused by an operator; `relay resume` ends that")
	case d.paused && !paused:
		d.monitor.log.Info("resumed")
	}
	d.paused = paused
	d.monitor.update(func(s *State) { s.Paused = paused })
}

func (d *dispatcher) checkSink() error {
	ctx, cancel := context.WithTimeout(d.life.accepting, sinkReadyTimeout)
	defer cancel()
	defer d.monitor.watch("connecting to the broker", sinkReadyTimeout).end()
	err := d.sink.Ready(ctx)
	if d.life.accepting.Err() != nil {
		return d.life.accepting.Err()
	}
	d.monitor.report(partBroker, err)
	return err
}

func (d *dispatcher) dispatch(poll *outboxdb.Poll) {
	wanted := withWork(poll)
	if wanted == 0 && d.running == 0 {
		d.recovered()
	}
	// Groups are as large as they can be while all lanes fit in flight at once.
	groupSize := (outboxdb.Lanes + d.workers - 1) / d.workers
	for d.running < d.workers && d.pace.wait() == 0 {
		group := d.lanes.take(wanted, groupSize)
		if group == nil {
			return
		}
		w := new(d.template)
		w.group, w.request = group, outboxdb.Request{
			Epoch: d.floor.epoch, Passed: d.floor.passedIDs(), NoRetries: d.lanes.noRetries(poll),
			Rows: d.pace.rows(d.template.batchSize), Bytes: d.batchBytes,
		}
		d.pace.reserve(w.request.Rows)
		for _, lane := range group {
			w.request.Floors = append(w.request.Floors, d.floor.lanes[lane])
		}
		d.running++
		go func() {
			w.run()
			d.done <- w
		}()
	}
}

// finish takes the report of a worker.
func (d *dispatcher) finish(w *worker) {
	d.running--
	d.pace.reserve(w.sends - w.request.Rows)
	d.lanes.giveBack(w.group, w.report)
	if w.timedOut {
		d.batchBytes = min(d.template.batchBytes, max(smallestBatchBytes, w.request.Bytes/4))
	} else if w.err == nil && w.full {
		d.batchBytes += min(d.batchBytes/8, d.template.batchBytes-d.batchBytes)
	}
	switch {
	case w.err != nil:
		d.monitor.report(partDelivery, w.err)
		d.backOff()
	case w.rows > 0:
		d.recovered()
		d.sawWork = time.Now()
		if soon := d.polled.Add(shortestPoll); w.full || w.unfinished != 0 {
			d.next = time.Time{}
		} else if soon.Before(d.next) {
			d.next = soon
		}
	}
}

func (d *dispatcher) recovered() {
	d.failures = 0
	d.monitor.report(partDelivery, nil)
}

// backOff counts the failures of workers that ran side by side as one.
func (d *dispatcher) backOff() {
	if now := time.Now(); now.After(d.notBefore) {
		d.failures++
		d.next = time.Time{}
		d.notBefore = now.Add(rules.Backoff(d.failures, shortestOutageWait, longestOutageWait, d.template.policy.Random()))
	}
}

// pause is the time to the next poll, unless something wakes the relay.
func (d *dispatcher) pause(poll *outboxdb.Poll, armed bool) time.Duration {
	if poll.Paused {
		return d.pollInterval // unarmed, since no write would give it work
	}
	pause := max(shortestPoll, time.Since(d.sawWork)/2)
	switch {
	case withWork(poll) != 0:
		// Perhaps another relay's, which may die at any moment.
		pause = min(pause, awakePoll)
	case !d.bell.listening.Load():
	case time.Since(d.sawMove) < quietTime:
		pause = min(pause, quietTime)
	case armed:
		d.bell.arm.raise() // the relay whose lock this one relies on may have died
		pause = d.pollInterval
	default:
		d.bell.arm.raise()
		pause = min(pause, awakePoll)
	}
	for _, lane := range poll.Lanes {
		if lane.HasRetry && lane.RetryIn > 0 {
			pause = min(pause, max(lane.RetryIn, shortestPoll))
		}
	}
	return min(pause, d.pollInterval)
}
