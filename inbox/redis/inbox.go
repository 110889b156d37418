package redis

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-redsync/redsync/v4"
	"github.com/prometheus/client_golang/prometheus"
	goredis "github.com/redis/go-redis/v9"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/internal/metrics"
	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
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
	servers []goredis.UniversalClient
	locks   *redsync.Redsync // nil with one server
	config  Config
	handler Handler
	log     *slog.Logger
	metrics *metrics.Inbox
	retry   *retry.Loop
	alone   sync.RWMutex // held exclusively by a message that may kill the process
}

// New makes a stand-alone inbox. It does not connect.
func New(client goredis.UniversalClient, config Config, handler Handler) (*Inbox, error) {
	return newInbox([]goredis.UniversalClient{client}, config, handler)
}

func newInbox(servers []goredis.UniversalClient, config Config, handler Handler) (*Inbox, error) {
	if slices.Contains(servers, nil) || handler == nil {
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
	log := config.Logger.With("consumer", config.Consumer)
	return &Inbox{servers: servers, config: config, handler: handler, log: log, metrics: m, retry: &retry.Loop{
		MaxAttempts: config.MaxAttempts, Handler: retry.Backoff{Min: config.RetryMin, Max: config.RetryMax},
		Outage: retry.Backoff{Min: 20 * time.Millisecond, Max: time.Second}, Log: log, Warning: "waiting for Redis",
	}}, nil
}

// Run implements inbox.Processor. Redis expires the marks by itself, so Run
// only warns of server settings that can lose them.
func (in *Inbox) Run(ctx context.Context) error {
	var checks sync.WaitGroup
	for _, server := range in.servers {
		checks.Go(func() { in.checkSettings(ctx, server) })
	}
	<-ctx.Done()
	checks.Wait()
	return nil
}

func (in *Inbox) checkSettings(ctx context.Context, server goredis.UniversalClient) {
	var info string
	_ = in.retry.Persist(ctx, func() (err error) {
		info, err = within(ctx, callTimeout, func(ctx context.Context) (string, error) { return server.Info(ctx).Result() })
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
}

// Process implements inbox.Processor.
func (in *Inbox) Process(ctx context.Context, m inbox.Message) error {
	m, eventErr := m.OpenEvent()
	id, err := in.config.Identity.Of(m)
	if err != nil {
		return in.park(ctx, claim{message: m}, &retry.Refusal{Reason: retry.NoID, Err: err}, 0)
	}
	c := claim{message: m}
	if c.message.ID = id; id == m.ID {
		c.digest = fmt.Sprintf("%x", sha256.Sum256(m.Body))
	}
	damage := cmp.Or(m.Verify(), eventErr)
	if damage != nil {
		c.digest = "" // if an operator runs it, a sound copy that comes later must not count as a conflict
	}
	sent, timeErr := m.Time()
	if err := errors.Join(damage, timeErr); err != nil {
		return in.park(ctx, c, &retry.Refusal{Reason: retry.Corrupt, Err: err}, 0)
	}
	if _, replay := m.Headers[sinks.HeaderReplay]; !replay || !in.config.AllowOldReplays {
		c.sent = sent
	}
	refused, attempts, err := in.retry.Run(ctx, func() (*retry.Refusal, error) { return in.attempt(ctx, c) })
	if refused != nil {
		return in.park(ctx, c, refused, attempts)
	}
	return err
}

// attempt runs the handler at most once. It returns a refusal if the message
// cannot run or its handler failed, an error if ctx has ended, and nil for both
// if the message has had its effect.
func (in *Inbox) attempt(ctx context.Context, c claim) (*retry.Refusal, error) {
	answer, leave, err := in.acquire(ctx, &c)
	if err != nil {
		return nil, err
	}
	defer leave()
	if answer == done {
		in.metrics.Duplicates.Inc()
		return nil, nil
	} else if answer != held {
		return &retry.Refusal{Reason: answer, Err: explanations[answer]}, nil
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
	return &retry.Refusal{Reason: retry.Failed, Err: failure,
		Permanent: errors.Is(failure, inbox.ErrPermanent), Free: errors.Is(failure, ErrLeaseLost)}, nil
}

// Config describes a stand-alone consumer. Consumer is required; any other
// field left at zero takes the default in its comment.
type Config struct {
	// Consumer names the effect. All processes with one name share their marks.
	Consumer string
	// Identity covers messages without an id (inbox.RequireID).
	Identity inbox.Identity
	// Prefix starts each key ("outbox-inbox:").
	Prefix string

	// Lease is how long a dead process keeps a message from the others (15s).
	// It is renewed while the handler runs.
	Lease time.Duration
	// Retention is how long a done mark is kept (14 days). An older message is parked.
	Retention time.Duration
	// AllowOldReplays runs a replayed message even when it is older than
	// Retention, at the risk of a second effect.
	AllowOldReplays bool

	// MaxAttempts is how often the handler may fail before the message is
	// parked (5). An outage of Redis costs no attempt.
	MaxAttempts int
	// RetryMin (200ms) and RetryMax (10s) bound the doubling wait between attempts.
	RetryMin, RetryMax time.Duration
	// Timeout bounds one run of the handler (30s).
	Timeout time.Duration

	// Logger takes the log (slog.Default()).
	Logger *slog.Logger
	// Metrics, if set, gets the same collectors as from an inbox in Postgres.
	Metrics prometheus.Registerer
}

func (c Config) complete() (Config, error) {
	c.Prefix = cmp.Or(c.Prefix, defaultPrefix)
	c.Lease = cmp.Or(c.Lease, 15*time.Second)
	c.Retention = cmp.Or(c.Retention, 14*24*time.Hour)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 5)
	c.RetryMin = cmp.Or(c.RetryMin, 200*time.Millisecond)
	c.RetryMax = cmp.Or(c.RetryMax, max(c.RetryMin, 10*time.Second))
	c.Timeout = cmp.Or(c.Timeout, 30*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())

	var problems []error
	for _, rule := range []struct {
		holds bool
		text  string
	}{
		{c.Consumer != "" && len(c.Consumer) <= 255 && !strings.ContainsRune(c.Consumer, 0), "Consumer must be text of 1 to 255 bytes"},
		{c.Identity >= inbox.RequireID && c.Identity <= inbox.JSONDigest, "Identity must be RequireID, BodyDigest or JSONDigest"},
		{c.Lease >= 100*time.Millisecond, "Lease must be at least 100ms"},
		{c.Retention >= c.Lease, "Retention must be at least Lease"},
		{c.MaxAttempts > 0, "MaxAttempts must be positive"},
		{c.RetryMin > 0 && c.RetryMax >= c.RetryMin, "RetryMin must be positive and at most RetryMax"},
		{c.Timeout > 0, "Timeout must be positive"},
	} {
		if !rule.holds {
			problems = append(problems, fmt.Errorf("redis: Config.%s", rule.text))
		}
	}
	return c, errors.Join(problems...)
}
