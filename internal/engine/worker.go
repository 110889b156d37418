package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// unmarked holds, by seq, a lane's rows that the broker confirmed
// but the database did not mark. The next claim marks them without sending them
// again, so a database that takes no writes causes no storm of duplicates.
type unmarked map[int64]sending

// sending tells a row from one that took its seq, and from its own replay.
type sending struct {
	id      string
	replays int
}

func sendingOf(row *rules.Row) sending { return sending{row.ID, row.Replays} }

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
	unmarked *[outboxdb.Lanes]unmarked // a worker touches only its own lanes' entries

	group   []int
	request outboxdb.Request
	report
}

func newWorker(c Config, db claimDatabase, m *monitor) worker {
	return worker{
		db: db, sink: c.Sink, policy: c.policy(), monitor: m,
		batchSize: c.BatchSize, batchBytes: c.BatchBytes, claimTimeout: c.ClaimTimeout, deleteSent: c.Retention == RetainNone,
		largeRow: semaphore.NewWeighted(1), unmarked: new([outboxdb.Lanes]unmarked),
	}
}

// report is what a worker tells the dispatcher.
type report struct {
	rows     int
	sends    int // messages handed to the sink
	full     bool
	timedOut bool // reading or publishing reached its deadline
	err      error

	// Bit sets of lanes.
	unfinished uint32 // with rows read but not sent
	crowdedOut uint32 // claimed but not read
	retried    uint32 // with retries in the batch
	lockedOut  uint32 // not settled, for a cause that may lie in just one of them
}

// run lets one worker at a time read a row that is larger than a whole batch, so
// that memory does not grow with the number of workers.
func (w *worker) run() {
	w.request.Largest = w.batchBytes
	if tooLarge := w.attempt(); !tooLarge || w.largeRow.Acquire(w.life.accepting, 1) != nil {
		return
	}
	defer w.largeRow.Release(1)
	w.request.Largest = 0
	w.attempt()
}

// Of the claim timeout, reading and publishing may take half. The server ends
// the claim at eight tenths, which leaves another relay time to take over.
func (w *worker) attempt() (tooLarge bool) {
	start, timeout := time.Now(), w.claimTimeout
	ctx, cancel := context.WithDeadline(w.life.marking, start.Add(timeout*8/10))
	defer cancel()
	step := w.monitor.watch("claiming from the database", timeout)
	defer step.end()

	w.request.Timeout = timeout * 8 / 10
	claim, err := w.db.Claim(ctx, w.request)
	if err != nil {
		w.err = fmt.Errorf("claim from the database: %w", err)
		if w.timedOut = time.Since(start) >= timeout/2; w.timedOut {
			for _, lane := range w.group {
				w.lockedOut |= 1 << lane
			}
		}
		return false
	}
	defer claim.End(ctx)
	if len(claim.Rows) == 0 {
		return claim.TooLarge
	}
	var read uint32
	for i := range claim.Rows {
		row := &claim.Rows[i]
		read |= 1 << row.Lane
		if row.IsRetry {
			w.retried |= 1 << row.Lane
		}
	}
	w.rows, w.full = len(claim.Rows), claim.Full
	if claim.Full {
		w.crowdedOut = claim.Lanes &^ read
	}
	w.monitor.update(func(s *State) { s.BatchRows.Observe(float64(w.rows)) })

	step.rename("publishing to the broker")
	batch := rules.NewBatch(w.policy, claim.Rows, claim.Stuck)
	publishCtx, cancelPublish := context.WithDeadline(w.life.publishing, start.Add(timeout/2))
	defer cancelPublish()
	databaseNow := func() time.Time { return claim.Now.Add(time.Since(start)) }
	if err := w.publish(publishCtx, batch, read, databaseNow); outboxdb.IsLockTimeout(err) {
		w.noteLock(read)
	} else if err != nil {
		w.err = fmt.Errorf("publish to the broker: %w", err)
	}
	w.unfinished, w.timedOut = batch.Unfinished(), errors.Is(publishCtx.Err(), context.DeadlineExceeded)

	step.rename("marking in the database")
	err = claim.Settle(ctx, batch, w.deleteSent)
	w.remember(batch, err == nil)
	switch {
	case err == nil:
		w.account(batch)
	case outboxdb.IsLockTimeout(err):
		w.noteLock(read)
	default:
		w.err = fmt.Errorf("mark in the database: %w", err)
	}
	return false
}

func (w *worker) noteLock(lanes uint32) {
	w.lockedOut = lanes
	if w.monitor.mayLog(partLocks) {
		w.monitor.log.Warn("another transaction has locked a row that is being sent; its lane waits until that ends")
	}
}

// remember keeps the unmarked rows up to date. Forgetting one costs a duplicate
// and nothing more.
func (w *worker) remember(batch *rules.Batch, settled bool) {
	for _, lane := range w.group {
		if (settled && !w.full && w.unfinished == 0) || len(w.unmarked[lane]) > 2*w.batchSize {
			w.unmarked[lane] = nil
		}
	}
	for i, verdict := range batch.Verdicts {
		switch row := &batch.Rows[i]; {
		case verdict.Status != rules.Sent:
		case settled:
			delete(w.unmarked[row.Lane], row.Seq)
		case w.unmarked[row.Lane] == nil:
			w.unmarked[row.Lane] = unmarked{row.Seq: sendingOf(row)}
		default:
			w.unmarked[row.Lane][row.Seq] = sendingOf(row)
		}
	}
}

// account counts a settled batch, and logs one example of each kind of failure.
func (w *worker) account(batch *rules.Batch) {
	counts, example := map[rules.Status]int{}, map[rules.Status]int{}
	for i, verdict := range batch.Verdicts {
		if counts[verdict.Status]++; counts[verdict.Status] == 1 {
			example[verdict.Status] = i
		}
	}
	delete(counts, rules.Unchanged)
	for status, n := range counts {
		w.monitor.update(func(s *State) { s.Settled[status] += uint64(n) })
		row, verdict := &batch.Rows[example[status]], batch.Verdicts[example[status]]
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
