package admin

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

func (a *Admin) checkReplay(ctx context.Context, destinations []string, rate int) error {
	if rate < 1 && len(destinations) > 0 {
		return outboxdb.Invalid("a rate of %d is not possible: expected at least 1 message a second", rate)
	}
	for _, destination := range destinations {
		if paused, err := a.Paused(ctx, destination); err != nil {
			return err
		} else if paused != nil {
			return outboxdb.Invalid("the destination %q is paused, so nothing would be sent: resume it first", destination)
		}
	}
	return nil
}

// replay hands the relays half a second's worth at a time. Waiting for each
// chunk to leave keeps the rate capped after an outage too, and keeps live
// messages from queueing behind more than one chunk.
func (w *work) replay(ctx context.Context, targets []outboxdb.Target) error {
	var next time.Time
	for chunk := range slices.Chunk(targets, min(max(1, w.options.Rate/2), chunkRows)) {
		if err := wait.For(ctx, time.Until(next)); err != nil {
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

func (w *work) awaitSent(ctx context.Context, chunk []outboxdb.Target) error {
	least, moved := len(chunk), time.Now()
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		if err := wait.For(ctx, pause); err != nil {
			return err
		}
		waiting, dead, err := w.repair.Unsent(ctx, chunk)
		switch {
		case err != nil:
			return err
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
