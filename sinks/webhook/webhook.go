// Package webhook is the sink that posts each message to one HTTP endpoint,
// signed by the Standard Webhooks scheme.
package webhook

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

var errClosed = errors.New("the webhook sink is closed")

// Config holds the sink's settings.
type Config struct {
	// Endpoint is called by New and by each Ready, so its secrets can rotate.
	Endpoint func() (Endpoint, error)

	// Timeout bounds a request, as does its call's deadline.
	// The default is 10 seconds.
	Timeout time.Duration

	// Concurrency is the most requests in flight. The default is 64.
	Concurrency int

	// TLS may bring a private authority or a client certificate.
	TLS *tls.Config
}

// Sink posts to an endpoint. See BatchSize for the relay's setting of that name.
type Sink struct {
	cfg Config
	// It is used without an http.Client, which follows redirects and puts the URL in errors.
	transport *http.Transport
	target    atomic.Pointer[target]
	reachable atomic.Bool
	gate      *gate
	history   history

	life context.Context // ends with Close, and takes every request with it
	end  context.CancelFunc
}

var _ sinks.Inspector = (*Sink)(nil)

// New checks the settings. It does not connect.
func New(cfg Config) (*Sink, error) {
	if cfg.Endpoint == nil || cfg.Timeout < 0 || cfg.Concurrency < 0 {
		return nil, errors.New("a webhook needs an endpoint, and no negative timeout or concurrency")
	}
	cfg.Timeout, cfg.Concurrency = cmp.Or(cfg.Timeout, 10*time.Second), cmp.Or(cfg.Concurrency, 64)
	s := &Sink{cfg: cfg, gate: newGate(cfg.Concurrency), transport: &http.Transport{
		Proxy:                  http.ProxyFromEnvironment,
		TLSClientConfig:        cfg.TLS.Clone(),
		TLSHandshakeTimeout:    cfg.Timeout,
		MaxIdleConnsPerHost:    cfg.Concurrency,
		IdleConnTimeout:        30 * time.Second,
		MaxResponseHeaderBytes: 256 << 10,
		DisableCompression:     true,
		DialContext:            (&net.Dialer{Timeout: cfg.Timeout}).DialContext,
		Protocols:              new(http.Protocols),
	}}
	// The HTTP/2 client repeats some requests by itself, and one dead connection would fail them all.
	s.transport.Protocols.SetHTTP1(true)
	if err := s.refresh(); err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// BatchSize returns the largest batch with which that many workers can start
// all their requests at once. With more, a slow endpoint has the rest pushed
// back, and at-most-once messages, which cannot be, exceed Concurrency.
func (s *Sink) BatchSize(workers int) int { return max(1, s.cfg.Concurrency/workers) }

// Ready fails while the endpoint has asked for a pause. At the start and after
// a lost connection it connects, but sends no request.
func (s *Sink) Ready(ctx context.Context) error {
	if s.life.Err() != nil {
		return errClosed
	}
	if err := cmp.Or(s.refresh(), s.gate.paused()); err != nil || s.reachable.Load() {
		return err
	}
	err := s.connect(ctx)
	s.reachable.Store(err == nil)
	return err
}

func (s *Sink) refresh() error {
	endpoint, err := s.cfg.Endpoint()
	if err != nil {
		return err
	}
	if known := s.target.Load(); known != nil && known.from.equal(endpoint) {
		return nil
	}
	t, err := newTarget(endpoint)
	if err != nil {
		return err
	}
	if s.cfg.TLS != nil && t.url.Scheme != "https" {
		return errors.New("the URL is not encrypted: expected https://, since TLS settings are given")
	}
	s.target.Store(t)
	s.reachable.Store(false)
	return nil
}

func (s *Sink) connect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.cfg.Timeout)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	t := s.target.Load()
	conn, err := s.transport.NewClientConn(ctx, t.url.Scheme, t.address)
	if err != nil {
		return t.unreachable(err)
	}
	_ = conn.Close()
	return nil
}

// Close ends the requests in flight.
func (s *Sink) Close() error {
	s.end()
	s.transport.CloseIdleConnections()
	return nil
}
