package daemon

import (
	"fmt"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/pgpool"
)

const defaultConnections = 20

// host divides one server's connections. Bells and claims keep theirs for long, and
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
	case d.MaxConnections == 0: // as many as a relay for each destination would have
		for _, crowd := range d.crowds {
			d.MaxConnections += crowd.Config().Workers + 4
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
	bells := (d.MaxConnections - len(d.crowds)) * 2 / 5
	if selection := d.Config.Outboxes; len(selection.Databases) == 0 && selection.Shards == nil {
		bells = min(bells, 1)
	}
	h := &host{pool: pgpool.New(d.MaxConnections), bells: make(chan struct{}, bells), pages: make(chan struct{}, min(2, d.MaxConnections-1))}
	for _, crowd := range d.crowds {
		h.shares = append(h.shares, crowd.Share(max(1, (d.MaxConnections-bells-2)/len(d.crowds))))
	}
	d.hosts[name] = h
	return h
}
