// Package mqtt is the sink for MQTT 5 brokers. A message is confirmed by its
// PUBACK or PUBCOMP, unless the broker says that it had no subscriber.
package mqtt

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/pool"
)

var errClosed = errors.New("the MQTT sink is closed")

// Config holds the sink's settings.
type Config struct {
	// URL is mqtt://host:1883 or mqtts://host:8883, with no login in it.
	URL string

	// Credentials, if set, is called before each dial.
	Credentials func() (user, password string, err error)

	// ClientID starts each connection's client id, which ends in random
	// characters. The default is "relay".
	ClientID string

	// QoS is 1, the default, or 2.
	QoS int

	// AllowUnrouted lists topic filters, such as audit/#, whose messages count
	// as confirmed even when the broker reports no subscriber.
	AllowUnrouted []string

	// TLS configures mqtts:// connections.
	TLS *tls.Config
}

// Sink publishes to an MQTT broker. Each concurrent call has a connection to
// itself, because a broker may answer a bad message by closing it.
type Sink struct {
	cfg  Config // TLS is nil for mqtt://
	addr string

	life context.Context // ends with Close, and takes every socket with it
	end  context.CancelFunc

	idle  pool.Pool[*link]
	fatal fatalTopics

	acknowledged atomic.Pointer[time.Time] // when the broker last answered a publish
}

var _ sinks.Inspector = (*Sink)(nil)

// New checks the settings. It does not connect.
func New(cfg Config) (*Sink, error) {
	cfg.QoS, cfg.ClientID = cmp.Or(cfg.QoS, 1), cmp.Or(cfg.ClientID, "relay")
	s := &Sink{cfg: cfg}
	problems := []error{s.parseURL(), checkString("the client id", cfg.ClientID)}
	if cfg.QoS != 1 && cfg.QoS != 2 {
		problems = append(problems, errors.New("the QoS must be 1 or 2: at 0 the broker confirms nothing"))
	}
	for _, filter := range cfg.AllowUnrouted {
		problems = append(problems, checkFilter(filter))
	}
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// parseURL never quotes the URL, which may have a password in it by mistake.
func (s *Sink) parseURL() error {
	u, err := url.Parse(s.cfg.URL)
	if err != nil || u.Hostname() == "" || u.User != nil || len(u.Path) > 1 || u.RawQuery+u.Fragment != "" {
		u = &url.URL{}
	}
	port := "1883"
	switch u.Scheme {
	case "mqtt", "tcp":
		if s.cfg.TLS != nil {
			return errors.New("TLS is configured, but the URL would not use it: write mqtts://")
		}
	case "mqtts", "ssl", "tls":
		port, s.cfg.TLS = "8883", cmp.Or(s.cfg.TLS.Clone(), &tls.Config{})
		s.cfg.TLS.ServerName = cmp.Or(s.cfg.TLS.ServerName, u.Hostname())
	default:
		return errors.New("the URL must be mqtt://host:port or mqtts://host:port, with the user and password given apart")
	}
	s.addr = net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port))
	return nil
}

// Ready connects if no connection is idle.
func (s *Sink) Ready(ctx context.Context) error {
	l, err := s.acquire(ctx)
	if err == nil {
		s.idle.Put(l)
	}
	return err
}

// Close says goodbye on idle connections and cuts those in use.
func (s *Sink) Close() error {
	s.idle.Empty((*link).close)
	s.end()
	return nil
}

func (s *Sink) acquire(ctx context.Context) (*link, error) {
	if s.life.Err() != nil {
		return nil, errClosed
	}
	l, err := s.idle.Get(ctx, s.dial)
	if err != nil {
		return nil, fmt.Errorf("connect to the MQTT broker at %s: %w", s.addr, err)
	}
	return l, nil
}
