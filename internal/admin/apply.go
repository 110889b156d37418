package admin

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// chunkRows is the most rows that one transaction changes under a lane's lock.
const chunkRows = 1000

// Result is what an action did. It counts what was committed, also beside an error.
type Result struct {
	Changed int64 `json:"changed"`
	// Skipped counts the messages that had moved on since the preview.
	Skipped int64 `json:"skipped"`
}

// Options adjusts Apply.
type Options struct {
	// Rate is the most messages a second that a replay sends. It has no default.
	Rate int
	// Progress, if set, is called after each step.
	Progress func(Result)
}

// Apply carries out a plan in short transactions, beside running relays. Each
// holds one lane's lock, and so waits for a claim in flight.
func (a *Admin) Apply(ctx context.Context, p *Plan, by outboxdb.Operator, options Options) (Result, error) {
	if err := by.Check(p.Verb); err != nil {
		return Result{}, err
	}
	destinations := slices.Sorted(maps.Keys(p.targets))
	w := &work{verb: p.Verb, options: options, patience: a.patience}
	carryOut := w.change
	if p.Verb == outboxdb.Replay {
		carryOut = w.replay
		if err := a.checkReplay(ctx, destinations, options.Rate); err != nil {
			return Result{}, err
		}
	}
	for _, destination := range destinations {
		var err error
		if w.repair, err = a.StartRepair(ctx, p.Verb, destination, p.filter, by); err != nil {
			return w.result, err
		}
		if err := carryOut(ctx, p.targets[destination]); err != nil {
			return w.result, err
		}
	}
	return w.result, nil
}

// work is a plan being carried out.
type work struct {
	verb     outboxdb.Verb
	options  Options
	patience time.Duration
	repair   *outboxdb.Repair // in the destination whose turn it is
	result   Result
}

// change takes targets in seq order.
func (w *work) change(ctx context.Context, targets []outboxdb.Target) error {
	var byLane [outboxdb.Lanes][]outboxdb.Target
	for _, t := range targets {
		byLane[t.Lane] = append(byLane[t.Lane], t)
	}
	for _, targets := range byLane {
		// Discarding a key's first row would let the next, also to be discarded, go out.
		if w.verb == outboxdb.Discard {
			slices.Reverse(targets)
		}
		for chunk := range slices.Chunk(targets, chunkRows) {
			if err := ctx.Err(); err != nil {
				return err
			}
			// An interrupt waits for the commit, so that the result is true.
			changed, err := w.repair.Change(context.WithoutCancel(ctx), chunk)
			if err != nil {
				return err
			}
			w.result.Changed += changed
			w.result.Skipped += int64(len(chunk)) - changed
			if w.options.Progress != nil {
				w.options.Progress(w.result)
			}
		}
	}
	return nil
}
