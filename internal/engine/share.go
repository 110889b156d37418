package engine

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"
)

// Share is a crowd's part of one server's connections.
type Share struct {
	*Crowd
	claims places
	// A tenant's first claim needs a turn if it has a backlog, and each further claim needs an extra.
	// The two together are fewer than the claims, so a quiet tenant waits behind neither.
	turns, extras places
	// A visit has a place among the arrivals until it ends, or has to wait for something.
	// One that no new row has called for first needs one of the few in the lobby.
	arrivals, lobby places
	// calm is the last claim without a backlog.
	calm atomic.Pointer[calmClaim]
}

type calmClaim struct {
	by *dispatcher
	at time.Time
}

// neighbourTime is how long after such a claim the backlogs of others hold back.
const neighbourTime = 2 * time.Second

// Share lets the crowd have this many claims open on a server.
func (c *Crowd) Share(claims int) *Share {
	turns := min(max(2, min(c.config.Workers, claims*2/5)), max(1, claims-1))
	extras := min(c.config.Workers-1, (claims-turns)/2)
	return &Share{
		Crowd: c, claims: make(places, claims), turns: make(places, turns), extras: make(places, extras),
		arrivals: make(places, claims+2), lobby: make(places, min(3, claims)),
	}
}

// crowded reports whether claims should end as soon as they can.
func (s *Share) crowded() bool { return s != nil && len(s.claims) > cap(s.claims)/2 }

// holdings are a dispatcher's places in its share.
type holdings struct {
	hasTurn    bool
	extras     int
	sawBacklog time.Time
}

// mayStart takes the place that another worker needs, if that is free.
func (d *dispatcher) mayStart() bool {
	s := d.share
	switch {
	case d.running == d.workers || d.pace.wait() > 0:
		return false
	case s == nil:
		return true
	case d.running == 0:
		d.hasTurn = d.hasTurn || (d.backlog && s.turns.takeIfFree())
		return d.hasTurn || !d.backlog
	case d.extras < d.running && (!d.backlog || s.hasRoomForBacklog(d)) && s.extras.takeIfFree():
		d.extras++
	}
	return d.extras >= d.running
}

// hasRoomForBacklog is false while anyone could be waiting for a turn, so that those who have one come to its end.
// Beside tenants that keep up, backlogs also leave half of the cores alone, since a busy machine delays everyone.
func (s *Share) hasRoomForBacklog(d *dispatcher) bool {
	most := s.config.Workers
	if s.hasCalmBeside(d) {
		most = min(most, runtime.GOMAXPROCS(0)/2)
	}
	return len(s.turns) < cap(s.turns) && len(s.turns)+len(s.extras) < most
}

func (s *Share) hasCalmBeside(d *dispatcher) bool {
	calm := s.calm.Load()
	return calm != nil && calm.by != d && time.Since(calm.at) < neighbourTime
}

// batchRows is smaller for a backlog beside calm tenants, whose rows wait behind each batch in the broker.
func (d *dispatcher) batchRows() int {
	rows := d.pace.rows(d.template.batchSize)
	switch {
	case d.share == nil:
	case d.backlog:
		if d.sawBacklog = time.Now(); d.share.hasCalmBeside(d) {
			return max(1, rows/4)
		}
	case time.Since(d.sawBacklog) > neighbourTime:
		d.share.calm.Store(&calmClaim{d, time.Now()})
	}
	return rows
}

// giveBack frees the places that no worker is using, except a turn that is to be kept.
func (d *dispatcher) giveBack(keepTurn bool) {
	for ; d.extras > max(0, d.running-1); d.extras-- {
		d.share.extras.give()
	}
	if d.hasTurn && d.running == 0 && !keepTurn {
		d.hasTurn = false
		d.share.turns.give()
	}
}

// mostWaves is lower for a tenant, since the sink takes only so many calls at once.
func (s *Share) mostWaves() int {
	if s == nil {
		return mostWaves
	}
	return mostWaves / 2
}

// admit waits until the worker may claim, and cuts its batch down to the bytes that it is given.
func (s *Share) admit(w *worker) (leave func(), ok bool) {
	if s == nil {
		return func() {}, true
	}
	if !s.claims.take(w.life.accepting) {
		return nil, false
	}
	bytes := s.takeBytes(w.batchBytes)
	w.batchBytes, w.request.Bytes, w.request.Largest = bytes, min(bytes, w.request.Bytes), min(bytes, w.request.Largest)
	return func() { s.giveBytes(bytes); s.claims.give() }, true
}

// places are given out in the order in which they were asked for.
type places chan struct{}

func (p places) take(ctx context.Context) bool {
	select {
	case p <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (p places) takeIfFree() bool {
	select {
	case p <- struct{}{}:
		return true
	default:
		return false
	}
}

func (p places) give() { <-p }
