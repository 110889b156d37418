// Package rabbitmq feeds an inbox from a RabbitMQ queue.
package rabbitmq

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/internal/lanes"
	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
	"github.com/outboxrelay/outbox-relay/inbox/internal/source"
	"github.com/outboxrelay/outbox-relay/internal/feed"
	"github.com/outboxrelay/outbox-relay/internal/wait"
	sink "github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
)

const defaultPrefetch = 256

var reconnect = retry.Backoff{Min: 100 * time.Millisecond, Max: 5 * time.Second}

// Config says what to consume. URLs and Queue are required; any other field
// left at zero takes the default in its comment.
type Config struct {
	// URLs are the amqp:// or amqps:// addresses of one cluster, tried in turn.
	URLs []string
	// RefreshURLs, if set, is asked for the URLs before each connection, so that a password can rotate.
	RefreshURLs func() ([]string, error)
	// Queue is the name of a queue that you declare, and not of a stream. Consume waits for it.
	Queue string
	// Workers is how many messages are processed at once (16).
	Workers int
	// Prefetch is how many unacknowledged messages the consumer holds (256).
	// RabbitMQ has no such limit in bytes, so lower it for large messages.
	Prefetch int
	// TLS is for amqps:// (the system's roots).
	TLS *tls.Config
	// Logger takes the log (slog.Default()).
	Logger *slog.Logger
}

func (c Config) validate() error {
	if c.Queue == "" || len(c.Queue) > math.MaxUint8 {
		return errors.New("Config.Queue must have 1 to 255 bytes")
	}
	if c.Prefetch < 0 || c.Prefetch > math.MaxUint16 {
		return errors.New("Config.Prefetch must be from 0 to 65535")
	}
	// The sink checks URLs without connecting, and without quoting a password.
	checked, err := sink.New(sink.Config{URLs: c.URLs, TLS: c.TLS})
	if err != nil {
		return err
	}
	return checked.Close()
}

// Consume gives p the queue's messages, keys in parallel and each key in order,
// and acknowledges each after p has settled it. It runs p.Run too, and
// reconnects for as long as it takes.
//
// When ctx ends, Consume finishes the attempts that have begun and returns nil.
// It returns an error only for a bad Config, for a stream, or when p fails.
func Consume(ctx context.Context, config Config, p inbox.Processor) error {
	if err := config.validate(); err != nil {
		return fmt.Errorf("inbox/rabbitmq: %w", err)
	}
	config.Prefetch = cmp.Or(config.Prefetch, defaultPrefetch)
	config.Logger = cmp.Or(config.Logger, slog.Default()).With("queue", config.Queue)
	receiver, _ := p.(feed.Receiver)
	return lanes.Run(source.With(ctx, "rabbitmq"), p, config.Workers, func(ctx context.Context, pool *lanes.Pool) error {
		careful := false
		for turn, failures := 0, 0; ctx.Err() == nil; turn++ {
			s := &subscription{log: config.Logger, careful: careful, prefetch: config.Prefetch, receiver: receiver}
			switch err := s.subscribe(ctx, config.url(turn), config); {
			case err == nil:
				if s.serve(ctx, pool) {
					failures = 0
				}
				careful = s.careful
			case isStream(err):
				return fmt.Errorf("inbox/rabbitmq: %q is a stream, where a restart would skip what came meanwhile: consume a quorum queue", config.Queue)
			case ctx.Err() == nil:
				s.note(err)
				config.Logger.Warn("cannot consume from RabbitMQ; trying again", "error", err)
			}
			failures++
			_ = wait.For(ctx, reconnect.After(failures))
		}
		return nil
	})
}

// url keeps to the last good URLs while fresh ones cannot be had.
func (c *Config) url(turn int) string {
	if c.RefreshURLs != nil {
		fresh := *c
		var err error
		if fresh.URLs, err = c.RefreshURLs(); err == nil {
			err = fresh.validate()
		}
		if err == nil {
			c.URLs = fresh.URLs
		} else {
			c.Logger.Warn("cannot refresh the RabbitMQ URLs; using the last ones", "error", err)
		}
	}
	return strings.TrimSpace(c.URLs[turn%len(c.URLs)])
}
