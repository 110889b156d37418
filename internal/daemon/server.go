package daemon

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	surveyTimeout = 10 * time.Second
	// The looks that need a new connection begin connectPace apart. Only a few run at once, unless they take
	// over slowLook, so that each can leave its connection to the visits that it starts.
	connectPace, slowLook = 20 * time.Millisecond, 500 * time.Millisecond
	coldLooks             = 2
	// A database gives up its bell to a busier one after it has been quiet for bellTenure.
	bellTenure = 10 * time.Second
)

// server supervises the databases that one address leads to.
type server struct {
	outboxes.Server
	daemon *Daemon
	host   *host
	log    *slog.Logger
	ctx    context.Context
	stop   context.CancelFunc

	own         *outboxdb.Database // from which it surveys
	connects    *time.Ticker
	connecting  chan struct{}
	running     sync.WaitGroup
	trouble     trouble
	absences    absences
	deafUntil   atomic.Pointer[time.Time] // notifications are of no use here
	hasListened atomic.Bool

	mu        sync.Mutex
	databases map[string]*database // only run changes it
	missing   []outboxes.Outbox
}

func newServer(ctx context.Context, d *Daemon, entry outboxes.Server) *server {
	s := &server{
		Server: entry, daemon: d, host: d.host(entry.Host), log: d.Log, own: entry.Database(entry.Own),
		connects: time.NewTicker(connectPace), connecting: make(chan struct{}, coldLooks),
		trouble: trouble{err: errNotReached}, databases: map[string]*database{},
	}
	if entry.Shard != "" {
		s.log = s.log.With("shard", entry.Shard)
	}
	s.ctx, s.stop = context.WithCancel(ctx)
	return s
}

func (s *server) run() {
	defer s.own.Reset()
	defer s.running.Wait()
	for s.ctx.Err() == nil {
		s.survey()
		s.assignBells()
		s.absences.note(s.daemon.Log, s.absent())
		_ = wait.For(s.ctx, s.daemon.tick)
	}
}

func (s *server) survey() {
	ctx, cancel := context.WithTimeout(s.ctx, surveyTimeout)
	defer cancel()
	selection := s.daemon.Config.Outboxes
	survey, err := s.own.Survey(ctx, len(selection.Databases) > 0)
	if s.trouble.note(s.log, "surveying the server", err); err != nil {
		// The other databases may be well, so they go on, without a hint of which have changed.
		for _, d := range s.databases {
			d.consider(hints{commits: time.Now().String(), attended: true})
		}
		if len(s.databases) == 0 {
			s.update(func() { s.missing = selection.Unreachable(s.Server, err) })
		}
		return
	}

	picked, missing := selection.DatabasesIn(s.Server, survey)
	kept := map[string]*database{}
	for _, state := range picked {
		d := s.databases[state.Name]
		if state.Wanted {
			continue
		} else if d == nil || d.oid != state.OID {
			d = newDatabase(s, state)
			s.running.Go(d.awaitEnd)
		}
		kept[state.Name] = d
		d.consider(hints{survey.Commits, state.Writes, state.Attended})
	}
	for name, d := range s.databases {
		if kept[name] != d {
			d.letGo()
		}
	}
	if slices.ContainsFunc(survey.Databases, func(d outboxdb.DatabaseState) bool { return d.Wanted && d.Name == s.Own }) {
		s.own.Reset()
	}
	s.update(func() { s.databases, s.missing = kept, missing })
}

func (s *server) awaitConnect(ctx context.Context) (done func()) {
	select {
	case s.connecting <- struct{}{}:
	case <-ctx.Done():
		return func() {}
	}
	<-s.connects.C
	done = sync.OnceFunc(func() { <-s.connecting })
	time.AfterFunc(slowLook, done)
	return done
}

func (s *server) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

// assignBells gives the bells to the databases that have had new rows most lately.
func (s *server) assignBells() {
	if until := s.deafUntil.Load(); !s.daemon.listens || (until != nil && time.Now().Before(*until)) {
		return
	}
	type rank struct {
		*database
		busy time.Time
	}
	var with, without []rank
	for _, d := range s.databases {
		if r := (rank{d, d.lastBusy()}); d.bell.Load() != nil {
			with = append(with, r)
		} else if d.wantsBell() {
			without = append(without, r)
		}
	}
	slices.SortFunc(with, func(a, b rank) int { return a.busy.Compare(b.busy) })
	slices.SortFunc(without, func(a, b rank) int { return b.busy.Compare(a.busy) })
	for _, d := range without {
		select {
		case s.host.bells <- struct{}{}:
			d.startBell(func() { <-s.host.bells })
			continue
		default:
		}
		if len(with) == 0 || d.busy.Sub(with[0].busy) < bellTenure {
			return
		}
		if b := with[0].bell.Load(); b != nil {
			b.stop() // its place is free at the next survey
		}
		with = with[1:]
	}
}

func (s *server) outboxes() (all []Outbox) {
	s.mu.Lock()
	databases, missing := slices.Collect(maps.Values(s.databases)), s.missing
	s.mu.Unlock()
	for _, d := range databases {
		all = append(all, d.outboxes()...)
	}
	return append(all, unserved(missing)...)
}

// absent returns those that no engine and no look would log.
func (s *server) absent() []Outbox {
	all := unserved(s.missing)
	for _, d := range s.databases {
		d.mu.Lock()
		all = append(all, unserved(d.absent)...)
		d.mu.Unlock()
	}
	return all
}

func unserved(places []outboxes.Outbox) (all []Outbox) {
	for _, o := range places {
		all = append(all, Outbox{Name: o.Name(), Err: o.Err})
	}
	return all
}
