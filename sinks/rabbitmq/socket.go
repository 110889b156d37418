package rabbitmq

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
)

const chunkSize = 64 << 10

var chunks = sync.Pool{New: func() any { return bytes.NewBuffer(make([]byte, 0, chunkSize)) }}

// socket queues writes and sends them from a goroutine of its own. The AMQP
// client writes once per message, with no deadline and under locks that its
// own shutdown needs; here it never waits, and a round leaves in a few large
// writes. The queue holds one round at most, because a link sends the next
// only when the last is answered.
type socket struct {
	net.Conn
	life context.Context
	end  context.CancelFunc
	wake chan struct{}

	// fullChunks counts the full chunks sent. It shows that a large round is
	// moving, as a count of bytes would not: heartbeats add to that too.
	fullChunks atomic.Int64

	mu    sync.Mutex
	queue []*bytes.Buffer
	held  bool
}

func newSocket(life context.Context, conn net.Conn) *socket {
	s := &socket{Conn: conn, wake: make(chan struct{}, 1)}
	s.life, s.end = context.WithCancel(life)
	context.AfterFunc(s.life, func() { _ = conn.Close() })
	go s.send()
	return s
}

func (s *socket) Write(p []byte) (int, error) {
	if s.life.Err() != nil {
		return 0, net.ErrClosed
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for rest := p; len(rest) > 0; {
		if len(s.queue) == 0 || s.queue[len(s.queue)-1].Len() == chunkSize {
			s.queue = append(s.queue, chunks.Get().(*bytes.Buffer))
		}
		last := s.queue[len(s.queue)-1]
		n, _ := last.Write(rest[:min(len(rest), chunkSize-last.Len())])
		rest = rest[n:]
	}
	s.signal()
	return len(p), nil
}

// hold keeps writes in the queue until it is called with false.
func (s *socket) hold(held bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = held
	s.signal()
}

func (s *socket) signal() {
	if !s.held {
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}

func (s *socket) send() {
	defer s.end()
	var sending []*bytes.Buffer
	for {
		select {
		case <-s.life.Done():
			return
		case <-s.wake:
		}
		s.mu.Lock()
		if !s.held {
			sending, s.queue = s.queue, sending
		}
		s.mu.Unlock()
		for i, chunk := range sending {
			n, err := chunk.WriteTo(s.Conn)
			if err != nil {
				return
			}
			s.fullChunks.Add(n / chunkSize)
			chunks.Put(chunk)
			sending[i] = nil
		}
		sending = sending[:0]
	}
}

// Close drops whatever is queued.
func (s *socket) Close() error {
	s.end()
	return nil
}
