// Package engine moves one destination's rows from an outbox to a sink.
//
// The dispatcher polls for lanes that have work, and starts a worker for each
// group of them. A worker claims its lanes, publishes their rows and marks
// them, in one transaction. The doorbell wakes a dispatcher that sleeps, and
// the background jobs do what no claim would come to.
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
	e.dispatcher = newDispatcher(config, db, e.monitor, e.bell)
	return e
}

// lifetimes are the stages of a shutdown, in the order that they end.
type lifetimes struct {
	accepting, publishing, marking context.Context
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
	// What is in flight outlives ctx. Publishing gives up first, to leave time
	// for marking what the broker did confirm.
	returned, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	outlive := func(tenths int) context.Context {
		stage, end := context.WithCancel(returned)
		context.AfterFunc(ctx, func() {
			_ = wait.For(stage, e.config.ShutdownTimeout*time.Duration(tenths)/10)
			end()
		})
		return stage
	}
	life := lifetimes{accepting: ctx, publishing: outlive(6), marking: outlive(9)}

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
	case <-outlive(10).Done():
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
