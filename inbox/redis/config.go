package redis

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/inbox"
)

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
