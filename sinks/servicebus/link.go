package servicebus

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
)

const (
	attachTimeout = 30 * time.Second
	// senderLife is less than the ten idle minutes after which Service Bus detaches one.
	senderLife = 5 * time.Minute
	maxSenders = 256
)

// link is one client on one socket, which the sink dials itself: the SDK
// cannot otherwise be made to give up a silent connection.
type link struct {
	client  *azservicebus.Client
	senders map[string]sender
	proven  bool // Service Bus has answered
	// sealed forbids attaching. Even with retries off, the SDK answers a
	// detach by attaching anew and sending the message again.
	sealed atomic.Bool
	// ended records that Service Bus ended a sender, or more, with an error. The SDK
	// can report that as if each message in flight had been rejected.
	ended atomic.Bool

	life context.Context
	cut  context.CancelFunc
}

type sender struct {
	*azservicebus.Sender
	used time.Time
}

func (s *Sink) newLink(context.Context) (l *link, err error) {
	l = &link{senders: map[string]sender{}}
	l.life, l.cut = context.WithCancel(s.life)
	options := &azservicebus.ClientOptions{
		ApplicationID: "outbox-relay",
		RetryOptions:  azservicebus.RetryOptions{MaxRetries: -1, RetryDelay: -1},
		// Despite its name, the SDK speaks plain AMQP on whatever this returns.
		NewWebSocketConn: func(ctx context.Context, _ azservicebus.NewWebSocketConnArgs) (net.Conn, error) {
			return l.dial(ctx, s.addr, s.cfg.TLS)
		},
	}
	if s.cfg.Credential != nil {
		l.client, err = azservicebus.NewClient(s.cfg.Namespace, boundCredential{s.cfg.Credential, l.life}, options)
	} else {
		l.client, err = azservicebus.NewClientFromConnectionString(s.cfg.ConnectionString, options)
	}
	if err != nil {
		l.cut()
		return nil, err
	}
	context.AfterFunc(l.life, func() { _ = l.client.Close(l.life) }) // stops its token renewals
	return l, nil
}

func (l *link) Lost() bool { return l.life.Err() != nil }
func (l *link) Cut()       { l.cut() }

func (l *link) dial(ctx context.Context, addr string, tlsConfig *tls.Config) (net.Conn, error) {
	if l.Lost() {
		return nil, net.ErrClosed
	}
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(l.life, func() { _ = raw.Close() })
	if tlsConfig != nil {
		return &socket{Conn: tls.Client(raw, tlsConfig), link: l}, nil
	}
	return &socket{Conn: raw, link: l}, nil
}

// sender returns one that is attached.
func (l *link) sender(ctx context.Context, entity string) (_ *azservicebus.Sender, err error) {
	if !entityName.MatchString(entity) {
		return nil, errEntityName
	}
	ctx, cancel := context.WithTimeout(ctx, attachTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, l.cut)()
	if known, ok := l.senders[entity]; ok && time.Since(known.used) < senderLife {
		l.senders[entity] = sender{known.Sender, time.Now()}
		return known.Sender, nil
	}
	l.forget(ctx, entity)
	fresh, err := l.client.NewSender(entity, nil)
	if err != nil {
		return nil, err
	}
	l.senders[entity] = sender{fresh, time.Now()}
	// The one call that attaches and sends nothing.
	if _, err := fresh.NewMessageBatch(ctx, nil); err != nil {
		l.forget(ctx, entity)
		return nil, cmp.Or(ctx.Err(), err)
	}
	l.proven = true
	return fresh, nil
}

func (l *link) forget(ctx context.Context, entity string) {
	if known, ok := l.senders[entity]; ok {
		delete(l.senders, entity)
		_ = known.Close(ctx)
	}
}

// boundCredential gives a deadline to the SDK's token requests, which have none.
type boundCredential struct {
	azcore.TokenCredential
	life context.Context
}

func (c boundCredential) GetToken(_ context.Context, options policy.TokenRequestOptions) (azcore.AccessToken, error) {
	ctx, cancel := context.WithTimeout(c.life, attachTimeout)
	defer cancel()
	return c.TokenCredential.GetToken(ctx, options)
}
