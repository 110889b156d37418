package rabbitmq

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// requestTimeout bounds a dial or a request whose context does not.
	requestTimeout = 30 * time.Second
	// failoverTimeout bounds a dial when there are other hosts to try.
	failoverTimeout = 5 * time.Second
)

// host is one checked URL. Only addr may be shown.
type host struct {
	url       string
	addr      string
	uri       amqp.URI
	anonymous bool
}

func parseHosts(urls []string, tlsConfig *tls.Config) ([]host, error) {
	if len(urls) == 0 {
		return nil, errors.New("no RabbitMQ URL is given")
	}
	hosts := make([]host, len(urls))
	var errs []error
	for i, text := range urls {
		var err error
		if hosts[i], err = parseHost(strings.TrimSpace(text), tlsConfig); err != nil {
			errs = append(errs, fmt.Errorf("RabbitMQ URL %d: %w", i+1, err))
		}
	}
	return hosts, errors.Join(errs...)
}

// parseHost never passes on a parser's error, which would quote the password.
func parseHost(text string, tlsConfig *tls.Config) (host, error) {
	malformed := errors.New("expected amqp://user:password@host:port/vhost or amqps://…, " +
		"with any of @ / ? # % and space in the user, password or vhost percent-encoded")
	uri, err := amqp.ParseURI(text)
	if err != nil {
		return host{}, malformed
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" {
		return host{}, malformed
	}
	// An @ after the host means that part of a password was read as the host.
	_, rest, _ := strings.Cut(text, "//")
	if end := strings.IndexAny(rest, "/?#"); end >= 0 && strings.Contains(rest[end:], "@") {
		return host{}, malformed
	}
	for _, mechanism := range uri.AuthMechanism {
		switch strings.ToUpper(mechanism) {
		case "PLAIN", "AMQPLAIN", "EXTERNAL":
		default:
			return host{}, errors.New("auth_mechanism must be plain, amqplain or external")
		}
	}
	if tlsConfig != nil && uri.Scheme != "amqps" {
		return host{}, errors.New("TLS is configured, but amqp:// would not use it: write amqps://")
	}
	addr := net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port))
	return host{url: text, addr: addr, uri: uri, anonymous: u.User == nil}, nil
}

// dialer connects to the first host that answers, and then stays with it.
type dialer struct {
	cfg Config

	mu        sync.Mutex
	hosts     []host
	first     int
	announced string // the host last logged as connected
}

// dial returns a link that lasts until life ends at the latest.
func (d *dialer) dial(ctx, life context.Context) (*link, error) {
	hosts, first := d.refresh()
	var failures error
	for n := range hosts {
		i := (first + n) % len(hosts)
		l, err := d.connect(ctx, life, hosts[i], len(hosts) > 1)
		d.note(i, hosts[i].addr, err)
		if err == nil {
			return l, nil
		}
		err = fmt.Errorf("connect to RabbitMQ at %s: %w", hosts[i].addr, err)
		if failures != nil {
			err = fmt.Errorf("%w; %w", failures, err)
		}
		if failures = err; ctx.Err() != nil {
			break
		}
	}
	return nil, failures
}

func (d *dialer) refresh() ([]host, int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.cfg.RefreshURLs == nil {
		return d.hosts, d.first
	}
	var hosts []host
	urls, err := d.cfg.RefreshURLs()
	if err == nil {
		hosts, err = parseHosts(urls, d.cfg.TLS)
	}
	if err == nil {
		d.hosts = hosts
	} else {
		d.cfg.Logger.Warn("cannot refresh the RabbitMQ URLs; using the last good ones", "error", err)
	}
	return d.hosts, d.first
}

// note moves past a failed host even when the caller has run out of time, so
// that a silent host cannot use up every attempt.
func (d *dialer) note(i int, addr string, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil {
		d.first, d.announced = i+1, ""
		return
	}
	if d.announced != addr {
		d.cfg.Logger.Info("connected to RabbitMQ", "host", addr)
	}
	d.first, d.announced = i, addr
}

func (d *dialer) connect(ctx, life context.Context, h host, hasOthers bool) (*link, error) {
	timeout := requestTimeout
	if h.uri.ConnectionTimeout > 0 {
		timeout = time.Duration(h.uri.ConnectionTimeout) * time.Millisecond
	} else if hasOthers {
		timeout = failoverTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer context.AfterFunc(life, cancel)()

	raw, err := new(net.Dialer).DialContext(ctx, "tcp", h.addr)
	if err != nil {
		return nil, err
	}
	l := &link{socket: newSocket(life, raw), headers: amqp.Table{}}
	err = l.request(ctx, func() (err error) {
		l.conn, err = amqp.DialConfig(h.url, d.amqpConfig(h, l.socket))
		return err
	})
	if err == nil {
		go l.watch(l.conn.NotifyBlocked(make(chan amqp.Blocking, 1)))
		if d.cfg.Exchange == ownExchange {
			// Now, so that consumers can bind to it before the first message.
			err = l.ensureExchange(ctx)
		}
	}
	if channelError(err) != nil && l.conn != nil && !l.conn.IsClosed() {
		d.cfg.Logger.Warn("cannot check or declare the exchange", "exchange", ownExchange, "error", err)
	} else if err != nil {
		l.cut()
		return nil, err
	}
	return l, nil
}

func (d *dialer) amqpConfig(h host, conn net.Conn) amqp.Config {
	config := amqp.Config{
		Dial:            func(string, string) (net.Conn, error) { return conn, nil },
		Properties:      amqp.NewConnectionProperties(),
		TLSClientConfig: d.cfg.TLS.Clone(), // the client writes the host's name into it
	}
	config.Properties.SetClientConnectionName("outbox-relay")
	hasCertificate := h.uri.CertFile != ""
	if c := config.TLSClientConfig; c != nil {
		hasCertificate = len(c.Certificates) > 0 || c.GetClientCertificate != nil
		if c.ServerName == "" {
			c.ServerName = h.uri.ServerName
		}
	}
	if hasCertificate && h.anonymous && h.uri.AuthMechanism == nil {
		config.SASL = []amqp.Authentication{&amqp.ExternalAuth{}}
	}
	return config
}
