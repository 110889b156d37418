// Package receiver stores a broker's messages in the inbox, for workers that
// call inbox.take. It is the processor behind `relay receive`.
package receiver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/feed"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// Concurrency is how many calls of Process a source should make at once. They share a commit.
const Concurrency = 256

const (
	batchBytes = 4 << 20
	// retryPause follows a failure of the database, and checkInterval is how often an idle receiver looks for one.
	retryPause, checkInterval = 500 * time.Millisecond, 5 * time.Second
	// wakeInterval is the least time between two notifications.
	wakeInterval                   = 10 * time.Millisecond
	expiryInterval, rescueInterval = time.Minute, 10 * time.Minute
)

// Config describes a receiver.
type Config struct {
	DB inboxdb.Receiver
	// MaxWaiting is how many messages the consumer may have in the inbox.
	MaxWaiting int
	Log        *slog.Logger
}

// Receiver is an inbox.Processor whose effect is to store the message.
type Receiver struct {
	Config
	health
	requests chan request
	stored   chan struct{} // holds a token while workers have yet to be woken

	// Only the goroutine that stores uses these.
	room      int // how many more fit, by the last count
	countedAt time.Time
	countRest time.Duration
}

var _ feed.Receiver = (*Receiver)(nil)

// request is a call of Process.
type request struct {
	inboxdb.Arrival
	done chan error
}

// New does not connect.
func New(config Config) *Receiver {
	return &Receiver{Config: config, health: newHealth(config.Log), requests: make(chan request), stored: make(chan struct{}, 1)}
}

// InTurn implements feed.Receiver.
func (r *Receiver) InTurn(ctx context.Context, step func() error) error {
	return r.DB.InTurn(ctx, step)
}

// Process implements inbox.Processor.
func (r *Receiver) Process(ctx context.Context, m inbox.Message) error {
	call := request{arrival(m), make(chan error, 1)}
	for ctx.Err() == nil {
		select {
		case r.requests <- call:
			if <-call.done == nil {
				return nil
			}
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// Run implements inbox.Processor. It fails only when the schema is missing or too old.
func (r *Receiver) Run(ctx context.Context) error {
	for ctx.Err() == nil {
		err := r.DB.CheckSchema(ctx)
		if errors.Is(err, migrate.ErrOutdated) {
			return fmt.Errorf("inbox: %w", err)
		} else if err == nil {
			break
		}
		r.noteDatabase(ctx, err)
		_ = wait.For(ctx, retryPause)
	}
	var jobs sync.WaitGroup
	jobs.Go(func() { r.repeat(ctx, "wake the workers", r.wake) })
	jobs.Go(func() { r.repeat(ctx, "delete old claims", r.expire) })
	jobs.Go(func() { r.repeat(ctx, "look for messages that workers cannot find", r.rescue) })
	for ctx.Err() == nil {
		r.step(ctx)
	}
	jobs.Wait()
	return nil
}

// step stores one batch. While there is no room it takes none, so that the source stops reading.
func (r *Receiver) step(ctx context.Context) {
	err := r.count(ctx)
	if errors.Is(r.State().Database, errStarting) {
		r.noteDatabase(ctx, err)
	}
	if err == nil && r.room > 0 {
		if batch := r.gather(ctx); len(batch) > 0 {
			err = r.store(context.WithoutCancel(ctx), batch)
		}
	}
	r.noteDatabase(ctx, err)
	if err != nil {
		_ = wait.For(ctx, retryPause)
	}
}

// count renews the room when that is used up or old. A count reads every
// message, so it rests in proportion between two.
func (r *Receiver) count(ctx context.Context) error {
	if r.room > 0 && time.Since(r.countedAt) < max(checkInterval, r.countRest) {
		return nil
	}
	_ = wait.For(ctx, r.countRest-time.Since(r.countedAt))
	start := time.Now()
	n, err := r.DB.Count(ctx, r.MaxWaiting)
	if err != nil {
		return err
	}
	r.room, r.countedAt, r.countRest = r.MaxWaiting-n, time.Now(), min(max(20*time.Since(start), 100*time.Millisecond), 10*time.Second)
	r.noteFull(r.room == 0, r.MaxWaiting)
	return nil
}

// gather waits for one request, and adds those that are waiting too.
func (r *Receiver) gather(ctx context.Context) (batch []request) {
	select {
	case first := <-r.requests:
		batch = append(batch, first)
	case <-time.After(checkInterval):
		return nil
	case <-ctx.Done():
		return nil
	}
	for size := len(batch[0].Body); len(batch) < r.room && size < batchBytes; {
		select {
		case next := <-r.requests:
			batch, size = append(batch, next), size+len(next.Body)
		default:
			return batch
		}
	}
	return batch
}

// store answers each request. A message that the database refuses is found by
// halving the batch, and parked in a form that it takes.
func (r *Receiver) store(ctx context.Context, batch []request) error {
	arrivals := make([]inboxdb.Arrival, len(batch))
	for i, call := range batch {
		arrivals[i] = call.Arrival
	}
	outcomes, err := r.DB.Receive(ctx, arrivals)
	if half := len(batch) / 2; inboxdb.RefusedValue(err) && half > 0 {
		return errors.Join(r.store(ctx, batch[:half]), r.store(ctx, batch[half:]))
	} else if inboxdb.RefusedValue(err) {
		outcomes, err = r.DB.Receive(ctx, []inboxdb.Arrival{escaped(arrivals[0], err)})
	}
	for i, call := range batch {
		if err == nil {
			r.noteOutcome(call.Arrival, outcomes[i])
			if outcomes[i] != inboxdb.Duplicate {
				r.room--
			}
		}
		call.done <- err
	}
	select {
	case r.stored <- struct{}{}:
	default:
	}
	return err
}

// repeat runs a job, which returns how long to rest, until ctx ends.
func (r *Receiver) repeat(ctx context.Context, name string, job func(context.Context) (time.Duration, error)) {
	for ctx.Err() == nil {
		rest, err := job(ctx)
		if err != nil && ctx.Err() == nil {
			rest = checkInterval
			r.warn("cannot "+name+"; trying again", "error", err)
		}
		_ = wait.For(ctx, rest)
	}
}

func (r *Receiver) wake(ctx context.Context) (time.Duration, error) {
	select {
	case <-r.stored:
		return wakeInterval, r.DB.Wake(ctx)
	case <-ctx.Done():
		return 0, nil
	}
}

func (r *Receiver) expire(ctx context.Context) (time.Duration, error) {
	start := time.Now()
	more, err := r.DB.Expire(ctx)
	if more {
		return time.Since(start), err
	}
	return expiryInterval, err
}

func (r *Receiver) rescue(ctx context.Context) (time.Duration, error) {
	n, err := r.DB.Rescue(ctx)
	if n > 0 {
		r.Log.Debug("made messages known to the workers", "messages", n)
	}
	return rescueInterval, err
}
