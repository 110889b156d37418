package engine

import (
	"context"
	"errors"
	"fmt"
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
	share        *Share // a tenant's, or nil

	// For the background jobs.
	newRows      signal // the sequence has moved
	sharedFloors atomic.Pointer[[outboxdb.Lanes]outboxdb.Floor]

	// The rest belongs to the goroutine of run.
	life    lifetimes
	floor   floors
	lanes   lanes
	pace    pace
	running int
	staying *worker // the one that holds the calm lanes
	done    chan *worker
	holdings

	prepared   bool
	paused     bool
	outbid     bool // the last claim found that another relay holds the destination
	backlog    bool // the last poll saw rows that are more than a batch behind
	pollLimit  time.Duration
	failures   int
	batchBytes int64

	next      time.Time // the next poll
	notBefore time.Time // the end of a backoff
	polled    time.Time
	sawWriter time.Time
	sawMove   time.Time
	sawWork   time.Time
	sawRival  time.Time // a claim found all its lanes taken
}

func newDispatcher(c Config, db database, m *monitor, bell *doorbell) *dispatcher {
	holder := newHolder(c)
	if holder != nil {
		c = c.forHolder()
	}
	d := &dispatcher{
		db: db, sink: c.Sink, monitor: m, bell: bell, template: newWorker(c, db, m, newRoutes(), holder), workers: c.Workers, pollInterval: c.PollInterval,
		newRows: newSignal(), floor: newFloors(), done: make(chan *worker, c.Workers), pace: pace{perSecond: c.RateLimit},
		pollLimit: shortestPollLimit, batchBytes: c.BatchBytes, sawWork: time.Now(),
	}
	d.sharedFloors.Store(new(d.floor.lanes))
	return d
}

// run calls connected each time that it finds the schema in order.
func (d *dispatcher) run(life lifetimes, connected func()) error {
	d.life, d.template.life = life, life
	defer d.template.holder.close()
	defer d.finishAll()
	for d.wait() {
		if _, err := d.round(connected); errors.Is(err, migrate.ErrOutdated) && d.life.accepting.Err() == nil {
			return err
		}
	}
	return nil
}

// round polls and starts workers. It returns no poll if it stood by, or if the database failed.
func (d *dispatcher) round(connected func()) (*outboxdb.Poll, error) {
	standby := d.standsBy()
	if standby && time.Since(d.polled) < standbyPoll {
		return nil, nil
	}
	armed := d.bell.armed.Load() // before the poll, or a commit between the two would be missed
	poll, err := d.poll()
	switch {
	case d.life.accepting.Err() != nil:
		return nil, d.life.accepting.Err()
	case errors.Is(err, migrate.ErrOutdated) && d.share == nil:
		return nil, err
	case errors.Is(err, outboxdb.ErrHalted):
		d.halt(err)
		return nil, err
	case outboxdb.IsLockTimeout(err):
		err = fmt.Errorf("another transaction has locked the outbox: %w", err)
	}
	d.monitor.report(partDatabase, err)
	if err == nil {
		d.monitor.report(partOutbox, nil)
		d.notePause(poll.Paused)
		err = d.checkSink(poll)
		connected() // last, since the jobs that it starts ask how the broker is
	} else if broker := d.monitor.troubleOf(partBroker); broker != nil && !errors.Is(broker, errNotChecked) {
		_ = d.checkSink(nil) // so that it is not blamed once it is back
	}
	if err != nil {
		d.backlog = false
		d.backOff()
		return poll, err
	}
	if d.backlog = !poll.Paused && hasBacklog(poll, d.template.batchSize); !standby {
		d.dispatch(poll)
		d.next = time.Now().Add(d.pause(poll, armed))
	}
	return poll, nil
}

func (d *dispatcher) finishAll() {
	for d.running > 0 {
		d.finish(<-d.done)
	}
}

