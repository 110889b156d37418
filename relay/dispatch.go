package relay

import (
	"context"
	"errors"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/metrics"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/store"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// While traffic lasts, surveys come between shortestPoll and awakePoll
	// apart. The lower bound lets rows gather, which spares the database.
	shortestPoll = 4 * time.Millisecond
	awakePoll    = 50 * time.Millisecond
	// quietTime is how long the sequence must stand still before the relay
	// asks writers to notify.
	quietTime = 25 * time.Millisecond
	// writersInterval spaces the reads of pg_locks, which pause all locking briefly.
	writersInterval = 50 * time.Millisecond

	// A first survey under an old snapshot may have far to walk, so the limit
	// doubles each time it is missed.
	shortestSurvey, longestSurvey = 5 * time.Second, 5 * time.Minute
	sinkReadyTimeout              = 20 * time.Second

	// Batches shrink towards this size while publishes run out of time, as on a slow link.
	smallestBatchBytes = 64 << 10

	shortestOutageWait, longestOutageWait = 100 * time.Millisecond, 3 * time.Second
)

// lifetimes are the stages of a shutdown, in the order that they end.
type lifetimes struct {
	accepting, publishing, marking context.Context
}

// dispatcher is the relay's main loop. It surveys the lanes and starts a pass
// for each group that has work. All its fields belong to that one goroutine.
type dispatcher struct {
	*Relay
	life     lifetimes
	floor    floors
	lanes    lanes
	pace     pace
	unmarked [store.Lanes]unmarked
	running  int
	done     chan *pass

	prepared    bool
	paused      bool
	surveyLimit time.Duration
	failures    int
	batchBytes  int64

	next      time.Time // the next survey
	notBefore time.Time // the end of a backoff
	surveyed  time.Time
	sawWriter time.Time
	sawMove   time.Time
	sawWork   time.Time
}

func newDispatcher(r *Relay, life lifetimes) *dispatcher {
	return &dispatcher{
		Relay: r, life: life, floor: newFloors(), done: make(chan *pass, r.config.Workers),
		surveyLimit: shortestSurvey, batchBytes: r.config.BatchBytes, sawWork: time.Now(),
		pace: pace{perSecond: r.config.RateLimit},
	}
}

// run calls connected each time that it finds the schema in order.
func (d *dispatcher) run(connected func()) error {
	defer func() {
		for d.running > 0 {
			d.finish(<-d.done)
		}
	}()
	for d.wait() {
		armed := d.bell.armed.Load() // before the survey, or a commit between the two would be missed
		survey, err := d.survey()
		if d.life.accepting.Err() != nil {
			break
		}
		if errors.Is(err, migrate.ErrOutdated) {
			return err
		}
		metrics.Set(d.metrics.DatabaseUp, err == nil)
		d.health.report(partDatabase, err)
		if err == nil {
			connected()
			d.notePause(survey.Paused)
			err = d.checkSink()
		}
		if err != nil {
			d.backOff()
			continue
		}
		d.dispatch(survey)
		d.next = time.Now().Add(d.pause(survey, armed))
	}
	return nil
}

// wait returns when a survey is due and a worker is free, or false to stop.
func (d *dispatcher) wait() bool {
	for d.life.accepting.Err() == nil {
		var due <-chan time.Time
		if d.running < d.config.Workers {
			left := max(time.Until(d.next), time.Until(d.notBefore), d.pace.wait())
			if left <= 0 && len(d.done) == 0 {
				d.wake.clear() // this survey answers it
				return true
			}
			due = time.After(left)
		}
		select {
		case p := <-d.done:
			d.finish(p)
		case <-d.wake:
			d.next = time.Time{}
		case <-due:
		case <-d.life.accepting.Done():
		}
	}
	return false
}

func (d *dispatcher) survey() (*store.Survey, error) {
	ctx, cancel := context.WithTimeout(d.life.accepting, d.surveyLimit)
	defer cancel()
	defer d.health.watch("reading the database", d.surveyLimit).end()

	d.surveyed = time.Now()
	survey, err := d.surveyFromValidFloors(ctx)
	switch {
	case err == nil:
		d.surveyLimit = shortestSurvey
	case time.Since(d.surveyed) >= d.surveyLimit*9/10:
		d.surveyLimit = min(2*d.surveyLimit, longestSurvey)
	}
	d.prepared = err == nil
	return survey, err
}

