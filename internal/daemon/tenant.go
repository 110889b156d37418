package daemon

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
)

// tenant is one outbox, with an engine for each destination.
type tenant struct {
	name      string
	installed outboxdb.Installed
	outbox    Outbox
	database  *database
	engines   []*engine.Tenant
	log       *slog.Logger
	ctx       context.Context
	cancel    context.CancelCauseFunc

	busy  atomic.Int64 // when it last had a new row, in Unix nanoseconds
	first atomic.Pointer[outboxdb.Stamp]
}

func newTenant(d *database, o outboxes.Outbox) *tenant {
	daemon, host := d.server.daemon, d.server.host
	t := &tenant{name: o.Name(), installed: o.Installed, database: d, log: daemon.Log}
	if daemon.Config.Outboxes.Several() {
		t.log = t.log.With("outbox", t.name)
	}
	t.ctx, t.cancel = context.WithCancelCause(d.ctx)
	t.outbox = Outbox{Name: t.name, DB: o.DB.Gated(host.pages)}
	for i, share := range host.shares {
		register := func(ctx context.Context) (bool, error) {
			if i == 0 {
				if err := daemon.namespaces.read(ctx, t, o.DB); err != nil {
					return false, err
				}
			}
			return o.DB.Queue(share.Config().Destination).Enlist(ctx, daemon.number)
		}
		e := engine.NewTenant(t.ctx, engine.Tenancy{
			DB: o.DB, Shard: o.Shard, Share: share, Log: t.log, Register: register, Listening: d.listening, Slept: t.tellBell,
		})
		t.engines, t.outbox.Engines = append(t.engines, e), append(t.outbox.Engines, e.Engine)
	}
	return t
}

func (t *tenant) letGo() {
	t.log.Info("letting go of an outbox that is gone")
	t.cancel(engine.ErrLetGo)
	t.tellBell()
}

// wait returns once the context has ended and so have the engines.
func (t *tenant) wait() {
	for _, e := range t.engines {
		e.Wait()
	}
	t.database.server.daemon.namespaces.remove(t)
}

func (t *tenant) tellBell() {
	if b := t.database.bell.Load(); b != nil {
		b.attend(t, true)
	}
}

func (t *tenant) wake(urgent bool) {
	for _, e := range t.engines {
		e.Wake(urgent)
	}
}

// ring is for when there are new rows.
func (t *tenant) ring() {
	t.wake(true)
	now := time.Now()
	t.busy.Store(now.UnixNano())
	t.database.busy.Store(&now)
}

// sleeps reports whether some engine relies on being woken.
func (t *tenant) sleeps() bool {
	return slices.ContainsFunc(t.engines, func(e *engine.Tenant) bool {
		asleep, _ := e.Asleep()
		return asleep
	})
}

// compare wakes the engines if one went to sleep before the outbox got to this stamp. For
// those that still wait for their first visit, the first stamp stands in.
func (t *tenant) compare(s outboxdb.Stamp) {
	t.first.CompareAndSwap(nil, &s)
	for _, e := range t.engines {
		asleep, seen := e.Asleep()
		switch seen = cmp.Or(seen, t.first.Load()); {
		case !asleep:
		case s.LastSeq != seen.LastSeq && s.LastSeq != 0:
			t.ring()
			return
		case s.Writes != seen.Writes:
			e.Wake(false)
		}
	}
}
