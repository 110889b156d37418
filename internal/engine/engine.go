// Package engine moves one destination's rows from an outbox to a sink.
//
// The dispatcher polls for lanes that have work, and starts a worker for each
// group of them. A worker claims its lanes, publishes their rows and marks
// them, in one transaction. The doorbell wakes a dispatcher that sleeps, and
// the background jobs do what no claim would come to.
//
// A Tenant is the same engine for a daemon with many outboxes, which runs it only while it has work.
package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// ErrUsed is what Run returns when it is not the first call.
var ErrUsed = errors.New("relay: Run was already called, or Close")

// Engine serves one destination with one sink.
type Engine struct {
	config     Config
	db         database
	closeDB    func()
	monitor    *monitor
	bell       *doorbell
	dispatcher *dispatcher
	backlog    backlogCache
	listening  func() bool

	wasBegun atomic.Bool
	closed   context.Context // ended by Close
	close    context.CancelFunc
	stopped  chan struct{}
}

// New checks the configuration. It does not connect.
func New(config Config) (*Engine, error) {
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}
	if err := config.listenAddress().Validate(); err != nil && config.ListenDatabaseURL != config.DatabaseURL {
		return nil, fmt.Errorf("relay: Config.ListenDatabaseURL: %w", err)
	}
	// Beside the workers: one connection to poll, and two for background jobs and scrapes.
	conns := config.Workers + 3
	if config.AtMostOnce {
		conns += config.Workers // each marks rows while its claim is open
	}
	pool, err := outboxdb.Address{URL: config.DatabaseURL, BeforeConnect: config.BeforeConnect}.Pool(config.Schema, config.Destination, conns)
	if err != nil {
		return nil, fmt.Errorf("relay: Config.DatabaseURL: %w", err)
	}
	return assemble(config, outboxdb.New(pool, config.Schema).Queue(config.Destination), pool.Close), nil
}

func assemble(config Config, db database, closeDB func()) *Engine {
	e := &Engine{config: config, db: db, closeDB: closeDB, stopped: make(chan struct{})}
	e.closed, e.close = context.WithCancel(context.Background())
	e.monitor = newMonitor(config.Logger.With("destination", config.Destination))
	e.bell = &doorbell{db: db, schema: config.Schema, address: config.listenAddress(), limit: config.ClaimTimeout, monitor: e.monitor, wake: newSignal(), arm: newSignal()}
	e.dispatcher, e.listening = newDispatcher(config, db, e.monitor, e.bell), e.bell.listening.Load
	return e
}

// lifetimes are the stages of a shutdown, in the order that they end.
type lifetimes struct {
	accepting, publishing, marking, waiting context.Context
}

// newLifetimes lets what is in flight outlive ctx. Publishing gives up first, to
// leave time for marking what the broker did confirm.
func newLifetimes(ctx context.Context, timeout time.Duration) (life lifetimes, end func()) {
	var stages [3]context.Context
	var ends [3]context.CancelFunc
	returned, endAll := context.WithCancel(context.WithoutCancel(ctx))
	for i := range stages {
		stages[i], ends[i] = context.WithCancel(returned)
	}
	forget := context.AfterFunc(ctx, func() {
		if errors.Is(context.Cause(ctx), ErrLetGo) {
			timeout = min(timeout, letGoTimeout)
		}
		for i, stage := range []time.Duration{timeout * 6 / 10, timeout * 3 / 10, timeout / 10} {
			_ = wait.For(returned, stage)
			ends[i]()
		}
	})
	return lifetimes{ctx, stages[0], stages[1], stages[2]}, func() { forget(); endAll() }
}

// Run relays until the context ends or Close is called. It can be called once.
func (e *Engine) Run(ctx context.Context) error {
	if e.wasBegun.Swap(true) {
		return ErrUsed
	}
	defer close(e.stopped)
	defer e.monitor.stop()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.closed, cancel)()
	life, end := newLifetimes(ctx, e.config.ShutdownTimeout)
	defer end()

	result, finished := make(chan error, 1), make(chan struct{})
	go func() {
		var background sync.WaitGroup
		result <- e.dispatcher.run(life, sync.OnceFunc(func() { e.startJobs(ctx, &background) }))
		cancel()
		background.Wait()
		e.closeDB()
		close(finished)
	}()
	select {
	case <-finished:
	case <-life.waiting.Done():
		e.monitor.log.Warn("stopping without waiting any longer; unmarked messages will be sent again")
	}
	if len(result) == 0 {
		return nil
	}
	return <-result
}

// Close ends Run and waits for it, or frees an engine that never ran.
func (e *Engine) Close() {
	e.close()
	if !e.wasBegun.Swap(true) {
		e.monitor.stop()
		e.closeDB()
		close(e.stopped)
	}
	<-e.stopped
}

// Ready returns nil while messages can flow, and otherwise says what is in their way.
func (e *Engine) Ready() error { return e.monitor.ready() }

// Live returns an error when some step has run far past its own deadline.
func (e *Engine) Live() error { return e.monitor.live() }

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
