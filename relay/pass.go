package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/store"
)

// unmarked holds, by seq, a lane's rows that the broker confirmed
// but the database did not mark. The next pass marks them without sending them
// again, so a database that takes no writes causes no storm of duplicates.
type unmarked map[int64]sending

// sending tells a row from one that took its seq, and from its own replay.
type sending struct {
	id      string
	replays int
}

func sendingOf(row *rules.Row) sending { return sending{row.ID, row.Replays} }

// pass claims a group of lanes, publishes one batch and settles it.
type pass struct {
	*Relay
	life     lifetimes
	group    []int
	request  store.Request
	unmarked *[store.Lanes]unmarked // only the group's entries are this pass's to touch
	report
}

// report is what a pass tells the dispatcher.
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

// run lets one pass at a time read a row that is larger than a whole batch, so
// that memory does not grow with the number of workers.
func (p *pass) run() {
	p.request.Largest = p.config.BatchBytes
	if tooLarge := p.attempt(); !tooLarge || p.largeRow.Acquire(p.life.accepting, 1) != nil {
		return
	}
	defer p.largeRow.Release(1)
	p.request.Largest = 0
	p.attempt()
}

// Of the claim timeout, reading and publishing may take half. The server ends
// the claim at eight tenths, which leaves another relay time to take over.
func (p *pass) attempt() (tooLarge bool) {
	start, timeout := time.Now(), p.config.ClaimTimeout
	ctx, cancel := context.WithDeadline(p.life.marking, start.Add(timeout*8/10))
	defer cancel()
	step := p.health.watch("claiming from the database", timeout)
	defer step.end()

	p.request.Timeout = timeout * 8 / 10
	claim, err := p.store.Claim(ctx, p.request)
	if err != nil {
		p.err = fmt.Errorf("claim from the database: %w", err)
		if p.timedOut = time.Since(start) >= timeout/2; p.timedOut {
			for _, lane := range p.group {
				p.lockedOut |= 1 << lane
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
			p.retried |= 1 << row.Lane
		}
	}
	p.rows, p.full = len(claim.Rows), claim.Full
	if claim.Full {
		p.crowdedOut = claim.Lanes &^ read
	}
	p.metrics.BatchRows.Observe(float64(p.rows))

	step.rename("publishing to the broker")
	batch := rules.NewBatch(p.policy, claim.Rows, claim.Stuck)
	publishCtx, cancelPublish := context.WithDeadline(p.life.publishing, start.Add(timeout/2))
	defer cancelPublish()
	databaseNow := func() time.Time { return claim.Now.Add(time.Since(start)) }
	if err := p.publish(publishCtx, batch, read, databaseNow); store.IsLockTimeout(err) {
		p.noteLock(read)
	} else if err != nil {
		p.err = fmt.Errorf("publish to the broker: %w", err)
	}
	p.unfinished, p.timedOut = batch.Unfinished(), errors.Is(publishCtx.Err(), context.DeadlineExceeded)

	step.rename("marking in the database")
	err = claim.Settle(ctx, batch, p.config.Retention == RetainNone)
	p.remember(batch, err == nil)
	switch {
	case err == nil:
		p.account(batch)
	case store.IsLockTimeout(err):
		p.noteLock(read)
	default:
		p.err = fmt.Errorf("mark in the database: %w", err)
	}
	return false
}

func (p *pass) noteLock(lanes uint32) {
	p.lockedOut = lanes
	if p.health.mayLog(partLocks) {
		p.log.Warn("another transaction has locked a row that is being sent; its lane waits until that ends")
	}
}

// remember keeps the unmarked rows up to date. Forgetting one costs a duplicate
// and nothing more.
func (p *pass) remember(batch *rules.Batch, settled bool) {
	for _, lane := range p.group {
		if (settled && !p.full && p.unfinished == 0) || len(p.unmarked[lane]) > 2*p.config.BatchSize {
			p.unmarked[lane] = nil
		}
	}
	for i, verdict := range batch.Verdicts {
		switch row := &batch.Rows[i]; {
		case verdict.Status != rules.Sent:
		case settled:
			delete(p.unmarked[row.Lane], row.Seq)
		case p.unmarked[row.Lane] == nil:
			p.unmarked[row.Lane] = unmarked{row.Seq: sendingOf(row)}
		default:
			p.unmarked[row.Lane][row.Seq] = sendingOf(row)
		}
	}
}

// account counts a settled batch, and logs one example of each kind of failure.
func (p *pass) account(batch *rules.Batch) {
	counts, example := map[rules.Status]int{}, map[rules.Status]int{}
	for i, verdict := range batch.Verdicts {
		if counts[verdict.Status]++; counts[verdict.Status] == 1 {
			example[verdict.Status] = i
		}
	}
	delete(counts, rules.Unchanged)
	for status, n := range counts {
		p.metrics.Settled.WithLabelValues(string(status)).Add(float64(n))
		row, verdict := &batch.Rows[example[status]], batch.Verdicts[example[status]]
		switch {
		case status == rules.Dead:
			p.log.Error("messages are dead", "count", n, "id", row.ID, "topic", row.Topic, "error", verdict.Err)
		case status == rules.Unconfirmed && p.health.mayLog(partRetries):
			p.log.Warn("messages stay unconfirmed", "count", n, "id", row.ID, "topic", row.Topic, "error", verdict.Err)
		case status == rules.Retrying && p.health.mayLog(partRetries):
			p.log.Warn("messages will be retried", "count", n, "id", row.ID, "topic", row.Topic,
				"attempts", verdict.Attempts, "error", verdict.Err)
		}
	}
}
