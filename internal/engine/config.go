package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// Values of Config.Retention that are not a length of time.
const (
	RetainForever time.Duration = -1 // never delete
	RetainNone    time.Duration = -2 // delete on confirm
)

// Config is relay.Config without the metrics. The fields are explained there.
type Config struct {
	DatabaseURL, ListenDatabaseURL string
	BeforeConnect, BeforeListen    func(context.Context, *pgx.ConnConfig) error
	Sink                           sinks.Sink
	Schema, Destination            string
	Logger                         *slog.Logger

	PollOnly, AtMostOnce, SkipDead                                             bool
	Workers, BatchSize, RateLimit, MaxAttempts                                 int
	BatchBytes                                                                 int64
	PollInterval, RetryMin, RetryMax, ClaimTimeout, ShutdownTimeout, Retention time.Duration

	jitter func() float64 // the simulation's, in place of chance
	shard  string         // a tenant's
}

func (c Config) listenAddress() outboxdb.Address {
	return outboxdb.Address{URL: c.ListenDatabaseURL, BeforeConnect: c.BeforeListen}
}

func (c Config) policy(routes *routes) rules.Policy {
	pipeliner, ok := c.Sink.(sinks.Pipeliner)
	return rules.Policy{
		MaxAttempts: c.MaxAttempts, RetryMin: c.RetryMin, RetryMax: c.RetryMax, SkipDead: c.SkipDead, AtMostOnce: c.AtMostOnce, Random: c.jitter,
		Crowded: routes.crowded,
		// In a pipeline, one failure would use up the only try of the rows behind it.
		Pipeline: ok && pipeliner.PipelinesKeys() && !c.AtMostOnce,
		Atomic:   transactional.Of(c.Sink) != nil,
	}
}

// forHolder joins the workers' batches into one, since a holder has one transaction open at a time.
func (c Config) forHolder() Config {
	c.Workers, c.BatchSize = 1, min(c.Workers*c.BatchSize, rules.MostReceiptRows)
	return c
}

func (c Config) withDefaults() Config {
	if c.ListenDatabaseURL == "" {
		c.ListenDatabaseURL, c.BeforeListen = c.DatabaseURL, c.BeforeConnect
	}
	if c.jitter == nil {
		c.jitter = rand.Float64
	}
	c.Schema = cmp.Or(c.Schema, outboxdb.DefaultSchema)
	c.Destination = cmp.Or(c.Destination, "default")
	c.PollInterval = cmp.Or(c.PollInterval, time.Second)
	c.Workers = cmp.Or(c.Workers, 4)
	c.BatchSize = cmp.Or(c.BatchSize, 1000)
	c.BatchBytes = cmp.Or(c.BatchBytes, 4<<20)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 20)
	c.RetryMin = cmp.Or(c.RetryMin, time.Second)
	c.RetryMax = cmp.Or(c.RetryMax, max(c.RetryMin, 5*time.Minute))
	c.ClaimTimeout = cmp.Or(c.ClaimTimeout, 30*time.Second)
	c.ShutdownTimeout = cmp.Or(c.ShutdownTimeout, 8*time.Second)
	c.Retention = cmp.Or(c.Retention, 7*24*time.Hour)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c
}

func (c Config) validate() error {
	var problems []error
	need := func(ok bool, field, expected string) {
		if !ok {
			problems = append(problems, fmt.Errorf("relay: Config.%s must be %s", field, expected))
		}
	}
	need(c.DatabaseURL != "", "DatabaseURL", "set")
	need(c.Sink != nil, "Sink", "set")
	need(len(c.Destination) <= 255, "Destination", "at most 255 bytes")
	need(c.PollInterval > 0, "PollInterval", "positive")
	need(c.Workers > 0 && c.Workers <= 32, "Workers", "from 1 to 32")
	need(c.BatchSize > 0 && c.BatchSize <= 100_000, "BatchSize", "from 1 to 100,000")
	need(c.BatchBytes > 0, "BatchBytes", "positive")
	need(c.RateLimit >= 0, "RateLimit", "positive, or zero for no limit")
	need(!c.AtMostOnce || c.Destination != "default", "Destination", `other than "default" with AtMostOnce, which can lose messages`)
	need(!c.AtMostOnce || transactional.Of(c.Sink) == nil, "AtMostOnce", "false with a sink that uses transactions")
	need(c.MaxAttempts > 0, "MaxAttempts", "positive")
	need(c.RetryMin > 0, "RetryMin", "positive")
	need(c.RetryMax >= c.RetryMin, "RetryMax", "at least RetryMin")
	need(c.ClaimTimeout >= time.Second && c.ClaimTimeout <= time.Hour, "ClaimTimeout", "from 1s to 1h")
	need(c.ShutdownTimeout > 0, "ShutdownTimeout", "positive")
	need(c.Retention >= RetainNone, "Retention", "positive, RetainForever or RetainNone")
	return errors.Join(problems...)
}
