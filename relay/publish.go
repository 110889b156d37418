package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// A pass starts no new wave after passTime, so that progress is saved often
// even on a hot key, nor after sharedPassTime once one of its lanes is done and
// only waits for the others.
const (
	passTime       = 100 * time.Millisecond
	sharedPassTime = 5 * time.Millisecond
)

// publish sends waves until the batch is done, time is up or the sink fails.
func (p *pass) publish(ctx context.Context, batch *rules.Batch, lanes uint32, databaseNow func() time.Time) error {
	start := time.Now()
	for p.life.accepting.Err() == nil {
		wave := batch.Wave()
		if len(wave) == 0 {
			break
		}
		if err := ctx.Err(); err != nil {
			results := []sinks.Result{{Err: fmt.Errorf("reading the batch left no time: %w", err)}}
			if len(batch.Rows) == 1 && errors.Is(err, context.DeadlineExceeded) && !p.config.AtMostOnce {
				pushBackIfLarge(&batch.Rows[0], &results[0])
				batch.Record(wave, results)
			}
			return results[0].Err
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
		if p.unmarked[row.Lane][row.Seq] == sendingOf(row) {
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
			p.metrics.Latency.Observe(max(0, now.Sub(sendableAt(row))).Seconds())
		}
	}
	for outcome, n := range counts {
		if n > 0 {
			p.metrics.Outcomes.WithLabelValues(sinks.Outcome(outcome).String()).Add(float64(n))
		}
	}
	return results
}
