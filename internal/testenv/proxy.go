package testenv

import (
	"context"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// Proxy forwards loopback TCP connections to one target, and breaks them on demand.
type Proxy struct {
	listener net.Listener
	target   string
	workers  sync.WaitGroup

	mu       sync.Mutex
	links    context.Context // ends when the current connections are cut
	cut      context.CancelFunc
	flowing  chan struct{} // closed unless frozen
	frozen   bool
	refusing bool
}

// NewProxy starts a proxy to the host and port in target. It ends with the test.
func NewProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	p, err := StartProxy(target)
	require.NoError(t, err)
	t.Cleanup(p.Close)
	return p
}

// StartProxy is NewProxy outside a test. The caller closes it.
func StartProxy(target string) (*Proxy, error) {
	listener, err := net.Listen("tcp4", loopback(0))
	if err != nil {
		return nil, err
	}
	p := &Proxy{listener: listener, target: target, flowing: make(chan struct{})}
	p.links, p.cut = context.WithCancel(context.Background())
	close(p.flowing)
	p.workers.Go(p.accept)
	return p, nil
}

// Addr returns the host and port to connect to.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Cut closes the current connections, and drops what Freeze held back of them.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut()
	p.links, p.cut = context.WithCancel(context.Background())
}

// Freeze holds back all traffic, on new connections too. Neither side learns
// even that the other has closed.
func (p *Proxy) Freeze() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.frozen {
		p.frozen, p.flowing = true, make(chan struct{})
	}
}

// Thaw delivers what Freeze held back, and lets traffic flow again.
func (p *Proxy) Thaw() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.frozen {
		p.frozen = false
		close(p.flowing)
	}
}

// Refuse(true) cuts the current connections, and closes each new one at once
// until Refuse(false).
func (p *Proxy) Refuse(refuse bool) {
	p.mu.Lock()
	p.refusing = refuse
	p.mu.Unlock()
	if refuse {
		p.Cut()
	}
}

// Close ends the proxy and its connections.
func (p *Proxy) Close() {
	_ = p.listener.Close()
	p.Refuse(true)
	p.workers.Wait()
}

func (p *Proxy) accept() {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.mu.Lock()
		links, refusing := p.links, p.refusing
		p.mu.Unlock()
		if refusing {
			_ = client.Close()
			continue
		}
		p.workers.Go(func() { p.link(links, client) })
	}
}

func (p *Proxy) link(ctx context.Context, client net.Conn) {
	defer func() { _ = client.Close() }()
	dialer := net.Dialer{Timeout: patience}
	upstream, err := dialer.DialContext(ctx, "tcp", p.target)
	if err != nil {
		return
	}
	defer func() { _ = upstream.Close() }()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	p.workers.Go(func() { p.forward(ctx, upstream, client); cancel() })
	p.workers.Go(func() { p.forward(ctx, client, upstream); cancel() })
	<-ctx.Done()
}

func (p *Proxy) forward(ctx context.Context, to, from net.Conn) {
	buffer := make([]byte, 32<<10)
	for {
		n, readErr := from.Read(buffer)
		p.mu.Lock()
		flowing := p.flowing
		p.mu.Unlock()
		select {
		case <-flowing:
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return
		}
		if _, err := to.Write(buffer[:n]); err != nil || readErr != nil {
			return
		}
	}
}
