package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Values of Config.Retention that are not a length of time.
const (
	RetainForever time.Duration = -1 // never delete
	RetainNone    time.Duration = -2 // delete on confirm
)

// Config describes one relay. DatabaseURL and Sink are required; any other
// field left at zero takes the default in its comment.
type Config struct {
	// DatabaseURL is a PostgreSQL URL or keyword string. It may point at a
	// transaction pooler.
	DatabaseURL string
	// ListenDatabaseURL is a direct address for LISTEN (DatabaseURL).
	ListenDatabaseURL string
	// BeforeConnect may change each new connection's settings, for example to
	// supply a rotated password. BeforeListen does the same for connections
	// to ListenDatabaseURL, when that is set.
	BeforeConnect, BeforeListen func(context.Context, *pgx.ConnConfig) error

	// Sink takes the messages. The caller closes it after Run returns.
	Sink sinks.Sink
	// Destination selects the rows that this relay serves ("default").
	Destination string

	// PollOnly turns LISTEN/NOTIFY off.
	PollOnly bool
	// PollInterval is the longest idle wait (1s).
	PollInterval time.Duration

	// Workers is how many batches are in flight at once (4, at most 32). Each
	// uses one database connection.
	Workers int
	// BatchSize bounds a batch in rows (1,000, at most 100,000).
	BatchSize int
	// BatchBytes bounds a batch in bytes (4 MiB). A larger row goes alone.
	BatchBytes int64
	// RateLimit is the most messages that this relay publishes in a second (no limit).
	RateLimit int

	// AtMostOnce marks each row unconfirmed before its publish and never sends
	// it again, so a failure loses it. The destination "default" refuses it.
	AtMostOnce bool
	// MaxAttempts is how many refusals make a message dead (20).
	MaxAttempts int
	// RetryMin (1s) and RetryMax (5m) bound the doubling wait after a refusal.
	RetryMin, RetryMax time.Duration
	// SkipDead lets a key go on past its dead message, giving up their order.
	SkipDead bool

	// ClaimTimeout is how long a frozen relay can keep work from the others
	// (30s, from 1s to 1h). A publish may take half of it.
	ClaimTimeout time.Duration
	// ShutdownTimeout is how long Run may take to return once its context
	// has ended (8s).
	ShutdownTimeout time.Duration
	// Retention is how long rows stay once they are final (7 days), or
	// RetainForever or RetainNone.
	Retention time.Duration

	// Logger takes the relay's log (slog.Default()).
	Logger *slog.Logger
	// Metrics, if set, gets the relay's collectors.
	Metrics prometheus.Registerer
}

func (c Config) withDefaults() Config {
	if c.ListenDatabaseURL == "" {
		c.ListenDatabaseURL, c.BeforeListen = c.DatabaseURL, c.BeforeConnect
	}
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
	need(c.MaxAttempts > 0, "MaxAttempts", "positive")
	need(c.RetryMin > 0, "RetryMin", "positive")
	need(c.RetryMax >= c.RetryMin, "RetryMax", "at least RetryMin")
	need(c.ClaimTimeout >= time.Second && c.ClaimTimeout <= time.Hour, "ClaimTimeout", "from 1s to 1h")
	need(c.ShutdownTimeout > 0, "ShutdownTimeout", "positive")
	need(c.Retention >= RetainNone, "Retention", "positive, RetainForever or RetainNone")
	return errors.Join(problems...)
}
