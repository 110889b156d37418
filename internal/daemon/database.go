package daemon

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
)

const (
	lookTimeout = 30 * time.Second
	// lookInterval is for a database that has no connection and only may have changed, or whose last look failed.
	lookInterval = 4 * time.Second
	// longestUnseen holds whatever the hints say.
	longestUnseen = 10 * time.Minute
	// When more outboxes than this appear at once, their first visits wait for one another.
	fewNewcomers = 16
)

// hints are what a survey says of a database. See outboxdb.Survey.
type hints struct {
	commits  string
	writes   int64
	attended bool
}

// database supervises the outboxes in one.
type database struct {
	*outboxdb.Database
	server  *server
	oid     uint32
	log     *slog.Logger
	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup

	trouble     trouble
	bell        atomic.Pointer[bell]
	deaf, blind trouble                   // the bell's, and the stamps'
	busy        atomic.Pointer[time.Time] // when it last had a new row

	mu                sync.Mutex
	tenants           map[outboxdb.Installed]*tenant // only a look changes it
	absent            []outboxes.Outbox
	looking           bool
	seen              hints // before the last look
	looked, notBefore time.Time
}

func newDatabase(s *server, state outboxdb.DatabaseState) *database {
	d := &database{Database: s.own, server: s, oid: state.OID, log: s.log.With("database", state.Name)}
	if state.Name != s.Own {
		d.Database = s.Database(state.Name)
	}
	d.ctx, d.cancel = context.WithCancelCause(s.ctx)
	return d
}

// start runs something that ends with the database's context, unless that has ended.
func (d *database) start(work func()) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ctx.Err() == nil {
		d.running.Go(work)
	}
	return d.ctx.Err() == nil
}

func (d *database) letGo() {
	if len(d.currentTenants()) > 0 {
		d.log.Info("letting go of a database that is gone, or is being dropped or copied")
	}
	d.cancel(engine.ErrLetGo)
}

// awaitEnd closes the connections when the context ends, and again when the last user has let go of one.
func (d *database) awaitEnd() {
	<-d.ctx.Done()
	d.mu.Lock() // from here on, nothing starts
	d.Reset()
	d.mu.Unlock()
	d.running.Wait()
	for _, t := range d.currentTenants() {
		t.wait()
	}
	d.Reset()
}

func (d *database) currentTenants() map[outboxdb.Installed]*tenant {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.tenants
}

// consider starts a look if one is due.
func (d *database) consider(h hints) {
	d.mu.Lock()
	since := time.Since(d.looked)
	mayHaveChanged := h.attended && h.commits != d.seen.commits
	due := !d.looking && time.Now().After(d.notBefore) &&
		(h.writes != d.seen.writes || since >= longestUnseen || d.trouble.get() != nil || mayHaveChanged && (since >= lookInterval || d.Connected()))
	if due = due && !d.watchedByEngines(since); due {
		d.looking, d.seen = true, h
	}
	d.mu.Unlock()
	if due {
		d.start(d.lookAndRest)
	}
}

// watchedByEngines reports whether a look would tell nothing that the engines do not see for themselves.
func (d *database) watchedByEngines(since time.Duration) bool {
	mayGrow := len(d.absent) > 0 || d.server.daemon.Config.Outboxes.Schemas.HasPattern()
	if len(d.tenants) == 0 || d.trouble.get() != nil || (mayGrow && since >= lookInterval) {
		return false
	}
	for _, t := range d.tenants {
		if t.sleeps() || !t.engines[0].State().DatabaseUp {
			return false
		}
	}
	return true
}

// lookAndRest keeps looks to about a twentieth of the time.
func (d *database) lookAndRest() {
	if !d.Connected() {
		defer d.server.awaitConnect(d.ctx)()
	}
	start := time.Now()
	err := d.look()
	d.trouble.note(d.log, "looking for outboxes", err)
	rest := min(20*time.Since(start), time.Second)
	if err != nil {
		rest = lookInterval / 2
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.looking, d.looked, d.notBefore = false, start, time.Now().Add(rest)
}

// look finds the outboxes, and wakes those that have moved.
func (d *database) look() error {
	ctx, cancel := context.WithTimeout(d.ctx, lookTimeout)
	defer cancel()
	found, err := d.server.daemon.Config.Outboxes.In(ctx, d.server.Server, d.Database)
	if err != nil {
		return err
	}
	newcomers := d.adopt(found)
	// After the stamps, which their visits would outdate, but whatever becomes of those.
	defer func() {
		for _, t := range newcomers {
			t.wake(len(newcomers) <= fewNewcomers)
		}
	}()

	sleepers := slices.DeleteFunc(slices.Collect(maps.Values(d.currentTenants())), func(t *tenant) bool { return !t.sleeps() })
	var unread error
	for some := range slices.Chunk(sleepers, outboxdb.MostStamps) {
		var installed []outboxdb.Installed
		for _, t := range some {
			installed = append(installed, t.installed)
		}
		stamps, err := d.Stamps(ctx, installed)
		if err != nil && outboxdb.SQLState(err) == "" {
			return err
		}
		unread = cmp.Or(unread, err)
		for i, t := range some {
			if err != nil {
				t.wake(false) // the one at fault then stays awake and says why, and is left out here
			} else {
				t.compare(stamps[i])
			}
		}
	}
	d.blind.note(d.log, "reading the outboxes' sequences", unread)
	return nil
}

// adopt makes the tenants those that were found, and returns the new ones.
func (d *database) adopt(found []outboxes.Outbox) (newcomers []*tenant) {
	before, tenants := d.currentTenants(), map[outboxdb.Installed]*tenant{}
	var absent []outboxes.Outbox
	for _, o := range found {
		switch t := before[o.Installed]; {
		case o.Err != nil:
			absent = append(absent, o)
		case t != nil:
			tenants[o.Installed] = t
		default:
			t = newTenant(d, o)
			tenants[o.Installed], newcomers = t, append(newcomers, t)
		}
	}
	for installed, t := range before {
		if tenants[installed] == nil {
			t.letGo()
			d.running.Go(t.wait)
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tenants, d.absent = tenants, absent
	return newcomers
}

func (d *database) lastBusy() time.Time {
	if busy := d.busy.Load(); busy != nil {
		return *busy
	}
	return time.Time{}
}

func (d *database) outboxes() []Outbox {
	d.mu.Lock()
	defer d.mu.Unlock()
	all, err := unserved(d.absent), d.trouble.get()
	if err != nil && len(all)+len(d.tenants) == 0 {
		return unserved(d.server.daemon.Config.Outboxes.Unread(d.server.Server, d.Name, err))
	}
	for _, t := range d.tenants {
		if err != nil {
			all = append(all, Outbox{Name: t.name, Err: err})
		} else {
			all = append(all, t.outbox)
		}
	}
	return all
}
