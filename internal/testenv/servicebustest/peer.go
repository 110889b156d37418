// Package servicebustest stands in for Azure Service Bus.
package servicebustest

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/Azure/go-amqp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	Queue          = "orders"
	MaxMessageSize = 256 << 10
	plenty         = 1 << 30
)

// Peer plays a namespace with one queue, as far as a sender can tell. It takes
// any token that has "dummy" in it. It answers a body of "reject:CONDITION"
// with that error, and detaches after it has kept a body of "detach"
// or "detach:CONDITION".
type Peer struct {
	t    *testing.T
	Addr string

	mu   sync.Mutex
	kept []*amqp.Message
}

// ConnectionString leads to a Peer at addr, with a key that is no secret.
func ConnectionString(addr string) string {
	return "Endpoint=sb://" + addr + ";SharedAccessKeyName=dummy;SharedAccessKey=hunter2;UseDevelopmentEmulator=true"
}

// NewPeer listens on loopback until the test ends, with TLS unless tlsConfig is nil.
func NewPeer(t *testing.T, tlsConfig *tls.Config) *Peer {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	p := &Peer{t: t, Addr: listener.Addr().String()}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			if tlsConfig != nil {
				conn = tls.Server(conn, tlsConfig)
			}
			go p.serve(conn)
		}
	}()
	return p
}

type peerSession struct {
	conn     net.Conn
	channel  uint16
	targets  map[int]string // by handle, while attached
	replyTo  []byte         // the handle on which the client receives
	replies  int
	delivery []byte // the id of the message in partial
	partial  []byte
}

func (s *peerSession) send(code byte, fields ...[]byte) {
	writeFrame(s.conn, s.channel, described(code, fields...))
}

func (s *peerSession) detach(handle []byte, condition string) {
	delete(s.targets, number(handle))
	s.send(frameDetach, handle, yes, described(typeError, symbol(condition)))
}

func (p *Peer) serve(conn net.Conn) {
	defer conn.Close()
	sessions, reader := map[uint16]*peerSession{}, bufio.NewReader(conn)
	for f, err := readFrame(reader); err == nil; f, err = readFrame(reader) {
		switch s := sessions[f.channel]; f.code {
		case 0:
			if _, _ = conn.Write(f.payload); len(f.payload) > 0 && f.payload[4] == 3 {
				writeFrame(conn, 0, described(saslMechanisms, symbol("ANONYMOUS")))
			}
		case saslInit:
			writeFrame(conn, 0, described(saslOutcome, []byte{0x50, 0}))
		case frameOpen:
			writeFrame(conn, 0, described(frameOpen, short(0xa1, "peer"), null, uint32Of(64<<10)))
		case frameBegin:
			s = &peerSession{conn: conn, channel: f.channel, targets: map[int]string{}}
			sessions[f.channel] = s
			s.send(frameBegin, []byte{0x60, byte(f.channel >> 8), byte(f.channel)}, uint32Of(0), uint32Of(plenty), uint32Of(plenty))
		case frameAttach:
			s.attach(f.fields)
		case frameTransfer:
			p.transfer(s, f)
		case frameDetach:
			if _, attached := s.targets[number(f.fields[0])]; attached {
				s.send(frameDetach, f.fields[0], yes)
			}
		case frameEnd, frameClose:
			writeFrame(conn, f.channel, described(f.code))
		}
	}
}

func (s *peerSession) attach(fields [][]byte) {
	name, handle, receives, source, target := fields[0], fields[1], isTrue(fields[2]), fields[5], fields[6]
	if receives {
		s.replyTo, s.targets[number(handle)] = handle, ""
		s.send(frameAttach, name, handle, no, fields[3], fields[4], source, target, null, null, uint32Of(0))
		return
	}
	address := addressOf(target)
	if address != "$cbs" && strings.TrimSuffix(address, "/$management") != Queue {
		s.send(frameAttach, name, handle, yes)
		s.detach(handle, "amqp:not-found")
		return
	}
	s.targets[number(handle)] = address
	s.send(frameAttach, name, handle, yes, fields[3], fields[4], source, target, null, null, null, uint64Of(MaxMessageSize))
	s.send(frameFlow, uint32Of(0), uint32Of(plenty), uint32Of(0), uint32Of(plenty), handle, uint32Of(0), uint32Of(plenty))
}

func (p *Peer) transfer(s *peerSession, f frame) {
	if len(s.partial) == 0 {
		s.delivery = f.fields[1]
	}
	if s.partial = append(s.partial, f.payload...); isTrue(f.fields[5]) {
		return
	}
	m := new(amqp.Message)
	assert.NoError(p.t, m.UnmarshalBinary(s.partial))
	s.partial = nil
	outcome := described(typeAccepted)
	switch condition, rejected := strings.CutPrefix(string(m.GetData()), "reject:"); {
	case s.targets[number(f.fields[0])] == "$cbs":
		defer p.answerToken(s, m)
	case condition == "release":
		outcome = described(0x26)
	case condition == "modify":
		outcome = described(0x27)
	case rejected:
		outcome = described(typeRejected, described(typeError, symbol(condition)))
	default:
		p.mu.Lock()
		p.kept = append(p.kept, m)
		p.mu.Unlock()
		if condition, detaches := strings.CutPrefix(condition, "detach"); detaches {
			s.detach(f.fields[0], cmp.Or(strings.TrimPrefix(condition, ":"), "amqp:link:detach-forced"))
			return
		}
	}
	s.send(frameDisposition, yes, s.delivery, null, yes, outcome)
}

func (p *Peer) answerToken(s *peerSession, request *amqp.Message) {
	status := int32(401)
	if token, _ := request.Value.(string); strings.Contains(token, "dummy") {
		status = 202
	}
	answer, err := (&amqp.Message{
		Properties:            &amqp.MessageProperties{CorrelationID: request.Properties.MessageID},
		ApplicationProperties: map[string]any{"status-code": status, "status-description": "token"},
	}).MarshalBinary()
	assert.NoError(p.t, err)
	writeFrame(s.conn, s.channel, described(frameTransfer, s.replyTo, uint32Of(s.replies), short(0xa0, "tag"), uint32Of(0), yes), answer)
	s.replies++
}

// Take returns what the queue has kept since the last call.
func (p *Peer) Take() (kept []*amqp.Message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	kept, p.kept = p.kept, nil
	return kept
}

// Drain is Take, decoded as a consumer would.
func (p *Peer) Drain(context.Context) (messages []sinks.Message, _ error) {
	for _, raw := range p.Take() {
		m := sinks.Message{Topic: Queue, Body: raw.GetData()}
		if raw.Properties.Subject != nil {
			m.Type = *raw.Properties.Subject
		}
		if raw.Properties.ContentType != nil {
			m.ContentType = *raw.Properties.ContentType
		}
		for name, value := range raw.ApplicationProperties {
			switch name {
			case "id":
				m.ID = value.(string)
			case "outbox-key":
				m.Key, m.HasKey = value.(string), true
			default:
				m.Headers = append(m.Headers, sinks.Header{Name: name, Value: value.(string)})
			}
		}
		messages = append(messages, m)
	}
	return messages, nil
}
