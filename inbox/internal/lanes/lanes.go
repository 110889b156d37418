// Package lanes feeds a processor: keys in parallel, and each key in order.
package lanes

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/inbox"
)

const defaultWorkers = 16

// Pool bounds the calls of Process, over all its groups.
type Pool struct {
	processor inbox.Processor
	workers   chan struct{}
	fail      func(error)
}

// Run runs the processor's upkeep beside feed, which must drain its groups and
// return when its context ends. That also happens when the processor fails.
func Run(ctx context.Context, p inbox.Processor, workers int, feed func(context.Context, *Pool) error) error {
	if p == nil || workers < 0 {
		return fmt.Errorf("inbox: Consume needs a processor, and Workers (%d) must not be negative", workers)
	}
	tasks, ctx := errgroup.WithContext(ctx)
	pool := &Pool{
		processor: p,
		workers:   make(chan struct{}, cmp.Or(workers, defaultWorkers)),
		fail:      func(err error) { tasks.Go(func() error { return err }) },
	}
	tasks.Go(func() error { return p.Run(ctx) })
	tasks.Go(func() error { return feed(ctx, pool) })
	return tasks.Wait()
}

// Job is one message to process.
type Job struct {
	Message inbox.Message
	// Keyed tells an empty key, which has an order, from none.
	Keyed bool
	// Done is called once the message may be acknowledged, and otherwise never.
	Done func()
}

// Group is the jobs of one subscription or partition. Its owner bounds their number.
type Group struct {
	pool *Pool
	ctx  context.Context // of each Process

	open    context.Context // ends when no more jobs may start
	close   context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	waiting map[string][]Job // has an entry for each key that has a lane
}

// NewGroup returns a group that starts no job after ctx has ended.
func (p *Pool) NewGroup(ctx context.Context) *Group {
	g := &Group{pool: p, ctx: ctx, waiting: map[string][]Job{}}
	g.open, g.close = context.WithCancel(ctx)
	return g
}

// Add queues a job behind those of its key. It does not block.
func (g *Group) Add(job Job) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open.Err() != nil {
		return
	}
	if job.Keyed {
		key := job.Message.Key
		if queue, busy := g.waiting[key]; busy {
			g.waiting[key] = append(queue, job)
			return
		}
		g.waiting[key] = nil
	}
	g.running.Go(func() {
		for more := true; more && g.process(job); {
			job, more = g.next(job)
		}
	})
}

// Drain drops the jobs that have not started, and waits for the others.
func (g *Group) Drain() {
	g.mu.Lock()
	g.close()
	g.mu.Unlock()
	g.running.Wait()
}

// process takes a worker for one job at a time, so that a busy key waits its turn.
func (g *Group) process(job Job) bool {
	select {
	case g.pool.workers <- struct{}{}:
		defer func() { <-g.pool.workers }()
	case <-g.open.Done():
	}
	if g.open.Err() != nil {
		return false
	}
	err := g.pool.processor.Process(g.ctx, job.Message)
	if err == nil {
		job.Done()
	} else if g.ctx.Err() == nil {
		g.pool.fail(fmt.Errorf("inbox: process message %.100q: %w", job.Message.ID, err))
	}
	return err == nil
}

func (g *Group) next(finished Job) (Job, bool) {
	if !finished.Keyed {
		return Job{}, false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	key := finished.Message.Key
	queue := g.waiting[key]
	if len(queue) == 0 {
		delete(g.waiting, key)
		return Job{}, false
	}
	job := queue[0]
	queue[0] = Job{} // lets its body go
	g.waiting[key] = queue[1:]
	return job, true
}
