package redis

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/outboxrelay/outbox-relay/inbox"
)

// CacheConfig tunes a Cache. A field left at zero takes the default in its comment.
type CacheConfig struct {
	// Prefix starts each key ("outbox-inbox:"). Inboxes in different databases
	// that share a Redis and a consumer name must have different prefixes.
	Prefix string
	// TTL is how long a claim is remembered (1h).
	TTL time.Duration
	// Timeout bounds each call (50ms).
	Timeout time.Duration
	// Rest is how long Redis is left alone after a call that failed (5s).
	Rest time.Duration
	// Logger takes the log (slog.Default()).
	Logger *slog.Logger
}

// Cache is an inbox.Cache. While Redis fails, one call in each Rest tries it,
// and the others go straight to the database.
type Cache struct {
	client  goredis.UniversalClient
	config  CacheConfig
	nextTry atomic.Pointer[time.Time] // nil while Redis works
}

// NewCache makes a cache for inbox.Config.Cache. It does not connect.
func NewCache(client goredis.UniversalClient, config CacheConfig) (*Cache, error) {
	config.Prefix = cmp.Or(config.Prefix, defaultPrefix)
	config.TTL = cmp.Or(config.TTL, time.Hour)
	config.Timeout = cmp.Or(config.Timeout, 50*time.Millisecond)
	config.Rest = cmp.Or(config.Rest, 5*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	switch {
	case client == nil:
		return nil, errors.New("redis: the client must not be nil")
	case min(config.TTL, config.Timeout, config.Rest) < time.Millisecond:
		return nil, errors.New("redis: CacheConfig.TTL, Timeout and Rest must be at least 1ms")
	}
	return &Cache{client: client, config: config}, nil
}

// Lookup implements inbox.Cache.
func (c *Cache) Lookup(ctx context.Context, consumer, messageID string) (digest string, known bool) {
	return c.try(ctx, func(ctx context.Context) (string, error) {
		return c.client.Get(ctx, c.key(consumer, messageID)).Result()
	})
}

// Remember implements inbox.Cache.
func (c *Cache) Remember(ctx context.Context, consumer, messageID, digest string) {
	c.try(ctx, func(ctx context.Context) (string, error) {
		return c.client.Set(ctx, c.key(consumer, messageID), digest, c.config.TTL).Result()
	})
}

func (c *Cache) key(consumer, messageID string) string {
	return c.config.Prefix + "seen:" + inbox.IdempotencyKey(consumer, messageID)
}

func (c *Cache) try(ctx context.Context, call func(context.Context) (string, error)) (string, bool) {
	afterRest := func() *time.Time { return new(time.Now().Add(c.config.Rest)) }
	if next := c.nextTry.Load(); next != nil && (time.Now().Before(*next) || !c.nextTry.CompareAndSwap(next, afterRest())) {
		return "", false
	}
	value, err := within(ctx, c.config.Timeout, call)
	if err == nil || errors.Is(err, goredis.Nil) {
		if c.nextTry.Swap(nil) != nil {
			c.config.Logger.Info("the inbox's Redis cache is back")
		}
	} else if ctx.Err() == nil && c.nextTry.Swap(afterRest()) == nil {
		c.config.Logger.Warn("going on without the inbox's Redis cache", "error", err)
	}
	return value, err == nil
}
