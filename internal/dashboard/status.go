package dashboard

import (
	"context"
	"errors"
	"sync"
	"time"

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
	mu         sync.Mutex
	reading    chan struct{} // closed when the read under way ends; nil if there is none
	status     *admin.Status
	err        error
	at         time.Time
	freshUntil time.Time
}

func (d *Dashboard) currentStatus() (*admin.Status, error) {
	c := &d.status
	c.mu.Lock()
	if c.reading == nil && time.Now().After(c.freshUntil) {
		c.reading = make(chan struct{})
		go d.readStatus()
	}
	reading := c.reading
	c.mu.Unlock()

	if reading != nil {
		select {
		case <-reading:
		case <-time.After(statusWait):
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.at) > pointLife {
		return nil, errNoStatusYet // an old figure would mislead
	}
	return c.status, c.err
}

// readStatus outlives the request that started it, so that a slow database
// still gives figures to the next.
func (d *Dashboard) readStatus() {
	start := time.Now()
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

	c := &d.status
	c.mu.Lock()
	defer c.mu.Unlock()
	c.status, c.err, c.at = s, err, time.Now()
	c.freshUntil = c.at.Add(min(max(statusRest*time.Since(start), shortestRest), longestRest))
	close(c.reading)
	c.reading = nil
}

// expire makes the next overview show what an action did.
func (c *statusCache) expire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.freshUntil = time.Time{}
}
