package admin

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/term"
)

func (a *Admin) checkReplay(ctx context.Context, destination string, rate int) error {
	if rate < 1 {
		return invalid("a rate of %d is not possible: expected at least 1 message a second", rate)
	}
	var paused *Action
	if err := a.transact(ctx, reading, func(b *pgx.Batch) { queuePause(b, destination, &paused) }); err != nil {
		return err
	}
	if paused != nil {
		return invalid("the destination %q is paused, so nothing would be sent: resume it first", destination)
	}
	return nil
}

// replay hands the relays half a second's worth at a time. Waiting for each
// chunk to leave keeps the rate capped after an outage too, and keeps live
// messages from queueing behind more than one chunk.
func (w *work) replay(ctx context.Context, targets []target) error {
	var next time.Time
	for chunk := range slices.Chunk(targets, min(max(1, w.options.Rate/2), chunkRows)) {
		if err := sleep(ctx, time.Until(next)); err != nil {
			return err
		}
		next = time.Now().Add(time.Duration(len(chunk)) * time.Second / time.Duration(w.options.Rate))
		if err := w.change(ctx, chunk); err != nil {
			return err
		}
		if err := w.awaitSent(ctx, chunk); err != nil {
			return err
		}
	}
	return nil
}

const unsentSQL = `
	SELECT count(*) FILTER (WHERE status IN ('pending', 'retrying', 'held')), count(*) FILTER (WHERE status = 'dead')
	FROM outbox.messages WHERE id = ANY (@ids::uuid[]) AND destination || '' = @destination`

func (w *work) awaitSent(ctx context.Context, chunk []target) error {
	args := w.args(chunk)
	least, moved := len(chunk), time.Now()
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		if err := sleep(ctx, pause); err != nil {
			return err
		}
		var waiting, dead int
		if err := w.transact(ctx, reading, func(b *pgx.Batch) { oneRow(b.Queue(unsentSQL, args), &waiting, &dead) }); err != nil {
			return err
		}
		switch {
		case dead > 0:
			return fmt.Errorf("the broker refused %s, now dead; `relay list --status dead` says why", term.Plural(dead, "replayed message"))
		case waiting == 0:
			return nil
		case waiting < least:
			least, moved = waiting, time.Now()
		case time.Since(moved) > w.patience:
			return fmt.Errorf("%s did not leave within %s, and will go when the relays can send; `relay status` says why",
				term.Plural(waiting, "replayed message"), term.Duration(w.patience))
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
