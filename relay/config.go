package relay

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// Values of Config.Retention that are not a length of time.
const (
	RetainForever time.Duration = engine.RetainForever // never delete
	RetainNone    time.Duration = engine.RetainNone    // delete on confirm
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
	// Schema is the name of the outbox's schema, without quotes ("outbox").
	Schema string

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

func (c Config) forEngine() engine.Config {
	return engine.Config{
		DatabaseURL: c.DatabaseURL, ListenDatabaseURL: c.ListenDatabaseURL, BeforeConnect: c.BeforeConnect, BeforeListen: c.BeforeListen,
		Schema: c.Schema, Sink: c.Sink, Destination: c.Destination, PollOnly: c.PollOnly, PollInterval: c.PollInterval,
		Workers: c.Workers, BatchSize: c.BatchSize, BatchBytes: c.BatchBytes, RateLimit: c.RateLimit,
		AtMostOnce: c.AtMostOnce, MaxAttempts: c.MaxAttempts, RetryMin: c.RetryMin, RetryMax: c.RetryMax, SkipDead: c.SkipDead,
		ClaimTimeout: c.ClaimTimeout, ShutdownTimeout: c.ShutdownTimeout, Retention: c.Retention, Logger: c.Logger,
	}
}
