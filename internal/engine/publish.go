package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// wave is rows of a batch that are published together.
type wave struct {
	rows    []int
	results []sinks.Result
	sent    []int // the places in rows of those that went to the sink

	published []sinks.Result
	answered  time.Time
}

// launch starts to publish some rows. Unless it fails, their wave comes back on confirms.
func (w *worker) launch(ctx context.Context, rows []int, confirms chan<- *wave) error {
	if err := ctx.Err(); err != nil {
		results := []sinks.Result{{Err: fmt.Errorf("reading the batch left no time: %w", err)}}
		if len(w.batch.Rows) == 1 && errors.Is(err, context.DeadlineExceeded) && !w.policy.AtMostOnce {
			pushBackIfLarge(&w.batch.Rows[0], &results[0])
			w.batch.Record(rows, results)
		}
		return fmt.Errorf("publish to the broker: %w", results[0].Err)
	}
	if w.policy.AtMostOnce {
		if err := w.spend(ctx, rows); err != nil {
			return err
		}
	}
	wave := &wave{rows: rows, results: make([]sinks.Result, len(rows))}
	messages := w.messagesOf(wave)
	w.sends += len(messages)
	go func() {
		if len(messages) > 0 && w.holder != nil {
			wave.published, wave.answered = w.commit(ctx, wave, messages), time.Now()
		} else if len(messages) > 0 {
			wave.published, wave.answered = w.sink.Publish(ctx, messages), time.Now()
		}
		confirms <- wave
	}()
	return nil
}

// spend uses up the only try of a wave's rows.
func (w *worker) spend(ctx context.Context, rows []int) error {
	var spending []*rules.Row
	for _, i := range rows {
		w.batch.Rows[i].AtMostOnce = true
		spending = append(spending, &w.batch.Rows[i])
	}
	if err := w.db.Spend(ctx, spending); err != nil {
		return fmt.Errorf("mark as unconfirmed first: %w", err)
	}
	return nil
}

// messagesOf returns what the sink has to send of a wave, and gives the other rows their results.
func (w *worker) messagesOf(wave *wave) []sinks.Message {
	messages := make([]sinks.Message, 0, len(wave.rows))
	wave.sent = make([]int, 0, len(wave.rows))
	broken := map[string]bool{}
	for n, i := range wave.rows {
		row := &w.batch.Rows[i]
		if w.unmarked[row.Lane][row.Seq] == sendingOf(row) {
			wave.results[n].Outcome = sinks.Confirmed
		} else if row.HasKey && broken[row.Key] {
			continue
		} else if message, err := messageOf(row); err != nil {
			wave.results[n] = sinks.Result{Outcome: sinks.Invalid, Err: err}
			broken[row.Key] = broken[row.Key] || row.HasKey
		} else {
			messages, wave.sent = append(messages, message), append(wave.sent, n)
		}
	}
	return messages
}

// land records a wave that has come back, and fails if the sink did.
func (w *worker) land(ctx context.Context, wave *wave) error {
	published, results := wave.published, wave.results
	answered := w.claim.Now.Add(wave.answered.Sub(w.start)) // by the database's clock
	w.monitor.update(func(s *State) {
		for m, n := range wave.sent {
			if len(published) == len(wave.sent) && published[m].Outcome >= 0 && int(published[m].Outcome) < len(s.Publishes) {
				results[n] = published[m]
			} else {
				results[n].Err = fmt.Errorf("the sink gave %d results for %d messages, or an undefined outcome", len(published), len(wave.sent))
			}
			s.Publishes[results[n].Outcome]++
			if row := &w.batch.Rows[wave.rows[n]]; results[n].Outcome == sinks.Confirmed && row.Replays == 0 {
				took := max(0, answered.Sub(sendableAt(row))).Seconds()
				s.Latency.Observe(took)
				s.Delays.Observe(took)
			}
		}
	})
	if len(wave.rows) == 1 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		pushBackIfLarge(&w.batch.Rows[wave.rows[0]], &results[0])
	}
	w.batch.Record(wave.rows, results)
	return sinkFailure(w.batch, wave.rows, results)
}

// pushBackIfLarge is for a row that used up the time all by itself. Left
// pending, it would come first again and stop its lane for ever.
func pushBackIfLarge(row *rules.Row, result *sinks.Result) {
	if size := len(row.Body) + len(row.RawHeaders) + len(row.RawProperties); result.Outcome == sinks.Unknown && size > smallestBatchBytes {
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
			return fmt.Errorf("publish to the broker: outcome unknown: %w", results[n].Err)
		case row.HasKey:
			failed[row.Key] = true
		}
	}
	return nil
}
