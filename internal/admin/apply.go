package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// chunkRows is the most rows that one transaction changes under a lane's lock.
const chunkRows = 1000

// Result is what an action did. It counts what was committed, also beside an error.
type Result struct {
	Changed int64 `json:"changed"`
	// Skipped counts the messages that had moved on since the preview.
	Skipped int64 `json:"skipped"`
	// Left says what has become of them, if they are still in the outbox.
	Left []outboxdb.Fate `json:"left,omitempty"`
}

// Options adjusts Apply.
type Options struct {
	// Rate is the most messages a second that a replay sends. It has no default.
	Rate int
	// Progress, if set, is called after each step.
	Progress func(Result)
}

// Apply carries out a plan in short transactions, beside running relays. Each
// holds one lane's lock, and so waits for a claim in flight. It leaves alone the
// messages that have moved on, or that someone has acted on, since the preview.
func (a *Admin) Apply(ctx context.Context, p *Plan, by outboxdb.Operator, options Options) (Result, error) {
	w := &work{Admin: a, plan: p, options: options}
	err := w.run(ctx, outboxdb.Selection{Filter: p.filter}, by)
	return w.result, err
}

// ApplyOnce is Apply for a plan in one destination, whose action can then be followed
// with Outcome. It returns the action's id, also beside an error once there is a record.
// A repeat, from any process, changes nothing and gets the id of the first.
func (a *Admin) ApplyOnce(ctx context.Context, p *Plan, by outboxdb.Operator, identity outboxdb.Identity) (action int64, _ Result, _ error) {
	destination := p.filter.Destination
	selection := outboxdb.Selection{Filter: p.filter, Identity: identity, Total: p.Total}
	for _, t := range p.targets[destination][:min(len(p.targets[destination]), outboxdb.MostFollowed)] {
		selection.Followed = append(selection.Followed, t.ID)
	}
	w := &work{Admin: a, plan: p}
	err := w.run(ctx, selection, by)
	if errors.Is(err, outboxdb.ErrRepeat) {
		action, err = a.ActionWith(ctx, p.Verb, destination, identity)
	} else if w.repair != nil {
		action = w.repair.Action()
	}
	return action, w.result, err
}

// Destinations returns those that have messages in the plan, in order.
func (p *Plan) Destinations() []string { return slices.Sorted(maps.Keys(p.targets)) }

// work is a plan being carried out.
type work struct {
	*Admin
	plan    *Plan
	options Options
	result  Result
	// These are of the destination whose turn it is.
	repair  *outboxdb.Repair
	skipped []string // up to MostFollowed ids
}

func (w *work) run(ctx context.Context, selection outboxdb.Selection, by outboxdb.Operator) error {
	p := w.plan
	if err := by.Check(p.Verb); err != nil {
		return err
	}
	carryOut := w.change
	if p.Verb == outboxdb.Replay {
		carryOut = w.replay
		if err := w.checkReplay(ctx, p.Destinations(), w.options.Rate); err != nil {
			return err
		}
	}
	for _, destination := range p.Destinations() {
		w.repair, w.skipped = w.NewRepair(p.Verb, destination, selection, by), nil
		if err := carryOut(ctx, p.targets[destination]); err != nil {
			return err
		}
		if len(w.skipped) > 0 {
			fates, err := w.Fates(ctx, destination, w.skipped, p.At)
			if err != nil {
				return fmt.Errorf("cannot read what became of the messages that were left alone: %w", err)
			}
			w.result.Left = append(w.result.Left, fates...)
		}
	}
	return nil
}

// change takes targets in seq order.
func (w *work) change(ctx context.Context, targets []outboxdb.Target) error {
	var byLane [outboxdb.Lanes][]outboxdb.Target
	for _, t := range targets {
		byLane[t.Lane] = append(byLane[t.Lane], t)
	}
	for _, targets := range byLane {
		// Discarding a key's first row would let the next, also to be discarded, go out.
		if w.plan.Verb == outboxdb.Discard {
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
			w.result.Changed += int64(len(changed))
			w.result.Skipped += int64(len(chunk) - len(changed))
			for _, t := range chunk {
				if _, did := slices.BinarySearch(changed, t.Seq); !did && len(w.skipped) < outboxdb.MostFollowed {
					w.skipped = append(w.skipped, t.ID.String())
				}
			}
			if w.options.Progress != nil {
				w.options.Progress(w.result)
			}
		}
	}
	return nil
}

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
			return fmt.Errorf("the broker refused %s, now dead; `%s` says why",
				term.Plural(dead, "replayed message"), Command(w.Outbox, "list --status dead"))
		case waiting == 0:
			return nil
		case waiting < least:
			least, moved = waiting, time.Now()
		case time.Since(moved) > w.patience:
			return fmt.Errorf("%s did not leave within %s, and will go when the relays can send; `%s` says why",
				term.Plural(waiting, "replayed message"), term.Duration(w.patience), Command(w.Outbox, "status"))
		}
	}
}
