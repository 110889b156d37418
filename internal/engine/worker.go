package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// A claim looks for new rows for claimTime at most, and starts no wave much
	// later, so that progress is saved often even on a hot key.
	claimTime = 100 * time.Millisecond
	// It starts none after sharedClaimTime once a lane that has more rows only waits for the others.
	sharedClaimTime = 5 * time.Millisecond
	// mostWaves is how many of a claim's waves can await their confirms at once.
	mostWaves = 8
)

// worker claims a group of lanes, publishes one batch of their rows and settles it.
type worker struct {
	db           claimDatabase
	sink         sinks.Sink
	policy       rules.Policy
	monitor      *monitor
	life         lifetimes
	batchSize    int
	batchBytes   int64
	claimTimeout time.Duration
	deleteSent   bool

	// These are shared with the other workers.
	largeRow *semaphore.Weighted
	routes   *routes
	share    *Share                    // a tenant's, or nil
	holder   *holder                   // or nil
	unmarked *[outboxdb.Lanes]unmarked // a worker touches only its own lanes' entries

	// The dispatcher's order.
	request outboxdb.Request
	cursors []cursors // for each of the request's lanes
	settled int64
	stay    bool // for new rows, while traffic lasts

	start time.Time
	claim *outboxdb.Claim
	batch *rules.Batch
	looks looks
	report
}

func newWorker(c Config, db claimDatabase, m *monitor, routes *routes, h *holder) worker {
	return worker{
		db: db, sink: c.Sink, policy: c.policy(routes), monitor: m, routes: routes, holder: h,
		batchSize: c.BatchSize, batchBytes: c.BatchBytes, claimTimeout: c.ClaimTimeout, deleteSent: c.Retention == RetainNone,
		largeRow: semaphore.NewWeighted(1), unmarked: new([outboxdb.Lanes]unmarked),
	}
}

// report is what a worker tells the dispatcher.
type report struct {
	rows     int
	sends    int       // messages handed to the sink
	lastRow  time.Time // when it last found one
	heated   bool      // it found a new hot key
	timedOut bool      // reading or publishing reached its deadline
	outbid   bool      // another relay holds the destination
	tookOver bool
	err      error

	// Bit sets of lanes.
	claimed    uint32
	behind     uint32 // with rows that were not read
	unfinished uint32 // with rows read but not sent
	crowdedOut uint32 // with rows, of which none was read
	retried    uint32 // with retries in the batch
	lockedOut  uint32 // not settled, for a cause that may lie in just one of them
}

// run lets one worker at a time read a row that is larger than a whole batch, so
// that memory does not grow with the number of workers.
func (w *worker) run() {
	w.request.Largest = w.batchBytes
	tooLarge := w.attempt()
	// Among many outboxes, a producer that is not used at once may have to make room before its next turn.
	if w.tookOver && w.life.accepting.Err() == nil {
		tooLarge = w.attempt()
	}
	if !tooLarge || w.largeRow.Acquire(w.life.accepting, 1) != nil {
		return
	}
	defer w.largeRow.Release(1)
	w.request.Largest = 0
	w.attempt()
}

// Of the claim timeout, reading and publishing may take half. The server ends
// the claim at eight tenths, which leaves another relay time to take over.
func (w *worker) attempt() (tooLarge bool) {
	leave, admitted := w.share.admit(w)
	if !admitted {
		return false
	}
	defer leave()
	w.start, w.request.Timeout, w.request.Bid = time.Now(), w.claimTimeout*8/10, w.holder.bid()
	ctx, cancel := context.WithDeadline(w.life.marking, w.start.Add(w.request.Timeout))
	defer cancel()
	step := w.monitor.watch("claiming from the database", w.claimTimeout)
	defer step.end()

	claim, err := w.db.Claim(ctx, w.request)
	if err != nil {
		w.err = fmt.Errorf("claim from the database: %w", err)
		if w.timedOut = time.Since(w.start) >= w.claimTimeout/2; w.timedOut {
			for _, floor := range w.request.Floors {
				w.lockedOut |= 1 << floor.Lane
			}
		}
		return false
	}
	defer claim.End(ctx)
	if claim.Hold != nil && !claim.Hold.Kept {
		step.rename("taking over the broker's transactions")
		w.contend(ctx, claim.Hold)
		return false
	}
	if w.claim, w.claimed = claim, claim.Lanes; claim.TooLarge || claim.Stale {
		return claim.TooLarge
	}
	if w.survey(); len(claim.Rows) == 0 {
		return false
	}

	step.rename("publishing to the broker")
	w.batch = rules.NewBatch(w.policy, claim.Rows, claim.Stuck)
	publishCtx, cancelPublish := context.WithDeadline(w.life.publishing, w.start.Add(w.claimTimeout/2))
	defer cancelPublish()
	if w.holder != nil {
		err = w.transact(publishCtx)
	} else {
		err = w.relay(ctx, publishCtx)
	}
	w.rows, w.unfinished, w.timedOut = len(w.batch.Rows), w.batch.Unfinished(), errors.Is(publishCtx.Err(), context.DeadlineExceeded)
	w.fail(err)

	step.rename("marking in the database")
	if err = claim.Settle(ctx, w.batch, w.deleteSent); err == nil {
		w.account()
	} else {
		w.fail(fmt.Errorf("mark in the database: %w", err))
	}
	if w.holder == nil { // whose receipt does that job
		w.remember(err == nil)
	}
	return false
}

