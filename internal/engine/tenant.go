package engine

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// arrivalTime is how long a visit can keep the next one waiting.
const arrivalTime = 2 * time.Second

// Tenancy is what a daemon gives each of its engines.
type Tenancy struct {
	DB    *outboxdb.DB
	Shard string // its server's name, if it has one
	Share *Share
	Log   *slog.Logger
	// Register is run as a job of the first visit, and again now and then. If it reports false, that is soon.
	Register func(context.Context) (bool, error)
	// Listening reports whether the daemon listens in the outbox's database.
	Listening func() bool
	// Slept is called after each visit, when it is the daemon's part to notice new rows.
	Slept func()
}

// Tenant is an engine that runs only while it has work. In between it has no
// goroutine, connection or buffer, and the daemon wakes it.
type Tenant struct {
	*Engine
	Tenancy
	ctx     context.Context
	visitor *visitor
	hurry   signal // out of the lobby
	changed atomic.Bool

	mu            sync.Mutex
	queued, awake bool            // a visit has a goroutine; and has begun
	seen          *outboxdb.Stamp // by the last visit
	alarm         *time.Timer
	visits        sync.WaitGroup
}

// NewTenant returns one that sleeps, and that works until the context ends once it is woken.
func NewTenant(ctx context.Context, tenancy Tenancy) *Tenant {
	config := tenancy.Share.config
	config.Logger, config.shard = tenancy.Log, tenancy.Shard
	t := &Tenant{Engine: assemble(config, tenancy.DB.Queue(config.Destination), nil), Tenancy: tenancy, ctx: ctx, hurry: newSignal()}
	t.monitor.broker, t.listening = tenancy.Share.monitor, tenancy.Listening
	t.visitor = newVisitor(t.Engine, tenancy.Share, tenancy.Register)
	t.alarm = time.AfterFunc(longestSleep, func() { t.call(false) })
	return t
}

// Wake says that the outbox has changed. Unless that is urgent, the visit waits for those before it.
func (t *Tenant) Wake(urgent bool) {
	t.changed.Store(true)
	t.call(urgent)
}

func (t *Tenant) call(urgent bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if urgent {
		t.hurry.raise()
	}
	t.bell.wake.raise()
	if !t.queued && t.ctx.Err() == nil {
		t.queued = true
		t.visits.Go(t.visit)
	}
}

// Asleep reports whether it is, and the stamp that it has dealt with, which is nil before its first visit.
func (t *Tenant) Asleep() (asleep bool, seen *outboxdb.Stamp) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !t.awake, t.seen
}

// Wait returns once the context has ended and so has the last visit.
func (t *Tenant) Wait() {
	<-t.ctx.Done()
	t.mu.Lock() // from here on, call starts no visit
	t.alarm.Stop()
	t.mu.Unlock()
	t.visits.Wait()
	t.dispatcher.template.holder.close()
	t.monitor.stop()
}

func (t *Tenant) visit() {
	t.visitor.makeRoom = t.arrive()
	defer t.visitor.makeRoom()
	life, end := newLifetimes(t.ctx, t.config.ShutdownTimeout)
	defer end()
	t.Share.awake.Add(1)
	defer t.Share.awake.Add(-1)
	for next := (alarm{}); t.goesOn(next); {
		next = t.visitor.visit(life, &t.changed)
	}
	t.Slept()
}

// arrive waits until the visit may begin. Thousands at once would only take each other's
// connections and plans, until all ran out of time.
func (t *Tenant) arrive() (makeRoom func()) {
	var held []places
	select {
	case t.Share.lobby <- struct{}{}:
		held = append(held, t.Share.lobby)
	case <-t.hurry:
	case <-t.ctx.Done():
	}
	if t.Share.arrivals.take(t.ctx) {
		held = append(held, t.Share.arrivals)
	}
	makeRoom = sync.OnceFunc(func() {
		for _, p := range held {
			p.give()
		}
	})
	time.AfterFunc(arrivalTime, makeRoom)
	return makeRoom
}

// goesOn reports whether it was woken meanwhile, and otherwise goes to sleep.
func (t *Tenant) goesOn(next alarm) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hurry.clear()
	if t.awake = len(t.bell.wake) > 0 && t.ctx.Err() == nil; t.awake {
		return true
	}
	if t.queued, t.seen = false, new(t.visitor.seen); t.ctx.Err() == nil {
		t.alarm.Stop()
		t.alarm = time.AfterFunc(next.in, func() { t.call(next.urgent) })
	}
	return false
}
