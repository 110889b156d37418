package redis

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/internal/metrics"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const callTimeout = 10 * time.Second

// Handler applies one message. It must stop when ctx ends. It can run more than
// once for a message, so it should pass m.IdempotencyKey to whatever it calls.
// An error that wraps inbox.ErrPermanent parks the message at once.
type Handler func(ctx context.Context, m inbox.Message) error

// Inbox is an inbox.Processor that keeps its claims, done marks and parked
// messages in Redis alone. A key goes on past its parked message.
type Inbox struct {
	client  goredis.UniversalClient
	config  Config
	handler Handler
	log     *slog.Logger
	metrics *metrics.Inbox

	alone      sync.RWMutex // held exclusively by a message that may kill the process
	lastOutage atomic.Int64 // when one was logged, in Unix seconds
}

// New makes a stand-alone inbox. It does not connect.
func New(client goredis.UniversalClient, config Config, handler Handler) (*Inbox, error) {
	if client == nil || handler == nil {
		return nil, errors.New("redis: the client and the handler must not be nil")
	}
	config, err := config.complete()
	if err != nil {
		return nil, err
	}
	m, err := metrics.New(config.Consumer, config.Metrics)
	if err != nil {
		return nil, fmt.Errorf("redis: %w", err)
	}
	return &Inbox{client: client, config: config, handler: handler, log: config.Logger.With("consumer", config.Consumer), metrics: m}, nil
}

// Run implements inbox.Processor. Redis expires the marks by itself, so Run
// only warns of server settings that can lose them.
func (in *Inbox) Run(ctx context.Context) error {
	var info string
	_ = in.persist(ctx, func() (err error) {
		info, err = within(ctx, callTimeout, func(ctx context.Context) (string, error) { return in.client.Info(ctx).Result() })
		if goredis.HasErrorPrefix(err, "NOPERM") || goredis.HasErrorPrefix(err, "unknown command") {
			return nil
		}
		return err
	})
	if strings.Contains(info, "aof_enabled:0") {
		in.log.Warn("a restart of Redis can lose done marks and parked messages; set appendonly yes")
	}
	if strings.Contains(info, "maxmemory_policy:") && !strings.Contains(info, "maxmemory_policy:noeviction") {
		in.log.Warn("Redis can evict done marks and parked messages; set maxmemory-policy noeviction")
	}
	<-ctx.Done()
	return nil
}

// Process implements inbox.Processor.
func (in *Inbox) Process(ctx context.Context, m inbox.Message) error {
	m, eventErr := m.OpenEvent()
	id, err := in.config.Identity.Of(m)
	if err != nil {
		return in.park(ctx, claim{message: m}, &refusal{reasonNoID, err}, 0)
	}
	c := claim{message: m}
	if c.message.ID = id; id == m.ID {
		c.digest = fmt.Sprintf("%x", sha256.Sum256(m.Body))
	}
	damage := cmp.Or(m.Verify(), eventErr)
	if damage != nil {
		c.digest = "" // or a retry of it would make its sound copy a conflict
	}
	sent, timeErr := m.Time()
	if err := errors.Join(damage, timeErr); err != nil {
		return in.park(ctx, c, &refusal{reasonCorrupt, err}, 0)
	}
	if _, replay := m.Headers[sinks.HeaderReplay]; !replay || !in.config.AllowOldReplays {
		c.sent = sent
	}

	for attempts := 0; ; {
		refused, err := in.attempt(ctx, c)
		if refused == nil {
			return err
		}
		if refused.reason != reasonFailed {
			return in.park(ctx, c, refused, attempts)
		}
		if !errors.Is(refused.err, ErrLeaseLost) {
			attempts++
		}
		if attempts >= in.config.MaxAttempts || errors.Is(refused.err, inbox.ErrPermanent) {
			return in.park(ctx, c, refused, attempts)
		}
		sleep(ctx, rules.Backoff(attempts, in.config.RetryMin, in.config.RetryMax, rand.Float64()))
	}
}

// attempt runs the handler at most once. It fails only when ctx ends. With
// neither a refusal nor an error, the message has had its effect.
func (in *Inbox) attempt(ctx context.Context, c claim) (*refusal, error) {
	answer, leave, err := in.acquire(ctx, &c)
	if err != nil {
		return nil, err
	}
	defer leave()
	if answer == done {
		in.metrics.Duplicates.Inc()
		return nil, nil
	} else if answer != held {
		return &refusal{answer, errors.New(explanations[answer])}, nil
	}

	failure := in.handle(ctx, c)
	if failure == nil {
		in.metrics.Processed.Inc()
		return nil, in.settle(ctx, "finish", c)
	}
	in.metrics.Failures.Inc()
	in.log.Warn("the handler failed", "id", c.message.ID, "topic", c.message.Topic, "error", errorText(failure))
	if err := in.settle(ctx, "release", c); err != nil {
		return nil, err
	}
	return &refusal{reasonFailed, failure}, nil
}

// persist repeats call until it succeeds or ctx ends. It calls at least once.
func (in *Inbox) persist(ctx context.Context, call func() error) error {
	for n := 1; ; n++ {
		err := call()
		if err == nil {
			return nil
		}
		if !in.pause(ctx, n, err) {
			return ctx.Err()
		}
	}
}

// pause waits for the nth time in a row, for a rival or, with an error, for Redis.
func (in *Inbox) pause(ctx context.Context, n int, err error) bool {
	now, last := time.Now().Unix(), in.lastOutage.Load()
	if err != nil && ctx.Err() == nil && now-last >= 30 && in.lastOutage.CompareAndSwap(last, now) {
		in.log.Warn("waiting for Redis", "error", err)
	}
	return sleep(ctx, rules.Backoff(n, 20*time.Millisecond, time.Second, rand.Float64()))
}

// sleep reports whether ctx lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return ctx.Err() == nil
	}
}
