package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// Crowd is what all the tenants of one destination share: its sink, and its bytes in flight.
type Crowd struct {
	config   Config
	monitor  *monitor // for the broker
	largeRow *semaphore.Weighted
	awake    atomic.Int64

	mu        sync.Mutex
	freeBytes int64
}

// NewCrowd checks the configuration, whose database and schema it ignores.
func NewCrowd(config Config) (*Crowd, error) {
	config.DatabaseURL = "unused"
	config = config.withDefaults()
	c := &Crowd{config: config, largeRow: semaphore.NewWeighted(1), freeBytes: int64(config.Workers+bytesDivisor) * config.BatchBytes}
	c.monitor = newMonitor(config.Logger.With("destination", config.Destination))
	delete(c.monitor.trouble, partDatabase)
	return c, config.validate()
}

// Config returns the configuration with its defaults.
func (c *Crowd) Config() Config { return c.config }

// Run keeps an eye on the broker until the context ends. While that is down, no tenant tries it.
func (c *Crowd) Run(ctx context.Context) {
	for ctx.Err() == nil {
		_ = checkSink(ctx, c.config.Sink, c.monitor) // it reports by itself
		_ = wait.For(ctx, time.Second)
	}
}

// Ready returns nil while the broker takes messages.
func (c *Crowd) Ready() error { return c.monitor.ready() }

// Live is as for an Engine.
func (c *Crowd) Live() error { return c.monitor.live() }

// A claim gets this part of the bytes that are free, so none waits for bytes.
const bytesDivisor = 4

func (c *Crowd) takeBytes(wanted int64) int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	taken := min(wanted, max(smallestBatchBytes, c.freeBytes/bytesDivisor))
	c.freeBytes -= taken
	return taken
}

func (c *Crowd) giveBytes(n int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.freeBytes += n
}

// spacing is how far apart a tenant repeats what may be in vain, so that all of them together do it only so often.
func (c *Crowd) spacing() time.Duration {
	return min(max(awakePoll, time.Duration(c.awake.Load())*5*time.Millisecond), time.Second)
}
