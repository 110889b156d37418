package relay

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/store"
)

const (
	choreRows    = 1000 // rows or keys in one statement
	choreTimeout = time.Minute
	// strandedRows is how many held rows of a key the sweep frees. Passes free the rest.
	strandedRows = 8
	// laneWait is how long the sweep waits for a lane before it leaves it for next time.
	laneWait = 2 * time.Second
)

func (r *Relay) startChores(ctx context.Context, group *sync.WaitGroup) {
	repeat := func(name part, wake signal, chore func(context.Context) (time.Duration, error)) {
		group.Go(func() { r.repeat(ctx, name, wake, chore) })
	}
	repeat("scheduling", r.newRows, r.promoteDue)
	repeat("sweep", nil, r.sweeper())
	repeat("watch for frozen relays", nil, r.endOverdue)
	if r.config.Retention != RetainForever {
		repeat("retention", nil, r.purger())
	}
	if !r.config.PollOnly {
		group.Go(func() { r.bell.run(ctx) })
	}
}

// repeat runs a chore again after the wait that it asks for, or when woken.
func (r *Relay) repeat(ctx context.Context, name part, wake signal, chore func(context.Context) (time.Duration, error)) {
	for {
		start := time.Now()
		limited, cancel := context.WithTimeout(ctx, choreTimeout)
		wait, err := chore(limited)
		cancel()
		if err != nil {
			wait = r.config.PollInterval
			if ctx.Err() == nil && r.health.mayLog(name) {
				r.log.Warn(string(name)+" failed; trying again", "error", err)
			}
		}
		// Steady traffic raises wake all the time, so rest first.
		rest := min(wait, max(awakePoll, 10*time.Since(start)))
		if !sleep(ctx, rest) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-time.After(wait - rest):
		}
	}
}

func (r *Relay) promoteDue(ctx context.Context) (time.Duration, error) {
	wait, err := r.store.NextDue(ctx)
	if err != nil || wait > 0 {
		return max(shortestPoll, min(wait, r.config.PollInterval)), err
	}
	// A relay that freezes here keeps the others from this chore, as a claim would.
	ctx, cancel := context.WithTimeout(ctx, r.config.ClaimTimeout*8/10)
	defer cancel()
	n, err := r.store.Promote(ctx, choreRows)
	if n == 0 {
		return awakePoll, err // another relay is at it
	}
	r.wake.raise()
	return 0, err
}

// purger deletes old final rows a batch at a time, and rests after each for as
// long as it took.
func (r *Relay) purger() func(context.Context) (time.Duration, error) {
	var cursor store.PurgeCursor
	age := max(0, r.config.Retention)
	return func(ctx context.Context) (time.Duration, error) {
		start := time.Now()
		n, err := r.store.Purge(ctx, &cursor, age, choreRows)
		if err != nil {
			return 0, err
		}
		r.metrics.Purged.Add(float64(n))
		if n == choreRows {
			return time.Since(start), nil
		}
		cursor = store.PurgeCursor{}
		return max(min(age/2, 30*time.Second), r.config.PollInterval, 20*time.Since(start)), nil
	}
}

func (r *Relay) endOverdue(ctx context.Context) (time.Duration, error) {
	n, err := r.store.EndOverdue(ctx)
	if n > 0 {
		r.log.Warn("ended the database connections of a frozen relay", "count", n)
	}
	return r.config.ClaimTimeout / 10, err
}

// sweeper finds the rows that no pass would come to, which changes made by hand
// leave behind. It takes a page of held keys each time, and rests so that it
// uses at most a fiftieth of the time.
func (r *Relay) sweeper() func(context.Context) (time.Duration, error) {
	after := store.BeforeAllKeys
	return func(ctx context.Context) (time.Duration, error) {
		interval := min(2*r.config.PollInterval, 5*time.Second)
		start := time.Now()
		reopen := map[int][]rules.Release{}
		if after == store.BeforeAllKeys {
			if err := r.findBelowFloors(ctx, reopen); err != nil {
				return 0, err
			}
		}
		keys, stuck, err := r.store.HeldKeys(ctx, after, choreRows)
		if err != nil {
			return 0, err
		}
		rest := min(50*time.Since(start), 10*time.Minute)
		// During an outage, each sweep would free more of a key that is already moving.
		if r.health.working(partBroker) {
			for _, key := range keys {
				if r.policy.Stranded(stuck[key]) {
					reopen[key.Lane] = append(reopen[key.Lane], rules.Release{Key: key, Rows: strandedRows})
				}
			}
		}
		after = store.BeforeAllKeys
		if len(keys) == choreRows {
			after, interval = keys[len(keys)-1], 0
		}
		return max(interval, rest), r.reopen(ctx, reopen)
	}
}

func (r *Relay) findBelowFloors(ctx context.Context, reopen map[int][]rules.Release) error {
	floors := r.floors.Load()
	survey, err := r.store.Survey(ctx, store.Look{Floors: store.ZeroFloors()})
	if err != nil {
		return err
	}
	for i, lane := range survey.Lanes {
		if lane.Head != 0 && lane.Head < floors[i].Seq && lane.Floor.Generation == floors[i].Generation {
			reopen[i] = nil
		}
	}
	return nil
}

func (r *Relay) reopen(ctx context.Context, lanes map[int][]rules.Release) error {
	var failures []error
	for _, lane := range slices.Sorted(maps.Keys(lanes)) {
		limited, cancel := context.WithTimeout(ctx, laneWait)
		failures = append(failures, r.store.Reopen(limited, lane, lanes[lane]))
		cancel()
		r.wake.raise()
	}
	return errors.Join(failures...)
}
