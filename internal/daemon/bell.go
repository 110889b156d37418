package daemon

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

const (
	listenTimeout   = 15 * time.Second
	cannotListenFor = 5 * time.Minute
	longestPing     = 5 * time.Second
	// mostWatched bounds a bell's advisory locks, since each takes a place in the server's lock table.
	// The outboxes beyond that, which are the quietest, are left to the looks.
	mostWatched = 500
)

// bell is the doorbell of all the outboxes in a database, on one connection. As in
// the engine's, writers notify only while a relay holds their outbox's lock.
type bell struct {
	stop      context.CancelFunc
	listening atomic.Bool
	kick      chan struct{}

	mu      sync.Mutex
	waiting map[*tenant]bool // for tend, and whether to check its stamp whatever becomes of the lock

	// The rest belongs to run.
	listener *outboxdb.Listener
	watched  map[string]*watch // by channel
}

type watch struct {
	*tenant
	holder outboxdb.Holder // or empty, if the lock has not been tried since it was let go
}

func (d *database) listening() bool {
	b := d.bell.Load()
	return b != nil && b.listening.Load()
}

func (d *database) wantsBell() bool { return len(d.currentTenants()) > 0 && d.trouble.get() == nil }

func (d *database) startBell(ended func()) {
	ctx, stop := context.WithCancel(d.ctx)
	b := &bell{stop: stop, kick: make(chan struct{}, 1), waiting: map[*tenant]bool{}, watched: map[string]*watch{}}
	end := func() { stop(); d.bell.Store(nil); ended() }
	d.bell.Store(b)
	if !d.start(func() {
		defer end()
		switch err := b.run(ctx, d); {
		case ctx.Err() != nil:
		case !errors.Is(err, outboxdb.ErrCannotListen) || d.server.hasListened.Load():
			d.deaf.note(d.log, "listening for new rows", err)
		case d.server.deafUntil.Swap(new(time.Now().Add(cannotListenFor))) == nil:
			d.server.log.Info("polling only", "interval", d.server.daemon.tick, "reason", err)
		}
	}) {
		end()
	}
}

// attend asks the bell to see to a tenant that has gone to sleep, or is gone.
func (b *bell) attend(t *tenant, check bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiting[t] = b.waiting[t] || check
	b.raise()
}

func (b *bell) raise() {
	select {
	case b.kick <- struct{}{}:
	default:
	}
}

// nextWaiting takes one at a time, so that rings are heard in between.
func (b *bell) nextWaiting() (_ *tenant, check bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for t, check := range b.waiting {
		if delete(b.waiting, t); len(b.waiting) > 0 {
			b.raise()
		}
		return t, check
	}
	return nil, false
}

func (b *bell) run(ctx context.Context, d *database) (err error) {
	daemon, address := d.server.daemon, d.server.Address
	if d.server.Shard == "" && daemon.Listen.URL != "" {
		address = daemon.Listen
	}
	connecting, cancel := context.WithTimeout(ctx, listenTimeout)
	defer cancel()
	if b.listener, err = d.Listen(connecting, address, daemon.claimTimeout); err != nil {
		return err
	}
	defer b.listener.Close()
	b.listening.Store(true)
	d.server.hasListened.Store(true)
	d.deaf.note(d.log, "listening for new rows", nil)
	for _, t := range d.currentTenants() {
		b.attend(t, true)
	}
	ping := min(daemon.claimTimeout/4, longestPing)
	for nextPing := time.Now().Add(ping); err == nil && ctx.Err() == nil; {
		if err = b.turn(ctx, nextPing, 2*ping); err == nil && time.Now().After(nextPing) {
			nextPing, err = time.Now().Add(ping), b.ping(ctx, 2*ping)
		}
	}
	return err
}

// turn waits for a notification or a tenant, and deals with that.
func (b *bell) turn(ctx context.Context, until time.Time, timeout time.Duration) error {
	waiting, cancel := context.WithDeadline(ctx, until)
	defer cancel()
	all, _, err := b.listener.Wait(waiting, b.kick)
	ctx, cancel = context.WithTimeout(ctx, timeout)
	defer cancel()
	var rung []*watch
	for channel, heard := range all {
		switch w := b.watched[channel]; {
		case w == nil:
		case heard.Ring:
			w.ring()
			rung = append(rung, w)
		case w.holder == outboxdb.HeldByPeer:
			w.holder = ""
			b.attend(w.tenant, true)
		}
	}
	for _, w := range rung {
		err = cmp.Or(err, b.release(ctx, w))
	}
	if t, check := b.nextWaiting(); t != nil && err == nil {
		err = b.tend(ctx, t, check)
	}
	return err
}

// ping also tries the locks that others have, since a relay that has died tells no one.
func (b *bell) ping(ctx context.Context, timeout time.Duration) error {
	for _, w := range b.watched {
		if w.holder != outboxdb.HeldByMe {
			b.attend(w.tenant, false)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return b.listener.Ping(ctx)
}

// tend has a sleeping tenant's writers notify, and wakes it if one has slipped in before that.
func (b *bell) tend(ctx context.Context, t *tenant, check bool) error {
	w, err := b.watch(ctx, t)
	if err != nil || w == nil || !t.sleeps() {
		return err
	}
	before := w.holder
	if before != outboxdb.HeldByMe {
		w.holder, err = b.listener.Arm(ctx, t.installed.Schema)
	}
	if err != nil || (!check && w.holder == before) {
		return err
	}
	stamp, err := b.listener.Stamp(ctx, t.installed)
	if outboxdb.SQLState(err) != "" {
		t.wake(false) // the trouble is that outbox's, for its engines to tell
		return nil
	}
	if err == nil {
		t.compare(stamp)
	}
	return err
}

// watch returns nil for a tenant that is gone, or for which there is no room.
func (b *bell) watch(ctx context.Context, t *tenant) (*watch, error) {
	channel := pgschema.Channel(t.installed.Schema)
	w := b.watched[channel]
	if w != nil && w.ctx.Err() != nil {
		if err := b.forget(ctx, w); err != nil {
			return nil, err
		}
		w = nil
	}
	switch {
	case t.ctx.Err() != nil, w != nil && w.tenant != t: // two names can have one channel
		return nil, nil
	case w != nil:
		return w, nil
	case len(b.watched) == mostWatched:
		quietest := slices.MinFunc(slices.Collect(maps.Values(b.watched)), func(x, y *watch) int { return cmp.Compare(x.busy.Load(), y.busy.Load()) })
		if quietest.busy.Load() >= t.busy.Load() {
			return nil, nil
		}
		if err := b.forget(ctx, quietest); err != nil {
			return nil, err
		}
	}
	b.watched[channel] = &watch{tenant: t}
	return b.watched[channel], b.listener.Watch(ctx, t.installed.Schema, true)
}

func (b *bell) forget(ctx context.Context, w *watch) error {
	delete(b.watched, pgschema.Channel(w.installed.Schema))
	return errors.Join(b.release(ctx, w), b.listener.Watch(ctx, w.installed.Schema, false))
}

func (b *bell) release(ctx context.Context, w *watch) error {
	held := w.holder == outboxdb.HeldByMe
	if w.holder = ""; !held {
		return nil
	}
	return b.listener.Disarm(ctx, w.installed.Schema)
}
