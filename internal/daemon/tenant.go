package daemon

import (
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

	busy  atomic.Int64    // when it last had a new row, in Unix nanoseconds
	stamp *outboxdb.Stamp // the last look's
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
			DB: o.DB, Share: share, Log: t.log, Register: register, Listening: d.listening, Slept: t.tellBell,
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

// missed reports whether some engine went to sleep before the sequence got to this stamp.
func (t *tenant) missed(s outboxdb.Stamp) bool {
	return s.LastSeq != 0 && slices.ContainsFunc(t.engines, func(e *engine.Tenant) bool {
		asleep, lastSeq := e.Asleep()
		return asleep && lastSeq >= 0 && lastSeq != s.LastSeq
	})
}

func (t *tenant) compare(s outboxdb.Stamp) {
	switch before := t.stamp; {
	case t.missed(s) || before != nil && before.LastSeq != s.LastSeq:
		t.ring()
	case before != nil && before.Writes != s.Writes:
		t.wake(false)
	}
	t.stamp = &s
}
