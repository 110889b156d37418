// Package nats is the sink for NATS JetStream. A message is confirmed by the
// acknowledgement of the stream that stored it.
package nats

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/pool"
)

var errClosed = errors.New("the NATS sink is closed")

// Config holds the sink's settings.
type Config struct {
	// URL lists servers of one cluster, with commas between them. Each is
	// nats://, tls://, ws:// or wss://, and may have user:password@ or token@.
	URL string

	// ReadURL, if set, takes the place of URL and is called before each dial.
	ReadURL func() (string, error)

	// Login, if set, is called before each dial.
	Login func() (Login, error)

	// TLS, if set, makes every connection need TLS, whatever its scheme.
	TLS *tls.Config

	// TLSFirst is for servers that have handshake_first.
	TLSFirst bool

	// Domain is the streams' JetStream domain, where that is not the server's own.
	Domain string

	// InboxPrefix starts the subjects on which answers come. The default is _INBOX.
	InboxPrefix string
}

// Sink publishes to JetStream. Each concurrent call has a connection to
// itself, because only closing it ends a write that is stuck.
type Sink struct {
	cfg Config
	api string // what the subjects of JetStream's API start with

	life context.Context // ends with Close, and takes every socket with it
	end  context.CancelFunc

	idle      pool.Pool[*link]
	preferred atomic.Int64 // the index of the server to dial first
	silent    silentSubjects
}

var _ sinks.Inspector = (*Sink)(nil)

// New checks the settings. It does not connect.
func New(cfg Config) (*Sink, error) {
	cfg.InboxPrefix = cmp.Or(cfg.InboxPrefix, "_INBOX")
	s := &Sink{cfg: cfg, api: "$JS.API."}
	_, _, err := s.access()
	if !isLiteral(cfg.InboxPrefix) {
		err = errors.Join(err, errors.New("the inbox prefix must be a subject with no wildcard and no dot at its end, such as _INBOX_relay"))
	}
	if cfg.Domain != "" {
		s.api = "$JS." + cfg.Domain + ".API."
		if !isLiteral(cfg.Domain) || strings.Contains(cfg.Domain, ".") {
			err = errors.Join(err, errors.New("the JetStream domain must be one word, such as hub"))
		}
	}
	if err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// Ready connects if no connection is idle.
func (s *Sink) Ready(ctx context.Context) error {
	l, err := s.acquire(ctx)
	if err == nil {
		s.idle.Put(l)
	}
	return err
}

// Close cuts every connection. NATS has no goodbye.
func (s *Sink) Close() error {
	s.end()
	return nil
}

func (s *Sink) acquire(ctx context.Context) (*link, error) {
	if s.life.Err() != nil {
		return nil, errClosed
	}
	l, err := s.idle.Get(ctx, s.dial)
	if err != nil {
		return nil, fmt.Errorf("connect to NATS: %w", err)
	}
	return l, nil
}

// leave gives up a link's server, so that the next dial starts with another.
func (s *Sink) leave(l *link) {
	l.Cut()
	s.idle.Empty((*link).Cut) // they are no better off, and may not know it yet
	s.preferred.CompareAndSwap(l.server, l.server+1)
}
