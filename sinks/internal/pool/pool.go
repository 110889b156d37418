// Package pool keeps a sink's connections between calls.
package pool

import (
	"context"
	"slices"
	"sync"
)

// maxIdle is as many calls as outboxes that share a sink make at once.
const maxIdle = 64

// Link is a connection that serves one call at a time.
type Link interface {
	// Lost reports whether it has ended.
	Lost() bool
	// Cut ends it at once.
	Cut()
}

// Pool holds idle links. Its zero value is ready for use.
type Pool[L Link] struct {
	mu   sync.Mutex
	idle []L
}

// Get removes the open link that was used last, so that few ever connect, or
// else dials a new one. It fails at once if ctx has ended.
func (p *Pool[L]) Get(ctx context.Context, dial func(context.Context) (L, error)) (L, error) {
	if err := ctx.Err(); err != nil {
		return *new(L), err
	}
	if link, ok := p.take(); ok {
		return link, nil
	}
	return dial(ctx)
}

func (p *Pool[L]) take() (link L, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = slices.DeleteFunc(p.idle, L.Lost)
	if last := len(p.idle) - 1; last >= 0 {
		link, p.idle, ok = p.idle[last], p.idle[:last], true
	}
	return link, ok
}

// Put keeps the link, or cuts it when there are enough.
func (p *Pool[L]) Put(link L) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == maxIdle {
		link.Cut()
		return
	}
	p.idle = append(p.idle, link)
}

// Empty removes all links, ends them side by side and waits for that.
func (p *Pool[L]) Empty(end func(L)) {
	var wg sync.WaitGroup
	for link, ok := p.take(); ok; link, ok = p.take() {
		wg.Go(func() { end(link) })
	}
	wg.Wait()
}
