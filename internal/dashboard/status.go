package dashboard

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/outboxrelay/outbox-relay/internal/admin"
)

const (
	// statusWait is how long the overview waits before it shows what it has.
	statusWait = 1500 * time.Millisecond
	// A status is reused for this many times as long as it took, within limits.
	statusRest                = 20
	shortestRest, longestRest = 3 * sampleInterval / 4, 15 * time.Second
)

var errNoStatusYet = errors.New("the database has not answered yet")

// statusCache lets any number of viewers cost the database what one does.
type statusCache struct {
	reads    singleflight.Group
	latest   atomic.Pointer[reading]
	outdated atomic.Bool // an action has changed the figures
}

type reading struct {
	status         *admin.Status // nil if there is an error
	err            error
	before         outlook
	at, freshUntil time.Time
}

// outlook is how the engine is doing. When it changes, so do the figures.
type outlook struct{ databaseUp, ready bool }

func (d *Dashboard) outlook() outlook {
	return outlook{d.config.Engine.State().DatabaseUp, d.config.Engine.Ready() == nil}
}

func (d *Dashboard) currentStatus() *reading {
	select {
	case <-d.status.reads.DoChan("", func() (any, error) { d.refreshStatus(); return nil, nil }):
	case <-time.After(statusWait):
	}
	if r := d.status.latest.Load(); r != nil && time.Since(r.at) <= pointLife {
		return r
	}
	return &reading{err: errNoStatusYet} // an old figure would mislead
}

// refreshStatus outlives the request that started it, so that a slow database
// still gives figures to the next.
func (d *Dashboard) refreshStatus() {
	start, before := time.Now(), d.outlook()
	if r := d.status.latest.Load(); !d.status.outdated.Swap(false) && r != nil && r.before == before && start.Before(r.freshUntil) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), d.readLimit)
	defer cancel()
	var s *admin.Status
	overview, err := d.config.Admin.Status(ctx, d.config.Destination)
	if err == nil {
		s = &overview.Destinations[0]
		rows := func(status string) float64 { return float64(s.Counts[status].N) }
		d.history.backlog.add(backlog{rows("pending"), rows("retrying") + rows("held"), rows("dead")})
		d.history.rates.add(rates{s.InPerSecond, s.OutPerSecond})
	}
	rest := min(max(statusRest*time.Since(start), shortestRest), longestRest)
	if err != nil {
		rest = shortestRest // a timeout would otherwise be shown long after the database is back
	}
	d.status.latest.Store(&reading{s, err, before, time.Now(), time.Now().Add(rest)})
}
