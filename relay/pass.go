package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/store"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// A pass starts no new wave after passTime, so that progress is saved often
// even on a hot key, nor after sharedPassTime once one of its lanes is done and
// only waits for the others.
const (
	passTime       = 100 * time.Millisecond
	sharedPassTime = 5 * time.Millisecond
)

// unmarked holds, by seq, the ids of a lane's rows that the broker confirmed
// but the database did not mark. The next pass marks them without sending them
// again, so a database that takes no writes causes no storm of duplicates.
type unmarked map[int64]string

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
	timedOut bool // the publish reached its deadline
	err      error

	// Bit sets of lanes.
	unfinished uint32 // with rows read but not sent
	crowdedOut uint32 // claimed but not read
	retried    uint32 // with retries in the batch
	lockedOut  uint32 // not settled, because of someone else's row lock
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
		if row.Attempts+row.Pushbacks > 0 {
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
	if err := p.publish(publishCtx, batch, read, databaseNow); err != nil {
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
		p.lockedOut = read
		if p.health.mayLog(partLocks) {
			p.log.Warn("another transaction has locked a row that is being sent; its lane waits until that ends")
		}
	default:
		p.err = fmt.Errorf("mark in the database: %w", err)
	}
	return false
}

// publish sends waves until the batch is done, time is up or the sink fails.
func (p *pass) publish(ctx context.Context, batch *rules.Batch, lanes uint32, databaseNow func() time.Time) error {
	start := time.Now()
	for p.life.accepting.Err() == nil {
		wave := batch.Wave()
		if len(wave) == 0 {
			break
		}
		if err := ctx.Err(); err != nil {
			return fmt.Errorf("reading the batch left no time: %w", err)
		}
		if p.config.AtMostOnce {
			if err := p.spend(ctx, batch.Rows, wave); err != nil {
				return err
			}
		}
		results := p.send(ctx, batch.Rows, wave, databaseNow)
		if len(wave) == 1 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			pushBackIfLarge(&batch.Rows[wave[0]], &results[0])
		}
		batch.Record(wave, results)
		if err := sinkFailure(batch, wave, results); err != nil {
			return err
		}
		if spent := time.Since(start); spent > passTime || (spent > sharedPassTime && batch.Unfinished() != lanes) {
			break
		}
	}
	return nil
}

// spend uses up the only try of a wave's rows.
func (p *pass) spend(ctx context.Context, rows []rules.Row, wave []int) error {
	var spending []*rules.Row
	for _, i := range wave {
		rows[i].AtMostOnce = true
		spending = append(spending, &rows[i])
	}
	if err := p.store.Spend(ctx, spending); err != nil {
		return fmt.Errorf("mark as unconfirmed first: %w", err)
	}
	return nil
}

// pushBackIfLarge is for a row that used up the time all by itself. Left
// pending, it would come first again and stop its lane for ever.
func pushBackIfLarge(row *rules.Row, result *sinks.Result) {
	if size := len(row.Body) + len(row.RawHeaders); result.Outcome == sinks.Unknown && size > smallestBatchBytes {
		*result = sinks.Result{Outcome: sinks.PushedBack, Err: fmt.Errorf(
			"its %d bytes were not confirmed within half of the claim timeout (RELAY_CLAIM_TIMEOUT): %w", size, result.Err)}
	}
}

// sinkFailure returns the reason for the first unknown outcome that counts.
// Those behind a failed message of their key only follow from that.
func sinkFailure(batch *rules.Batch, wave []int, results []sinks.Result) error {
	failed := map[string]bool{}
	for n, i := range wave {
		row := &batch.Rows[i]
		switch {
		case results[n].Outcome == sinks.Confirmed, row.HasKey && failed[row.Key]:
		case results[n].Outcome == sinks.Unknown:
			return fmt.Errorf("outcome unknown: %w", results[n].Err)
		case row.HasKey:
			failed[row.Key] = true
		}
	}
	return nil
}

// send returns a result for each row of the wave.
func (p *pass) send(ctx context.Context, rows []rules.Row, wave []int, databaseNow func() time.Time) []sinks.Result {
	results := make([]sinks.Result, len(wave))
	messages := make([]sinks.Message, 0, len(wave))
	places := make([]int, 0, len(wave))
	broken := map[string]bool{}
	for n, i := range wave {
		row := &rows[i]
		if p.unmarked[row.Lane][row.Seq] == row.ID {
			results[n].Outcome = sinks.Confirmed
		} else if row.HasKey && broken[row.Key] {
			continue
		} else if message, err := messageOf(row); err != nil {
			results[n] = sinks.Result{Outcome: sinks.Invalid, Err: err}
			broken[row.Key] = broken[row.Key] || row.HasKey
		} else {
			messages, places = append(messages, message), append(places, n)
		}
	}
	if len(messages) == 0 {
		return results
	}

	p.sends += len(messages)
	published := p.config.Sink.Publish(ctx, messages)
	now := databaseNow()
	var counts [sinks.PushedBack + 1]int
	for m, n := range places {
		if len(published) == len(messages) && published[m].Outcome >= 0 && int(published[m].Outcome) < len(counts) {
			results[n] = published[m]
		} else {
			results[n].Err = fmt.Errorf("the sink gave %d results for %d messages, or an undefined outcome", len(published), len(messages))
		}
		counts[results[n].Outcome]++
		if row := &rows[wave[n]]; results[n].Outcome == sinks.Confirmed && row.Replays == 0 {
			p.metrics.Latency.Observe(max(0, min(now.Sub(row.CreatedAt), now.Sub(row.DueAt))).Seconds())
		}
	}
	for outcome, n := range counts {
		if n > 0 {
			p.metrics.Outcomes.WithLabelValues(sinks.Outcome(outcome).String()).Add(float64(n))
		}
	}
	return results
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
			p.unmarked[row.Lane] = unmarked{row.Seq: row.ID}
		default:
			p.unmarked[row.Lane][row.Seq] = row.ID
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
