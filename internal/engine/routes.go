package engine

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// A missing route gets this many ordinary retries in each allowanceTime. Its other
	// rows await it, since each retry would rewrite a row to learn the same.
	routeAllowance   = 200
	allowanceTime    = time.Minute
	longestProbeRest = 30 * time.Second
	mostRoutes       = 1000 // that are counted, or probed, at once
	wakeRows         = 5000 // in one statement
)

// routes keeps track of the routes that the broker lacks, and of those that are back.
type routes struct {
	back signal

	mu       sync.Mutex
	since    time.Time
	refusals map[sinks.Route]int
	returned map[sinks.Route]bool
}

func newRoutes() *routes {
	return &routes{back: newSignal(), refusals: map[sinks.Route]int{}, returned: map[sinks.Route]bool{}}
}

// crowded counts a refusal, and reports whether the route's allowance is spent.
func (r *routes) crowded(route sinks.Route) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) > allowanceTime || len(r.refusals) > mostRoutes {
		clear(r.refusals)
		r.since = time.Now()
	}
	r.refusals[route]++
	return r.refusals[route] > routeAllowance
}

// confirm notes that a row which awaited the route has been sent.
func (r *routes) confirm(route sinks.Route) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.returned) < mostRoutes {
		r.returned[route] = true
	}
	r.back.raise()
}

func (r *routes) takeReturned() []sinks.Route {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer clear(r.returned)
	return slices.Collect(maps.Keys(r.returned))
}

// prober has one row tried for each missing route. It rests for a tenth of the
// time that routes have been missing, and uses a twenty-fifth of the time at most.
func (j *jobs) prober(shortest time.Duration) job {
	since := time.Now()
	var work effort
	return func(ctx context.Context) (rest, error) {
		start := time.Now()
		if !j.monitor.working(partBroker) {
			return rest{usual: shortest}, nil
		}
		n, err := j.db.ProbeRoutes(ctx, mostRoutes)
		var idle time.Duration
		if n > 0 {
			j.wake.raise()
		} else {
			since, idle = start, longestSleep
		}
		return rest{usual: max(shortest, min(time.Since(since)/10, longestProbeRest), 25*work.since(start)), idle: idle}, err
	}
}

// waker makes the rows of routes that are back due. If it is cut short, the next probe starts it again.
func (j *jobs) waker(routes *routes) job {
	return func(ctx context.Context) (rest, error) {
		for _, route := range routes.takeReturned() {
			for lane := range outboxdb.Lanes {
				for n := wakeRows; n == wakeRows; j.wake.raise() {
					var err error
					if n, err = j.db.WakeRoute(ctx, route, lane, wakeRows); err != nil {
						return rest{}, err
					}
				}
			}
		}
		return rest{usual: longestSleep}, nil
	}
}
