package nats

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	// dialTimeout is for each server.
	dialTimeout = 5 * time.Second
	// pingTimeout allows for the data that is on its way ahead of the ping.
	pingTimeout = 15 * time.Second
	// pingInterval lets an idle link notice a dead server, after two unanswered pings.
	pingInterval = 10 * time.Second
)

var errInbox = errors.New("the user may not subscribe to its inbox, where acknowledgements come")

// link is one connection. It never reconnects, so the client holds nothing back to send later.
type link struct {
	conn   *nats.Conn
	server int64 // its index among the URLs
	host   string
	inbox  string // what its reply subjects start with

	life context.Context
	cut  context.CancelCauseFunc // closes the socket

	mu       sync.Mutex
	serial   int
	open     map[string]*request // by reply subject
	progress chan struct{}
}

// dial stays with one server until it fails.
func (s *Sink) dial(ctx context.Context) (*link, error) {
	servers, login, err := s.access()
	if err != nil {
		return nil, err
	}
	var failures error
	first := s.preferred.Load()
	for n := range int64(len(servers)) {
		i := (first + n) % int64(len(servers))
		l, err := s.connect(ctx, servers[i], login)
		if err == nil {
			l.server = i
			s.preferred.Store(i)
			return l, nil
		}
		s.preferred.Store(i + 1) // this call may have no time left for it
		if err = fmt.Errorf("%s: %w", servers[i].Host, err); failures != nil {
			err = fmt.Errorf("%w; %w", failures, err)
		}
		if failures = err; ctx.Err() != nil {
			break
		}
	}
	return nil, failures
}

func (s *Sink) connect(ctx context.Context, server *url.URL, login nats.Option) (_ *link, err error) {
	l := &link{host: server.Host, open: map[string]*request{}, progress: make(chan struct{}, 1)}
	l.life, l.cut = context.WithCancelCause(s.life)
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	defer l.cutWith(ctx)()
	defer func() {
		if err != nil {
			l.cut(err)
			err = context.Cause(l.life)
		}
	}()

	l.conn, err = nats.Connect("", login, func(o *nats.Options) error {
		o.Servers, o.Name, o.InboxPrefix = []string{server.String()}, "outbox-relay", s.cfg.InboxPrefix
		o.Secure, o.TLSConfig, o.TLSHandshakeFirst = s.cfg.TLS != nil, s.cfg.TLS, s.cfg.TLSFirst
		o.AllowReconnect, o.Timeout, o.PingInterval = false, dialTimeout, pingInterval
		o.CustomDialer, o.SkipHostLookup = dialer{l}, true
		o.AsyncErrorCB = func(_ *nats.Conn, _ *nats.Subscription, err error) { l.onError(err) }
		o.ClosedCB = func(conn *nats.Conn) { l.cut(conn.LastError()) }
		return nil
	})
	if err != nil {
		return nil, err
	}
	context.AfterFunc(l.life, l.conn.Close)
	l.inbox = l.conn.NewInbox() + "."
	if _, err := l.conn.Subscribe(l.inbox+"*", l.onReply); err != nil {
		return nil, err
	}
	// Any other trouble, such as an election, may spare the streams.
	if _, err := s.askOne(ctx, l, question{subject: "INFO"}); errors.Is(err, errDisabled) {
		return nil, err
	}
	return l, context.Cause(l.life)
}

// dialer ties the client's socket to a link's life.
type dialer struct{ *link }

func (d dialer) Dial(network, address string) (net.Conn, error) {
	socket, err := new(net.Dialer).DialContext(d.life, network, address)
	if err != nil {
		d.cut(err) // the client would only say that it has no servers
		return nil, err
	}
	context.AfterFunc(d.life, func() { _ = socket.Close() })
	return socket, nil
}

func (l *link) Lost() bool { return l.life.Err() != nil }
func (l *link) Cut()       { l.cut(nil) }

// cutWith cuts the link if ctx ends before stop is called.
func (l *link) cutWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { l.cut(fmt.Errorf("no answer: %w", ctx.Err())) })
}
