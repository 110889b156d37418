package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// A worker starts no new wave after claimTime, so that progress is saved often
// even on a hot key, nor after sharedClaimTime once one of its lanes is done and
// only waits for the others.
const (
	claimTime       = 100 * time.Millisecond
	sharedClaimTime = 5 * time.Millisecond
)

// publish sends waves until the batch is done, time is up or the sink fails.
func (w *worker) publish(ctx context.Context, batch *rules.Batch, lanes uint32, databaseNow func() time.Time) error {
	start := time.Now()
	for w.life.accepting.Err() == nil {
		wave := batch.Wave()
		if len(wave) == 0 {
			break
		}
		if err := ctx.Err(); err != nil {
			results := []sinks.Result{{Err: fmt.Errorf("reading the batch left no time: %w", err)}}
			if len(batch.Rows) == 1 && errors.Is(err, context.DeadlineExceeded) && !w.policy.AtMostOnce {
				pushBackIfLarge(&batch.Rows[0], &results[0])
				batch.Record(wave, results)
			}
			return results[0].Err
		}
		if w.policy.AtMostOnce {
			if err := w.spend(ctx, batch.Rows, wave); err != nil {
				return err
			}
		}
		results := w.send(ctx, batch.Rows, wave, databaseNow)
		if len(wave) == 1 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			pushBackIfLarge(&batch.Rows[wave[0]], &results[0])
		}
		batch.Record(wave, results)
		if err := sinkFailure(batch, wave, results); err != nil {
			return err
		}
		if spent := time.Since(start); spent > claimTime || (spent > sharedClaimTime && batch.Unfinished() != lanes) {
			break
		}
	}
	return nil
}

// spend uses up the only try of a wave's rows.
func (w *worker) spend(ctx context.Context, rows []rules.Row, wave []int) error {
	var spending []*rules.Row
	for _, i := range wave {
		rows[i].AtMostOnce = true
		spending = append(spending, &rows[i])
	}
	if err := w.db.Spend(ctx, spending); err != nil {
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
func (w *worker) send(ctx context.Context, rows []rules.Row, wave []int, databaseNow func() time.Time) []sinks.Result {
	results := make([]sinks.Result, len(wave))
	messages := make([]sinks.Message, 0, len(wave))
	places := make([]int, 0, len(wave))
	broken := map[string]bool{}
	for n, i := range wave {
		row := &rows[i]
		if w.unmarked[row.Lane][row.Seq] == sendingOf(row) {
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

	w.sends += len(messages)
	published := w.sink.Publish(ctx, messages)
	now := databaseNow()
	w.monitor.update(func(s *State) {
		for m, n := range places {
			if len(published) == len(messages) && published[m].Outcome >= 0 && int(published[m].Outcome) < len(s.Publishes) {
				results[n] = published[m]
			} else {
				results[n].Err = fmt.Errorf("the sink gave %d results for %d messages, or an undefined outcome", len(published), len(messages))
			}
			s.Publishes[results[n].Outcome]++
			if row := &rows[wave[n]]; results[n].Outcome == sinks.Confirmed && row.Replays == 0 {
				s.Latency.Observe(max(0, now.Sub(sendableAt(row))).Seconds())
			}
		}
	})
	return results
}