// wait returns when a poll is due and a worker is free, or false to stop.
func (d *dispatcher) wait() bool {
	for d.life.accepting.Err() == nil {
		var due <-chan time.Time
		if d.running < d.workers && d.lanes.busy != allLanes {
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

// halt waits for a hazard to be mended. The floors may have passed rows that it hid.
func (d *dispatcher) halt(hazard error) {
	d.floor.forget()
	d.sharedFloors.Store(new(d.floor.lanes))
	d.monitor.report(partDatabase, nil)
	d.monitor.report(partOutbox, hazard)
	_ = d.checkSink(nil) // it reports by itself
	d.backOff()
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

// checkSink leaves it to a tenant's crowd to try a broker that is down.
func (d *dispatcher) checkSink(poll *outboxdb.Poll) error {
	if d.share != nil {
		if poll == nil || withWork(poll) == 0 {
			return nil
		}
		if err := d.monitor.troubleOf(partBroker); err != nil && !errors.Is(err, errNotChecked) {
			return err
		}
	}
	return checkSink(d.life.accepting, d.sink, d.monitor)
}

func checkSink(life context.Context, sink sinks.Sink, m *monitor) error {
	ctx, cancel := context.WithTimeout(life, sinkReadyTimeout)
	defer cancel()
	defer m.watch("connecting to the broker", sinkReadyTimeout).end()
	err := sink.Ready(ctx)
	if life.Err() != nil {
		return life.Err()
	}
	m.report(partBroker, err)
	return err
}

// spacing is the time between tries at something that may be in vain.
func (d *dispatcher) spacing() time.Duration {
	if d.share == nil {
		return awakePoll
	}
	return d.share.spacing()
}

func (d *dispatcher) dispatch(poll *outboxdb.Poll) {
	defer d.giveBack(true)
	wanted := withWork(poll)
	if wanted == 0 && d.running == 0 {
		d.recovered()
		d.template.holder.stopWaiting()
	}
	// While traffic lasts, one claim takes all calm lanes and stays. So does a
	// relay that has found them taken, for which one try is then enough.
	lasting := time.Since(d.sawWork) < quietTime || d.hasRival()
	if lasting && d.staying == nil && !d.template.policy.AtMostOnce && d.template.holder == nil && d.mayStart() {
		if group := d.lanes.take(d.lanes.calm(wanted, d.running == d.workers-1), outboxdb.Lanes); group != nil {
			d.staying = d.startWorker(group, poll, true)
		}
	}
	// Other groups are as large as they can be while all lanes fit in flight at once.
	groupSize := (outboxdb.Lanes + d.workers - 1) / d.workers
	if d.share != nil && !d.backlog && len(d.share.arrivals) > 1 {
		groupSize = outboxdb.Lanes // among other tenants, each connection would plan this one's statements anew
	}
	for d.mayStart() {
		group := d.lanes.take(wanted, groupSize)
		if group == nil {
			return
		}
		d.startWorker(group, poll, false)
	}
}

func (d *dispatcher) startWorker(group []int, poll *outboxdb.Poll, stay bool) *worker {
	w := new(d.template)
	w.stay, w.settled = stay, d.floor.settled
	r := &w.request
	r.Epoch, r.Passed, r.LastSeq = d.floor.epoch, d.floor.passedIDs(), d.floor.lastSeq
	r.Rows, r.Bytes = w.holder.fit(d.batchRows()), d.batchBytes
	for _, lane := range group {
		cursors := d.lanes.cursors[lane].open(&d.floor, lane, poll.Lanes[lane].Head, max(1, r.Rows/len(group)))
		w.cursors, r.Floors, r.Cursors = append(w.cursors, cursors), append(r.Floors, d.floor.lanes[lane]), append(r.Cursors, cursors.list...)
		for _, hot := range cursors.list[1:] {
			r.Hot = append(r.Hot, hot.Key)
		}
		// Retries are read first, and must not crowd out the same lane again.
		if d.lanes.takesRetries(lane, poll.Lanes[lane]) && (lane == group[0] || !has(d.lanes.crowdedOut, group[0])) {
			r.Retries = append(r.Retries, lane)
		}
	}
	d.pace.reserve(r.Rows)
	d.running++
	go func() {
		w.run()
		d.done <- w
	}()
	return w
}

// finish takes the report of a worker.
func (d *dispatcher) finish(w *worker) {
	d.running--
	if d.staying == w {
		d.staying = nil
	}
	d.pace.reserve(w.sends - w.request.Rows)
	d.lanes.giveBack(w.cursors, w.report)
	if w.timedOut {
		d.batchBytes = min(d.template.batchBytes, max(smallestBatchBytes, w.request.Bytes/4))
	} else if w.err == nil && w.behind != 0 {
		d.batchBytes += min(d.batchBytes/8, d.template.batchBytes-d.batchBytes)
	}
	switch {
	case w.err != nil:
		d.monitor.report(partDelivery, w.err)
		d.backOff()
	case w.tookOver && w.rows == 0:
		d.next = time.Time{}
	case w.claimed == 0:
		d.sawRival = time.Now()
	case w.behind|w.unfinished != 0 || d.hasTurn:
		d.next = time.Time{}
	case w.rows > 0 && d.polled.Add(shortestPoll).Before(d.next):
		d.next = d.polled.Add(shortestPoll)
	}
	d.outbid = w.outbid
	d.giveBack(w.err == nil && !w.outbid && d.pace.wait() == 0)
	if w.err == nil && w.rows > 0 {
		d.recovered()
		if w.lastRow.After(d.sawWork) {
			d.sawWork = w.lastRow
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
		d.notBefore = now.Add(rules.Backoff(d.failures, shortestOutageWait, max(longestOutageWait, 10*d.spacing()), d.template.policy.Random()))
	}
}

// pause is the time to the next poll, unless something wakes the relay.
func (d *dispatcher) pause(poll *outboxdb.Poll, armed bool) time.Duration {
	if poll.Paused {
		return d.pollInterval // unarmed, since no write would give it work
	}
	if d.share != nil && d.backlog && d.running > 0 && !d.share.hasRoomForBacklog(d) {
		return turnTime // no other worker could start, and a poll would take a second connection
	}
	pause := max(shortestPoll, time.Since(d.sawWork)/2)
	switch {
	case withWork(poll) != 0:
		// Perhaps another relay's, which may die at any moment.
		pause = min(pause, d.spacing())
	case d.share == nil && !d.bell.listening.Load():
	case time.Since(d.sawMove) < quietTime:
		pause = min(pause, quietTime)
	case d.share != nil:
		pause = min(pause, d.spacing()) // a writer is still open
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