// survey learns from the claim's first read where the lanes stand.
func (w *worker) survey() {
	found, runs := w.claim.Found, w.claim.Runs
	for i := range w.cursors {
		c := &w.cursors[i]
		n := len(c.list)
		if has(w.claimed, c.list[0].Lane) && c.learn(runs[:n], w.settled) {
			w.heated = true
		}
		runs = runs[n:]
	}
	var read uint32
	for i := range found.Rows {
		if read |= 1 << found.Rows[i].Lane; found.Rows[i].IsRetry {
			w.retried |= 1 << found.Rows[i].Lane
		}
	}
	if found.MoreRetries {
		for _, lane := range w.request.Retries {
			w.behind |= w.claimed & (1 << lane)
		}
	}
	w.beginLooks(found)
	w.crowdedOut = w.behind &^ read
	// Relays that split the lanes between them would each pay for every look.
	w.stay = w.stay && bits.OnesCount32(w.claimed) > outboxdb.Lanes/2
}

// relay publishes waves, and looks for new rows between them, until the batch
// is done, time is up or something fails.
func (w *worker) relay(ctx, publishCtx context.Context) (err error) {
	start, out, confirms := time.Now(), 0, make(chan *wave, mostWaves)
	for waves := 0; ; {
		spent := time.Since(start)
		ending := err != nil || w.life.accepting.Err() != nil ||
			(waves > 0 && (spent > claimTime+sharedClaimTime || (spent > sharedClaimTime && w.keepsWaiting())))
		if !ending && out < w.share.mostWaves() {
			if rows := w.batch.Wave(); len(rows) > 0 {
				if err = w.launch(publishCtx, rows, confirms); err == nil {
					out, waves = out+1, waves+1
				}
				continue
			}
		}
		var look <-chan time.Time
		if !ending && len(confirms) == 0 && w.wantsLook(out, start.Add(claimTime)) {
			look = time.After(time.Until(w.looks.next))
		} else if out == 0 {
			return err
		}
		select {
		case wave := <-confirms:
			out--
			if failed := w.land(publishCtx, wave); err == nil {
				err = failed
			}
		case <-look:
			err = w.look(ctx)
		}
	}
}

// keepsWaiting reports whether rows that this claim will not read would go sooner if it ended.
func (w *worker) keepsWaiting() bool {
	unread := w.behind &^ w.crowdedOut
	if w.looks.over || w.batch.Troubled() {
		unread = w.claimed
	}
	return w.heated || unread&^w.batch.Unfinished() != 0
}

// fail reports an error. A locked row is none, since it stops only its lane, except under a holder.
func (w *worker) fail(err error) {
	if !outboxdb.IsLockTimeout(err) || w.holder != nil {
		w.err = cmp.Or(w.err, err)
		return
	}
	for i := range w.batch.Rows {
		w.lockedOut |= 1 << w.batch.Rows[i].Lane
	}
	if w.monitor.mayLog(partLocks) {
		w.monitor.log.Warn("another transaction has locked a row that is being sent; its lane waits until that ends")
	}
}

// account counts a settled batch, and logs one example of each kind of failure.
func (w *worker) account() {
	w.monitor.update(func(s *State) { s.BatchRows.Observe(float64(w.rows)) })
	counts := map[rules.Status]int{}
	for i, verdict := range w.batch.Verdicts {
		counts[verdict.Status]++
		if row := &w.batch.Rows[i]; verdict.Status == rules.Sent && row.AwaitsRoute {
			w.routes.confirm(row.Route())
		}
	}
	delete(counts, rules.Unchanged)
	for status, n := range counts {
		w.monitor.update(func(s *State) { s.Settled[status] += uint64(n) })
		example := slices.IndexFunc(w.batch.Verdicts, func(v rules.Verdict) bool { return v.Status == status })
		row, verdict := &w.batch.Rows[example], w.batch.Verdicts[example]
		switch {
		case status == rules.Dead:
			w.monitor.log.Error("messages are dead", "count", n, "id", row.ID, "topic", row.Topic, "error", verdict.Err)
		case status == rules.Unconfirmed && w.monitor.mayLog(partRetries):
			w.monitor.log.Warn("messages stay unconfirmed", "count", n, "id", row.ID, "topic", row.Topic, "error", verdict.Err)
		case status == rules.Retrying && w.monitor.mayLog(partRetries):
			w.monitor.log.Warn("messages will be retried", "count", n, "id", row.ID, "topic", row.Topic,
				"attempts", verdict.Attempts, "error", verdict.Err)
		}
	}
}
