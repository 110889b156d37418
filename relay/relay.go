// Package relay moves committed rows from outbox.messages to a broker: each at
// least once, and each key's in order. Any number of relays can serve one
// destination at once, inside a service or as the relay command.
package relay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/outboxrelay/outbox-relay/internal/metrics"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/store"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// Relay serves one destination with one sink.
type Relay struct {
	config  Config
	policy  rules.Policy
	log     *slog.Logger
	store   database
	metrics *metrics.Relay
	health  *health
	bell    *doorbell

	wake     signal // there may be work to claim
	newRows  signal // the sequence has moved
	floors   atomic.Pointer[[store.Lanes]store.Floor]
	largeRow *semaphore.Weighted
	wasBegun atomic.Bool
}

// New checks the configuration. It does not connect.
func New(config Config) (*Relay, error) {
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}
	// Beside the workers: one connection to survey, and two for chores and scrapes.
	conns := config.Workers + 3
	if config.AtMostOnce {
		conns += config.Workers // each marks rows while its claim is open
	}
	db, err := store.Open(store.Address{URL: config.DatabaseURL, BeforeConnect: config.BeforeConnect}, config.Destination, conns)
	if err != nil {
		return nil, fmt.Errorf("relay: Config.DatabaseURL: %w", err)
	}
	r := assemble(config, db)
	if err := r.bell.address.Validate(); err != nil {
		db.Close()
		return nil, fmt.Errorf("relay: Config.ListenDatabaseURL: %w", err)
	}
	if config.Metrics != nil {
		if err := config.Metrics.Register(r.metrics); err != nil {
			db.Close()
			return nil, fmt.Errorf("relay: Config.Metrics: %w", err)
		}
	}
	return r, nil
}

func assemble(config Config, db database) *Relay {
	pipeliner, ok := config.Sink.(sinks.Pipeliner)
	r := &Relay{
		config: config,
		policy: rules.Policy{
			MaxAttempts: config.MaxAttempts, RetryMin: config.RetryMin, RetryMax: config.RetryMax,
			SkipDead: config.SkipDead, AtMostOnce: config.AtMostOnce, Random: rand.Float64,
			// In a pipeline, one failure would use up the only try of the rows behind it.
			Pipeline: ok && pipeliner.PipelinesKeys() && !config.AtMostOnce,
		},
		log:      config.Logger.With("destination", config.Destination),
		store:    db,
		wake:     newSignal(),
		newRows:  newSignal(),
		largeRow: semaphore.NewWeighted(1),
	}
	r.floors.Store(new(store.ZeroFloors()))
	r.health = newHealth(r.log)
	r.metrics = metrics.New(config.Destination, func(ctx context.Context) (store.Backlog, error) {
		return db.Backlog(ctx, *r.floors.Load())
	})
	r.bell = newDoorbell(r, store.Address{URL: config.ListenDatabaseURL, BeforeConnect: config.BeforeListen})
	return r
}

// Run relays until the context ends, then finishes and marks what is in flight
// and returns nil. It waits for a database or broker that is down, for ever.
// Only a missing or too old schema makes it fail. A Relay runs once.
func (r *Relay) Run(ctx context.Context) error {
	if r.wasBegun.Swap(true) {
		return errors.New("relay: Run was already called")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// What is in flight outlives ctx. Publishing gives up first, to leave time
	// for marking what the broker did confirm.
	timeout := r.config.ShutdownTimeout
	publishing, stopPublishing := outlive(ctx, timeout*6/10)
	defer stopPublishing()
	marking, stopMarking := outlive(ctx, timeout*9/10)
	defer stopMarking()
	closing, stopClosing := outlive(ctx, timeout)
	defer stopClosing()

	var err error
	dispatched, closed := make(chan struct{}), make(chan struct{})
	go func() {
		var chores sync.WaitGroup
		d := newDispatcher(r, lifetimes{accepting: ctx, publishing: publishing, marking: marking})
		err = d.run(sync.OnceFunc(func() { r.startChores(ctx, &chores) }))
		close(dispatched)
		cancel()
		chores.Wait()
		r.store.Close()
		close(closed)
	}()
	select {
	case <-closed:
	case <-closing.Done():
		r.log.Warn("stopping without waiting any longer; unmarked messages will be sent again")
	}
	r.health.stop()
	if r.config.Metrics != nil {
		r.config.Metrics.Unregister(r.metrics)
	}
	select {
	case <-dispatched:
		return err
	default:
		return nil
	}
}

// Ready returns nil while messages can flow, idle or not, and otherwise says
// what is in their way.
func (r *Relay) Ready() error { return r.health.ready() }

// Live returns an error only when a restart would help: some step has run far
// past its own deadline. An outage of the database or broker does not count.
func (r *Relay) Live() error { return r.health.live() }

// outlive returns a context that ends a while after its parent.
func outlive(parent context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	go func() {
		select {
		case <-parent.Done():
			sleep(ctx, grace)
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

// sleep reports whether the context is still alive afterwards.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// signal wakes one waiter, and remembers at most one call that came early.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

func (s signal) clear() {
	select {
	case <-s:
	default:
	}
}