func (d *dispatcher) surveyFromValidFloors(ctx context.Context) (*store.Survey, error) {
	for {
		if !d.prepared {
			if err := d.store.Prepare(ctx); err != nil {
				return nil, err
			}
		}
		withWriters := d.floor.epoch == "" || (d.floor.lagging() && time.Since(d.sawWriter) >= writersInterval)
		survey, err := d.store.Survey(ctx, store.Look{Floors: d.floor.lanes, Passed: d.floor.passedIDs(), Writers: withWriters})
		if errors.Is(err, store.ErrUnprepared) && d.prepared {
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
		if survey.LastSeq != d.floor.lastSeq {
			d.sawMove = time.Now()
			d.newRows.raise()
		}
		valid := d.floor.update(survey, withWriters)
		d.floors.Store(new(d.floor.lanes))
		if valid {
			return survey, d.passSlowWriters(ctx)
		}
		if d.floor.epoch == "" {
			d.log.Info("the database restarted or its sequence went back; scanning from the start")
		}
	}
}

func (d *dispatcher) passSlowWriters(ctx context.Context) error {
	writers := d.floor.slowWriters()
	if len(writers) == 0 {
		return nil
	}
	ids, err := d.store.Transactions(ctx, writers)
	if err == nil {
		d.floor.pass(ids)
	}
	return err
}

func (d *dispatcher) notePause(paused bool) {
	switch {
	case paused && !d.paused:
		d.log.Warn("paused by an operator; `relay resume` ends that")
	case d.paused && !paused:
		d.log.Info("resumed")
	}
	d.paused = paused
	metrics.Set(d.metrics.Paused, paused)
}

func (d *dispatcher) checkSink() error {
	ctx, cancel := context.WithTimeout(d.life.accepting, sinkReadyTimeout)
	defer cancel()
	defer d.health.watch("connecting to the broker", sinkReadyTimeout).end()
	err := d.config.Sink.Ready(ctx)
	if d.life.accepting.Err() != nil {
		return d.life.accepting.Err()
	}
	metrics.Set(d.metrics.SinkUp, err == nil)
	metrics.Set(d.metrics.SinkBlocked, errors.Is(err, sinks.ErrBlocked))
	d.health.report(partBroker, err)
	return err
}

func (d *dispatcher) dispatch(survey *store.Survey) {
	wanted := withWork(survey)
	if wanted == 0 && d.running == 0 {
		d.recovered()
	}
	// Groups are as large as they can be while all lanes fit in flight at once.
	groupSize := (store.Lanes + d.config.Workers - 1) / d.config.Workers
	for d.running < d.config.Workers && d.pace.wait() == 0 {
		group := d.lanes.take(wanted, groupSize)
		if group == nil {
			return
		}
		p := &pass{Relay: d.Relay, life: d.life, group: group, unmarked: &d.unmarked, request: store.Request{
			Epoch: d.floor.epoch, Passed: d.floor.passedIDs(), NoRetries: d.lanes.noRetries(survey),
			Rows: d.pace.rows(d.config.BatchSize), Bytes: d.batchBytes,
		}}
		d.pace.reserve(p.request.Rows)
		for _, lane := range group {
			p.request.Floors = append(p.request.Floors, d.floor.lanes[lane])
		}
		d.running++
		go func() {
			p.run()
			d.done <- p
		}()
	}
}

// finish takes the report of a pass.
func (d *dispatcher) finish(p *pass) {
	d.running--
	d.pace.reserve(p.sends - p.request.Rows)
	d.lanes.giveBack(p.group, p.report)
	if p.timedOut {
		d.batchBytes = min(d.config.BatchBytes, max(smallestBatchBytes, p.request.Bytes/4))
	} else if p.err == nil && p.full {
		d.batchBytes += min(d.batchBytes/8, d.config.BatchBytes-d.batchBytes)
	}
	switch {
	case p.err != nil:
		d.health.report(partDelivery, p.err)
		d.backOff()
	case p.rows > 0:
		d.recovered()
		d.sawWork = time.Now()
		if soon := d.surveyed.Add(shortestPoll); p.full || p.unfinished != 0 {
			d.next = time.Time{}
		} else if soon.Before(d.next) {
			d.next = soon
		}
	}
}

func (d *dispatcher) recovered() {
	d.failures = 0
	d.health.report(partDelivery, nil)
}

// backOff counts the failures of passes that ran side by side as one.
func (d *dispatcher) backOff() {
	if now := time.Now(); now.After(d.notBefore) {
		d.failures++
		d.next = time.Time{}
		d.notBefore = now.Add(rules.Backoff(d.failures, shortestOutageWait, longestOutageWait, d.policy.Random()))
	}
}

// pause is the time to the next survey, unless something wakes the relay.
func (d *dispatcher) pause(survey *store.Survey, armed bool) time.Duration {
	if survey.Paused {
		return d.config.PollInterval // unarmed, since no write would give it work
	}
	pause := max(shortestPoll, time.Since(d.sawWork)/2)
	switch {
	case withWork(survey) != 0:
		// Perhaps another relay's, which may die at any moment.
		pause = min(pause, awakePoll)
	case !d.bell.listening.Load():
	case time.Since(d.sawMove) < quietTime:
		pause = min(pause, quietTime)
	case armed:
		d.bell.arm.raise() // the relay whose lock this one relies on may have died
		pause = d.config.PollInterval
	default:
		d.bell.arm.raise()
		pause = min(pause, awakePoll)
	}
	for _, lane := range survey.Lanes {
		if lane.HasRetry && lane.RetryIn > 0 {
			pause = min(pause, max(lane.RetryIn, shortestPoll))
		}
	}
	return min(pause, d.config.PollInterval)
}
