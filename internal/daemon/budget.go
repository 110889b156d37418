package daemon

import (
	"fmt"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/pgpool"
)

const defaultConnections = 20

// host divides one server's connections. Bells, claims and pages keep theirs for long, and
// together never have all. So the short transactions always get through, and among
// them the second connection that an at-most-once claim needs.
type host struct {
	pool   *pgpool.Pool
	bells  chan struct{}
	shares []*engine.Share // for each destination, so that a silent broker holds up only its own
	pages  chan struct{}
}

func (d *Daemon) settleBudget() error {
	switch least := len(d.crowds) + 1; {
	case d.MaxConnections == 0 && d.Config.Outboxes.Several():
		d.MaxConnections = max(defaultConnections, least)
	case d.MaxConnections == 0: // enough that it never holds a worker up
		for _, crowd := range d.crowds {
			d.MaxConnections += 3*crowd.Config().Workers + 4
		}
	case d.MaxConnections < least:
		return fmt.Errorf("RELAY_MAX_CONNECTIONS is %d: expected at least %d, which is one more than there are destinations", d.MaxConnections, least)
	}
	return nil
}

func (d *Daemon) host(name string) *host {
	if h := d.hosts[name]; h != nil {
		return h
	}
	pages, destinations := min(2, d.MaxConnections/10+1), len(d.crowds)
	rest := d.MaxConnections - pages - 1
	// A second claim for each destination counts for more than a second bell.
	bells := max(0, min(1, rest-destinations), min((d.MaxConnections-destinations)*2/5, rest-2*destinations))
	if selection := d.Config.Outboxes; len(selection.Databases) == 0 && selection.Shards == nil {
		bells = min(bells, 1)
	}
	h := &host{pool: pgpool.New(d.MaxConnections), bells: make(chan struct{}, bells), pages: make(chan struct{}, pages)}
	for _, crowd := range d.crowds {
		h.shares = append(h.shares, crowd.Share(max(1, (rest-bells)/destinations)))
	}
	d.hosts[name] = h
	return h
}
