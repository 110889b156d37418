// Package relay moves committed rows from outbox.messages to a broker: each at
// least once, and each key's in order. Any number of relays can serve one
// destination at once, inside a service or as the relay command.
package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/metrics"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

// Relay serves one destination with one sink.
type Relay struct {
	engine     *engine.Engine
	unregister func()
}

// New checks the configuration. It does not connect.
func New(config Config) (*Relay, error) {
	if err := pgschema.Check(cmp.Or(config.Schema, pgschema.Default)); err != nil {
		return nil, fmt.Errorf("relay: Config.Schema: %w", err)
	}
	e, err := engine.New(config.forEngine())
	if err != nil {
		return nil, err
	}
	r := &Relay{engine: e, unregister: func() {}}
	if config.Metrics != nil {
		collector := metrics.New(e)
		if err := config.Metrics.Register(collector); err != nil {
			e.Close()
			return nil, fmt.Errorf("relay: Config.Metrics: %w", err)
		}
		r.unregister = sync.OnceFunc(func() { config.Metrics.Unregister(collector) })
	}
	return r, nil
}

// Run relays until the context ends or Close is called, then finishes and marks
// what is in flight and returns nil. It waits for a database or broker that is
// down, for ever. Only a schema that is missing, or does not suit this version,
// makes it fail. A Relay runs once.
func (r *Relay) Run(ctx context.Context) error {
	err := r.engine.Run(ctx)
	if !errors.Is(err, engine.ErrUsed) {
		r.unregister()
	}
	return err
}

// Close stops Run as the end of its context would, and waits for it. It also
// frees the connections and metrics of a Relay that never ran. It leaves the
// sink open, may be called more than once, and always returns nil.
func (r *Relay) Close() error {
	r.engine.Close()
	r.unregister()
	return nil
}

// Ready returns nil while messages can flow, idle or not, and otherwise says
// what is in their way.
func (r *Relay) Ready() error { return r.engine.Ready() }

// Live returns an error only when a restart would help: some step has run far
// past its own deadline. An outage of the database or broker does not count.
func (r *Relay) Live() error { return r.engine.Live() }
