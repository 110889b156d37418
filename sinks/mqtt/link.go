package mqtt

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
	"github.com/eclipse/paho.golang/paho/session/state"
)

const (
	dialTimeout    = 30 * time.Second
	goodbyeTimeout = time.Second
	// publishTimeout bounds a publish whose context does not.
	publishTimeout   = time.Hour
	keepAliveSeconds = 30
	// protocolMaxPacket is the most that a packet's length field can say.
	protocolMaxPacket = 1<<28 - 1
)

var (
	errLogin = errors.New("the broker refused the login")
	errQoS   = errors.New("the broker does not offer this QoS")
)

// link is one connection. Its MQTT session ends with it, so the client never
// sends an old message again by itself.
type link struct {
	client    *paho.Client
	session   *session
	maxPacket int
	used      bool

	life context.Context
	cut  context.CancelFunc // closes the socket, which alone ends a stuck write
}

func (s *Sink) dial(ctx context.Context) (*link, error) {
	hello, err := s.hello()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", s.addr)
	if err != nil {
		return nil, err
	}
	l := &link{session: &session{State: state.NewInMemory(), unrouted: map[uint16]bool{}}, maxPacket: protocolMaxPacket}
	l.life, l.cut = context.WithCancel(s.life)
	context.AfterFunc(l.life, func() { _ = socket.Close() })
	defer context.AfterFunc(ctx, l.cut)()

	conn := socket
	if s.cfg.TLS != nil {
		conn = tls.Client(socket, s.cfg.TLS)
	}
	l.client = paho.NewClient(paho.ClientConfig{Conn: packets.NewThreadSafeConn(conn), Session: l.session, PacketTimeout: publishTimeout})
	answer, err := l.client.Connect(ctx, hello)
	switch {
	case err == nil:
		err = l.learnLimits(answer.Properties, s.cfg.QoS)
	case answer != nil:
		err = fmt.Errorf("%w: %s", errLogin, reason(answer.ReasonCode))
	case ctx.Err() != nil:
		err = ctx.Err()
	}
	if err != nil {
		l.cut()
		return nil, err
	}
	go func() {
		<-l.client.Done()
		l.cut()
	}()
	return l, nil
}

func (s *Sink) hello() (*paho.Connect, error) {
	hello := &paho.Connect{
		// Two connections with one id would throw each other out.
		ClientID: s.cfg.ClientID + rand.Text()[:16], CleanStart: true, KeepAlive: keepAliveSeconds,
		// The client allocates for as many incoming messages as it allows.
		Properties: &paho.ConnectProperties{ReceiveMaximum: new(uint16(1)), RequestProblemInfo: true},
	}
	if s.cfg.Credentials == nil {
		return hello, nil
	}
	user, password, err := s.cfg.Credentials()
	hello.Username, hello.UsernameFlag = user, user != ""
	hello.Password, hello.PasswordFlag = []byte(password), password != ""
	return hello, err
}

func (l *link) learnLimits(limits *paho.ConnackProperties, qos int) error {
	if limits == nil {
		return nil
	}
	if limits.MaximumPacketSize != nil {
		l.maxPacket = int(min(*limits.MaximumPacketSize, protocolMaxPacket))
	}
	if limits.MaximumQoS != nil && int(*limits.MaximumQoS) < qos {
		return fmt.Errorf("%w: its highest is %d", errQoS, *limits.MaximumQoS)
	}
	return nil
}

func (l *link) Lost() bool { return l.life.Err() != nil }
func (l *link) Cut()       { l.cut() }

func (l *link) close() {
	defer time.AfterFunc(goodbyeTimeout, l.cut).Stop()
	_ = l.client.Disconnect(&paho.Disconnect{})
	l.cut()
}

// session keeps two answers of the broker that the client would drop or report too late.
type session struct {
	*state.State
	farewell atomic.Pointer[packets.Disconnect]
	unrouted map[uint16]bool // by packet id; only the client's reader uses it
}

// ConnectionLost runs before the waiting publishes fail.
func (s *session) ConnectionLost(farewell *packets.Disconnect) error {
	s.farewell.CompareAndSwap(nil, farewell)
	return s.State.ConnectionLost(farewell)
}

// PacketReceived moves "no subscribers" from a PUBREC to its PUBCOMP, the only
// one of the two that Publish returns.
func (s *session) PacketReceived(packet *packets.ControlPacket, incoming chan<- *packets.Publish) error {
	switch p := packet.Content.(type) {
	case *packets.Pubrec:
		if p.ReasonCode == noSubscribers {
			s.unrouted[p.PacketID] = true
		}
	case *packets.Pubcomp:
		if s.unrouted[p.PacketID] {
			p.ReasonCode = noSubscribers
			delete(s.unrouted, p.PacketID)
		}
	}
	return s.State.PacketReceived(packet, incoming)
}
