// Package daemon serves many outboxes and destinations in one process.
//
// Its cost follows traffic. Each server is surveyed once a second. A database in
// which something may have changed gets a look, which finds its outboxes and wakes
// those that have moved. The busiest databases also have a bell, which wakes them at once.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/pgpool"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// Config describes a daemon.
type Config struct {
	Outboxes outboxes.Selection
	// Listen is a direct address of the first server, if its own leads to a pooler.
	Listen outboxdb.Address
	// MaxConnections is for each server, or 0 for the default.
	MaxConnections int
	// Destinations each have a sink. Their database and schema are ignored.
	Destinations []engine.Config
	Log          *slog.Logger
}

// Daemon supervises an engine for each outbox and destination.
type Daemon struct {
	Config
	crowds     []*engine.Crowd
	number     int32 // the same for daemons that select the same
	namespaces namespaces
	// What the destinations ask for between them.
	listens                         bool
	tick, claimTimeout, stopTimeout time.Duration

	hosts  map[string]*host // belongs to Run
	shards trouble

	mu      sync.Mutex
	servers []*server
}

// New checks the configuration. It does not connect.
func New(config Config) (*Daemon, error) {
	d := &Daemon{Config: config, hosts: map[string]*host{}, tick: time.Second, claimTimeout: time.Hour}
	d.namespaces.of = map[*tenant]string{}
	selected := fmt.Sprintf("%q %q", config.Outboxes.Databases, config.Outboxes.Schemas)
	for _, destination := range config.Destinations {
		destination.Logger = config.Log
		crowd, err := engine.NewCrowd(destination)
		if err != nil {
			return nil, err
		}
		c := crowd.Config()
		d.crowds, d.listens, selected = append(d.crowds, crowd), d.listens || !c.PollOnly, fmt.Sprintf("%s %q", selected, c.Destination)
		d.tick, d.claimTimeout = max(min(d.tick, c.PollInterval), 50*time.Millisecond), min(d.claimTimeout, c.ClaimTimeout)
		d.stopTimeout = max(d.stopTimeout, c.ShutdownTimeout)
	}
	d.number = int32(crc32.ChecksumIEEE([]byte(selected))>>1) | 1
	return d, d.settleBudget()
}

// Run serves until the context ends. With one outbox it fails if that is not migrated. Of several, none can make it fail.
func (d *Daemon) Run(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var running sync.WaitGroup
	for _, crowd := range d.crowds {
		running.Go(func() { crowd.Run(ctx) })
	}
	for err = d.updateServers(ctx, &running); err == nil && ctx.Err() == nil; err = d.unmigrated() {
		if wait.For(ctx, time.Second) == nil && d.Config.Outboxes.Shards != nil {
			d.shards.note(d.Log, "reading the list of servers", d.updateServers(ctx, &running))
		}
	}
	cancel()
	stopped := make(chan struct{})
	go func() { running.Wait(); close(stopped) }()
	select {
	case <-stopped:
	case <-time.After(d.stopTimeout):
		d.Log.Warn("stopping without waiting any longer; unmarked messages will be sent again")
	}
	return err
}

func (d *Daemon) unmigrated() error {
	if !d.Config.Outboxes.Several() {
		if err := d.outboxTrouble(); errors.Is(err, migrate.ErrOutdated) {
			return err
		}
	}
	return nil
}

// updateServers keeps the servers that it has if their list cannot be read.
func (d *Daemon) updateServers(ctx context.Context, running *sync.WaitGroup) error {
	listed, err := d.Config.Outboxes.Servers(outboxdb.Use{Daemon: d.number, Pool: func(name string) *pgpool.Pool { return d.host(name).pool }})
	if err != nil {
		return err
	}
	var servers []*server
	for _, entry := range listed {
		i := slices.IndexFunc(d.servers, func(s *server) bool { return s.Shard == entry.Shard && s.Address.URL == entry.Address.URL })
		if i >= 0 {
			servers = append(servers, d.servers[i])
			continue
		}
		s := newServer(ctx, d, entry)
		servers = append(servers, s)
		running.Go(s.run)
	}
	for _, s := range d.servers {
		if !slices.Contains(servers, s) {
			s.log.Info("letting go of a server that is no longer listed so")
			s.stop()
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.servers = servers
	return nil
}

func (d *Daemon) currentServers() []*server {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.servers
}

// Outbox is one that the daemon serves, or should.
type Outbox struct {
	Name string
	// Err says why it cannot be served. It then has no DB and no engines.
	Err error
	// DB is for pages, and leaves connections for the engines.
	DB      *outboxdb.DB
	Engines []*engine.Engine // one for each destination
}

// Outboxes returns them in the order of their names. It asks no database.
func (d *Daemon) Outboxes() (all []Outbox) {
	if err := d.shards.get(); err != nil {
		all = append(all, Outbox{Name: "*/*/*", Err: err})
	}
	for _, s := range d.currentServers() {
		all = append(all, s.outboxes()...)
	}
	slices.SortFunc(all, func(a, b Outbox) int { return strings.Compare(a.Name, b.Name) })
	return slices.CompactFunc(all, func(a, b Outbox) bool { return a.Name == b.Name })
}

// Ready fails while a broker is down, or no server can be reached. The trouble of one outbox among several does not count.
func (d *Daemon) Ready() error {
	if !d.Config.Outboxes.Several() {
		return d.outboxTrouble()
	}
	var problems []error
	for _, crowd := range d.crowds {
		problems = append(problems, of(crowd.Config().Destination, crowd.Ready()))
	}
	if servers := d.currentServers(); len(servers) == 0 {
		problems = append(problems, fmt.Errorf("database: %w", errNotReached))
	} else if !slices.ContainsFunc(servers, func(s *server) bool { return s.trouble.get() == nil }) {
		problems = append(problems, fmt.Errorf("database: %w", cmp.Or(servers[0].trouble.get(), errNotReached)))
	}
	return errors.Join(problems...)
}

// outboxTrouble is for a daemon with one outbox.
func (d *Daemon) outboxTrouble() error {
	all := d.Outboxes()
	if len(all) == 0 {
		all = []Outbox{{Err: errNotReached}}
	}
	if all[0].Err != nil {
		return fmt.Errorf("database: %w", all[0].Err)
	}
	var problems []error
	for i, e := range all[0].Engines {
		problems = append(problems, of(d.crowds[i].Config().Destination, e.Ready()))
	}
	return errors.Join(problems...)
}

// Live returns an error when some step has run far past its own deadline, which no outbox or broker can bring about.
func (d *Daemon) Live() error {
	for _, crowd := range d.crowds {
		if err := crowd.Live(); err != nil {
			return of(crowd.Config().Destination, err)
		}
	}
	for _, o := range d.Outboxes() {
		for _, e := range o.Engines {
			if err := e.Live(); err != nil {
				return fmt.Errorf("outbox %q: %w", o.Name, err)
			}
		}
	}
	return nil
}

func of(destination string, err error) error {
	if err != nil {
		return fmt.Errorf("destination %q: %w", destination, err)
	}
	return nil
}
