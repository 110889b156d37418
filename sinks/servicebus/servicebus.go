// Package servicebus is the sink for Azure Service Bus. It is experimental: it
// has run against a local AMQP 1.0 peer, and never against Azure.
package servicebus

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/pool"
)

// probeEntity need not exist: "not found" also shows that the login works.
const probeEntity = "outbox-relay-probe"

var errClosed = errors.New("the Service Bus sink is closed")

// Config holds the sink's settings: a connection string, or a namespace and a credential.
type Config struct {
	ConnectionString string

	// Namespace is a host, such as shop.servicebus.windows.net.
	Namespace  string
	Credential azcore.TokenCredential

	// Entity, a queue or topic, takes every message. The default is the
	// connection string's EntityPath, or else each message's topic.
	Entity string

	// TLS replaces the default settings.
	TLS *tls.Config
}

// Sink publishes to Service Bus. Each concurrent call has a connection to itself.
type Sink struct {
	cfg  Config // TLS is nil for the emulator
	addr string
	idle pool.Pool[*link]

	life context.Context // ends with Close, and takes every socket with it
	end  context.CancelFunc
}

var _ sinks.Inspector = (*Sink)(nil)

// New checks the settings. It does not connect.
func New(cfg Config) (*Sink, error) {
	if (cfg.ConnectionString == "") == (cfg.Namespace == "") || (cfg.Namespace == "") != (cfg.Credential == nil) {
		return nil, errors.New("expected either a connection string, or a namespace with a credential")
	}
	fields := map[string]string{"endpoint": "sb://" + cfg.Namespace}
	for field := range strings.SplitSeq(cfg.ConnectionString, ";") {
		name, value, _ := strings.Cut(field, "=")
		fields[strings.ToLower(name)] = value
	}
	// The parsers' errors could quote the key.
	endpoint, err := url.Parse(fields["endpoint"])
	if err == nil && cfg.ConnectionString != "" {
		_, err = azservicebus.NewClientFromConnectionString(cfg.ConnectionString, nil)
	}
	if err != nil || endpoint.Hostname() == "" || len(endpoint.Path) > 1 {
		return nil, errors.New("expected a namespace such as shop.servicebus.windows.net, " +
			"or a connection string such as Endpoint=sb://HOST/;SharedAccessKeyName=NAME;SharedAccessKey=KEY")
	}
	if cfg.Entity = cmp.Or(cfg.Entity, fields["entitypath"]); cfg.Entity != "" && !entityName.MatchString(cfg.Entity) {
		return nil, errEntityName
	}
	port := "5671"
	cfg.TLS = cmp.Or(cfg.TLS.Clone(), &tls.Config{})
	cfg.TLS.ServerName = cmp.Or(cfg.TLS.ServerName, endpoint.Hostname())
	if emulator, _ := strconv.ParseBool(fields["usedevelopmentemulator"]); emulator {
		port, cfg.TLS = "5672", nil
	}
	s := &Sink{cfg: cfg, addr: net.JoinHostPort(endpoint.Hostname(), cmp.Or(endpoint.Port(), port))}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// Ready connects if no connection is idle.
func (s *Sink) Ready(ctx context.Context) error {
	l, err := s.acquire(ctx)
	if err != nil {
		return err
	}
	defer s.idle.Put(l)
	if l.proven {
		return nil
	}
	// A key for some entities only is turned away from the probe.
	if _, err := l.sender(ctx, cmp.Or(s.cfg.Entity, probeEntity)); err != nil && (s.cfg.Entity != "" || !missing(err) && !denied(err)) {
		l.Cut()
		return fmt.Errorf("connect to Service Bus at %s: %w", s.addr, err)
	}
	l.proven = true
	return nil
}

// Close cuts every connection.
func (s *Sink) Close() error {
	s.end()
	return nil
}

func (s *Sink) acquire(ctx context.Context) (*link, error) {
	if s.life.Err() != nil {
		return nil, errClosed
	}
	return s.idle.Get(ctx, s.newLink)
}
