package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

// Config describes one consumer. Consumer is required; any other field left at
// zero takes the default in its comment.
type Config struct {
	// Consumer names the effect, such as "billing". All processes with one name
	// share one effect for each message, so a new name runs old messages again.
	Consumer string
	// Identity covers messages without an id (RequireID).
	Identity Identity

	// MaxAttempts is how often the handler may fail before the message is parked
	// for an operator. Left at zero, five quick attempts are followed by those of
	// the SQL function inbox.configure, which by default span about an hour. An
	// outage of the database costs no attempt.
	MaxAttempts int
	// RetryMin (200ms) and RetryMax (10s) bound the doubling wait between quick attempts.
	RetryMin, RetryMax time.Duration
	// Timeout bounds one attempt, with its transaction (30s).
	Timeout time.Duration
	// Isolation is that of the handler's transaction (read committed). A
	// serialization failure or a deadlock is retried, and a message's first 20
	// cost no attempt.
	Isolation pgx.TxIsoLevel

	// SkipParked lets a key go on past its parked message, giving up their
	// order. Otherwise its later messages are parked too, and follow by themselves.
	SkipParked bool
	// AllowOldReplays runs a message that `relay replay` sent even when it is
	// older than the claims that are kept, at the risk of a second effect.
	AllowOldReplays bool

	// Cache, if set, spares the database a transaction for most duplicates.
	Cache Cache
	// Logger takes the log (slog.Default()).
	Logger *slog.Logger
	// Metrics, if set, gets the collectors. Several consumers can share one.
	Metrics prometheus.Registerer

	heals bool // MaxAttempts was left at zero
}

// Cache remembers claims that have committed. It may forget or fail at any
// time, and then only says that it does not know; the database decides.
type Cache interface {
	// Lookup returns what Remember was given for the message.
	Lookup(ctx context.Context, consumer, messageID string) (digest string, known bool)
	// Remember is called only after the commit.
	Remember(ctx context.Context, consumer, messageID, digest string)
}

var sqlLevels = map[pgx.TxIsoLevel]sql.IsolationLevel{
	pgx.ReadCommitted:  sql.LevelReadCommitted,
	pgx.RepeatableRead: sql.LevelRepeatableRead,
	pgx.Serializable:   sql.LevelSerializable,
}

func (c Config) withDefaults() Config {
	c.heals = c.MaxAttempts == 0
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 5)
	c.RetryMin = cmp.Or(c.RetryMin, 200*time.Millisecond)
	c.RetryMax = cmp.Or(c.RetryMax, max(c.RetryMin, 10*time.Second))
	c.Timeout = cmp.Or(c.Timeout, 30*time.Second)
	c.Isolation = cmp.Or(c.Isolation, pgx.ReadCommitted)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c
}

func (c Config) validate() error {
	var problems []error
	need := func(ok bool, field, expected string) {
		if !ok {
			problems = append(problems, fmt.Errorf("inbox: Config.%s must be %s", field, expected))
		}
	}
	_, knownLevel := sqlLevels[c.Isolation]
	need(c.Consumer != "" && len(c.Consumer) <= 255 && inboxdb.IsText(c.Consumer), "Consumer", "text of 1 to 255 bytes")
	need(c.Identity >= RequireID && c.Identity <= JSONDigest, "Identity", "RequireID, BodyDigest or JSONDigest")
	need(c.MaxAttempts > 0, "MaxAttempts", "positive")
	need(c.RetryMin > 0, "RetryMin", "positive")
	need(c.RetryMax >= c.RetryMin, "RetryMax", "at least RetryMin")
	need(c.Timeout > 0 && c.Timeout <= 24*time.Hour, "Timeout", "positive and at most 24h")
	need(knownLevel, "Isolation", "pgx.ReadCommitted, pgx.RepeatableRead or pgx.Serializable")
	return errors.Join(problems...)
}
