package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// history is what the faults did.
type history struct {
	mu        sync.Mutex
	starts    []time.Time
	kinds     []kind
	lines     []string
	elections int // killed leaders that were seen replaced while they were down
	// These count the faults that can keep a relay from hanging up: those that are over, and those that are not.
	hindrances, hindering atomic.Int64

	// over ends the run once there have been enough faults, unless that is zero.
	over   func()
	enough int
}

// aim is a fault's target, resolved.
type aim struct {
	name             string
	victims          []victim
	node             int
	database, broker []*testenv.Proxy
}

// follow inflicts a track's faults, each healed before the next, until the end.
func (r *run) follow(ctx, beginning context.Context, track []fault) error {
	for _, f := range track {
		if wait.For(beginning, f.pause) != nil {
			break
		}
		if err := r.carryOut(ctx, f); err != nil {
			return fmt.Errorf("%s %s: %w", f.harm, f.target, err)
		}
	}
	return ctx.Err()
}

// carryOut keeps the operator's commands out of the history, since they excuse no duplicate.
func (r *run) carryOut(ctx context.Context, f fault) error {
	switch f.harm {
	case replay:
		return r.operator.replay(ctx)
	case pauseAndResume:
		return r.operator.pause(ctx, r.writers.log, f.length)
	}
	a, err := r.resolve(ctx, f)
	if err != nil {
		return err
	}
	r.history.note(f.kind, fmt.Sprintf("%s %s for %s", f.harm, a.name, f.length))
	if f.target == database || (f.target == aRelay && f.harm != kill && f.harm != restart) {
		r.history.hindering.Add(1)
		defer func() { r.history.hindrances.Add(1); r.history.hindering.Add(-1) }()
	}
	return r.inflict(ctx, f, a)
}

// report takes the duplicates from before the first fault, and from after each.
func (h *history) report(duplicates []int) {
	log.Printf("duplicates before the first fault: %d", duplicates[0])
	byKind := map[string][]int{}
	for i, k := range h.kinds {
		name := fmt.Sprintf("%s %s", k.harm, k.target)
		byKind[name] = append(byKind[name], duplicates[i+1])
		log.Printf("duplicates after fault %d (%s): %d", i+1, name, duplicates[i+1])
	}
	for _, name := range slices.Sorted(maps.Keys(byKind)) {
		log.Printf("duplicates by kind, %s: at most %d, of %v", name, slices.Max(byKind[name]), byKind[name])
	}
}

func (h *history) note(k kind, what string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	h.lines = append(h.lines, now.Format(time.RFC3339Nano)+" "+what)
	if k.target == aReceiver || k.target == aWorker { // these excuse no duplicate of the relay's
		log.Print("fault in receiving: ", what)
		return
	}
	h.kinds, h.starts = append(h.kinds, k), append(h.starts, now)
	if log.Printf("fault %d: %s", len(h.starts), what); len(h.starts) == h.enough {
		h.over()
	}
}

func (r *run) resolve(ctx context.Context, f fault) (a aim, err error) {
	a.name, a.node = string(f.target), f.pick%nodes
	switch f.target {
	case aRelay, aConsumer, aReceiver, aWorker:
		return r.aimAt(roles[f.target].first + f.pick%roles[f.target].count), nil
	case theHolder:
		i, err := r.awaitHolder(ctx)
		return r.aimAt(i), err
	case database:
		a.victims, a.database = []victim{suddenPostgres{r.postgres}}, r.databaseLinks[:]
		return a, nil
	case leader:
		if a.node, err = r.awaitLeader(ctx, -1); err != nil {
			return a, err
		}
	}
	if f.target != allNodes {
		a.name += fmt.Sprintf(" (node %d)", a.node)
	}
	for node := range nodes {
		if node == a.node || f.target == allNodes {
			a.victims = append(a.victims, r.cluster.node(node))
			for client := range clients {
				a.broker = append(a.broker, r.brokerLinks[client][node])
			}
		}
	}
	return a, nil
}

func (r *run) aimAt(i int) aim {
	return aim{name: clientName(i), victims: []victim{r.clients[i]}, database: r.databaseLinks[i : i+1], broker: r.brokerLinks[i][:]}
}

func (r *run) awaitLeader(ctx context.Context, not int) (node int, err error) {
	err = await(ctx, func(ctx context.Context) (err error) {
		if node, err = r.cluster.leader(ctx, r.name); err == nil && node == not {
			return fmt.Errorf("node %d is still the leader", node)
		}
		return err
	})
	return node, err
}

// inflict returns when the fault is healed. Both tracks can hit one link, and
// then the first to end heals it.
func (r *run) inflict(ctx context.Context, f fault, a aim) error {
	links := slices.Concat(a.database, a.broker)
	switch f.harm {
	case delayBroker, dropBroker, killInFlight:
		links = a.broker
	case dropDatabase, killUnmarked:
		links = a.database
	}
	start := func(v victim) error { return v.Start(ctx) }

	switch f.harm {
	case kill, restart, killInFlight, killUnmarked:
		end := victim.Kill
		if f.harm == restart {
			end = victim.Stop
		}
		if f.harm == killInFlight || f.harm == killUnmarked {
			each(links, (*testenv.Proxy).Freeze)
			_ = wait.For(ctx, min(f.length, time.Second))
			defer each(links, (*testenv.Proxy).Thaw)
		}
		if err := together(a.victims, end); err != nil {
			return err
		}
		_ = wait.For(ctx, f.length)
		if f.target == leader {
			next, err := r.awaitLeader(ctx, a.node)
			if err != nil {
				return err
			}
			r.history.elections++
			log.Printf("node %d leads now", next)
		}
		return together(a.victims, start)
	case freeze:
		err := together(a.victims, victim.Freeze)
		_ = wait.For(ctx, f.length)
		return errors.Join(err, together(a.victims, victim.Thaw))
	case reset:
		each(links, func(p *testenv.Proxy) { p.Refuse(true) })
		_ = wait.For(ctx, f.length)
		each(links, func(p *testenv.Proxy) { p.Refuse(false) })
	case delay, delayBroker, drop, dropDatabase, dropBroker:
		each(links, (*testenv.Proxy).Freeze)
		_ = wait.For(ctx, f.length)
		if f.harm != delay && f.harm != delayBroker {
			each(links, (*testenv.Proxy).Cut)
		}
		each(links, (*testenv.Proxy).Thaw)
	}
	return nil
}

func each(links []*testenv.Proxy, do func(*testenv.Proxy)) {
	for _, link := range links {
		do(link)
	}
}

// together matters for a whole cluster, whose nodes wait for each other to start.
func together(victims []victim, do func(victim) error) error {
	var group errgroup.Group
	for _, v := range victims {
		group.Go(func() error { return do(v) })
	}
	return group.Wait()
}
