// Package rabbitmq is the sink for RabbitMQ, over AMQP 0-9-1. Messages are
// persistent, and confirmed only by an ack that came without a return.
package rabbitmq

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// ownExchange is the only exchange that the sink ever declares.
	ownExchange = "outbox"
	// maxIdle bounds the connections kept open between calls. Callers beyond it
	// would each log in anew, which costs the broker far more than their messages.
	maxIdle = 128
)

var errClosed = errors.New("the RabbitMQ sink is closed")

// Config holds the sink's settings.
type Config struct {
	// URLs are amqp:// or amqps:// addresses of one cluster, tried in turn.
	URLs []string

	// RefreshURLs, if set, is called before each dial and replaces URLs, so
	// that a rotated password is used. If it fails, the last good ones stay.
	RefreshURLs func() ([]string, error)

	// Exchange takes the messages that name none. The default is "outbox",
	// and "amq.default" names the broker's default exchange.
	Exchange string

	// AllowUnrouted lists topics that count as confirmed even when no queue
	// takes them. As in a binding, * is one word and # is any number of words.
	AllowUnrouted []string

	// TLS configures amqps:// connections. With a client certificate and no
	// user in the URL, the sink logs in by that certificate (EXTERNAL).
	TLS *tls.Config

	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// Sink publishes to RabbitMQ. Each concurrent call has a connection to itself,
// so that one call's failure, stall or cancellation does not touch another.
type Sink struct {
	exchange string
	unrouted patterns
	dialer   *dialer
	history  history

	life context.Context // ends with Close, and takes every socket with it
	end  context.CancelFunc

	mu     sync.Mutex
	idle   []*link
	busy   int
	closed bool
}

var _ sinks.Sink = (*Sink)(nil)

// New checks the settings. It does not connect.
func New(cfg Config) (*Sink, error) {
	cfg.Exchange, cfg.Logger = cmp.Or(cfg.Exchange, ownExchange), cmp.Or(cfg.Logger, slog.Default())
	hosts, hostsErr := parseHosts(cfg.URLs, cfg.TLS)
	unrouted, patternsErr := parsePatterns(cfg.AllowUnrouted)
	if err := errors.Join(hostsErr, patternsErr, checkShort("the exchange name", cfg.Exchange)); err != nil {
		return nil, err
	}
	s := &Sink{exchange: cfg.Exchange, unrouted: unrouted, dialer: &dialer{cfg: cfg, hosts: hosts}}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// Ready connects if no connection is open. The broker announces an alarm only
// to connections that publish, so Ready reports it from the first Publish on.
func (s *Sink) Ready(ctx context.Context) error {
	s.mu.Lock()
	err := s.review(ctx)
	connected := len(s.idle)+s.busy > 0
	s.mu.Unlock()
	if err != nil || connected {
		return err
	}
	l, err := s.acquire(ctx)
	if err == nil {
		s.release(l)
	}
	return err
}

// Publish sends the batch and waits for the broker's answers.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	return newDelivery(ctx, s, batch).run(ctx)
}

// Close says goodbye on idle connections and cuts those in use.
func (s *Sink) Close() error {
	s.mu.Lock()
	idle := s.idle
	s.idle, s.closed = nil, true
	s.mu.Unlock()

	var wg sync.WaitGroup
	for _, l := range idle {
		wg.Go(l.close)
	}
	wg.Wait()
	s.end()
	return nil
}

// review drops idle links that are of no more use, and returns the reason why
// publishing cannot work now, if there is one. The caller holds s.mu.
func (s *Sink) review(ctx context.Context) error {
	if s.closed {
		return errClosed
	}
	var blocked error
	s.idle = slices.DeleteFunc(s.idle, func(l *link) bool {
		// A blocked link stays, since only it will hear that the alarm is over.
		err := l.blocked()
		if l.conn.IsClosed() || (err == nil && l.spent) {
			l.cut()
			return true
		}
		if err != nil {
			blocked = err
		}
		return false
	})
	if blocked != nil {
		return blocked
	}
	return ctx.Err()
}

func (s *Sink) acquire(ctx context.Context) (*link, error) {
	s.mu.Lock()
	if err := s.review(ctx); err != nil {
		s.mu.Unlock()
		return nil, err
	}
	if last := len(s.idle) - 1; last >= 0 {
		defer s.mu.Unlock()
		l := s.idle[last]
		s.idle = slices.Delete(s.idle, last, last+1)
		s.busy++
		return l, nil
	}
	s.mu.Unlock()
	return s.dial(ctx)
}

// dial acquires a new link.
func (s *Sink) dial(ctx context.Context) (*link, error) {
	l, err := s.dialer.dial(ctx, s.life)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy++
	return l, nil
}

func (s *Sink) release(l *link) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy--
	if s.closed || (l.blocked() == nil && (l.spent || len(s.idle) >= maxIdle)) {
		l.cut()
		return
	}
	s.idle = append(s.idle, l)
}

// retireIdle is for when the broker has gone silent, which idle links have yet to notice.
func (s *Sink) retireIdle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.idle {
		l.spent = true
	}
}
