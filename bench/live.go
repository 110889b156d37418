package main

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const writerCount = 32

// A commit is one statement: an order, and its message if there is an outbox.
const (
	insertOrder = `INSERT INTO orders (id, customer) VALUES ($1, $2)`
	withOutbox  = `WITH o AS (` + insertOrder + `)
		INSERT INTO outbox.messages (id, topic, key, payload) VALUES ($3, '` + topic + `', $2, $4)`
)

// writer commits message n, and returns when the commit was acknowledged.
type writer func(ctx context.Context, w workload, n int) (time.Time, error)

func (t *trial) connect(ctx context.Context) (*pgx.Conn, error) {
	return t.connectTo(ctx, t.databaseURL())
}

func (t *trial) connectTo(ctx context.Context, url string) (*pgx.Conn, error) {
	conn, err := pgx.Connect(ctx, url)
	if err == nil {
		t.onClose(func() { _ = conn.Close(ctx) })
	}
	return conn, err
}

// outboxWriters commit with a statement that takes an order's id and key, and a message's id and body.
func (t *trial) outboxWriters(ctx context.Context, statement string) (writers []writer, err error) {
	for range writerCount {
		conn, err := t.connect(ctx)
		if err != nil {
			return nil, err
		}
		writers = append(writers, func(ctx context.Context, w workload, n int) (time.Time, error) {
			_, err := conn.Exec(ctx, statement, n, w.key(n), idOf(n), string(w.body(n)))
			return time.Now(), err
		})
	}
	return writers, nil
}

// write commits w, perSecond messages a second or with 0 as fast as it can, and
// returns the time of each commit. A key has one writer, so it has an order.
func write(ctx context.Context, writers []writer, w workload, perSecond int) ([]time.Time, error) {
	commits := make([]time.Time, w.count)
	start := time.Now()
	var jobs []func(context.Context) error
	for i, numbers := range w.split(len(writers)) {
		jobs = append(jobs, func(ctx context.Context) (err error) {
			for _, n := range numbers {
				if perSecond > 0 {
					due := start.Add(time.Duration(n-w.first) * time.Second / time.Duration(perSecond))
					if err := wait.For(ctx, time.Until(due)); err != nil {
						return err
					}
				}
				if commits[n-w.first], err = writers[i](ctx, w, n); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return commits, together(ctx, jobs...)
}

// latencies writes w at a steady rate, and returns the milliseconds from each commit to its arrival.
func (t *trial) latencies(ctx context.Context, writers []writer, w workload, perSecond int) ([]float64, error) {
	t.listen()
	a := t.expect(w)
	commits, err := write(ctx, writers, a.workload, perSecond)
	if err != nil {
		return nil, err
	}
	if perSecond > 1 && w.count > 1 {
		took := slices.MaxFunc(commits, time.Time.Compare).Sub(slices.MinFunc(commits, time.Time.Compare))
		t.sample[commitRate] = float64(w.count-1) / took.Seconds()
	}
	return t.awaitLatencies(ctx, a, commits)
}

// awaitLatencies expects only as many of the account's messages as were committed.
func (t *trial) awaitLatencies(ctx context.Context, a *account, commits []time.Time) (milliseconds []float64, err error) {
	t.ledger.resize(a, len(commits))
	if err := t.ledger.await(ctx, a); err != nil {
		return nil, err
	}
	for i, commit := range commits {
		milliseconds = append(milliseconds, max(0, a.arrivals[i].Sub(commit).Seconds()*1000))
	}
	return milliseconds, nil
}

// warmUp uses every connection and partition, and waits for all that was written before.
func (t *trial) warmUp(ctx context.Context, writers []writer) error {
	t.listen()
	if _, err := write(ctx, writers, t.expect(messages(8*len(writers))).workload, 0); err != nil {
		return err
	}
	return t.ledger.await(ctx)
}

// live samples latency. At a rate that is high enough to show them, it samples costs too.
func (t *trial) live(ctx context.Context, writers []writer, w workload, perSecond int) error {
	if err := t.warmUp(ctx, writers); err != nil {
		return err
	}
	measure := func() (usage, error) {
		before, err := t.usage()
		if err != nil {
			return before, err
		}
		return before, t.sampleLatency(ctx, writers, w, perSecond)
	}
	if perSecond > 1 {
		return t.costed(ctx, w.count, measure)
	}
	// The first message too should find the relay asleep.
	if err := errors.Join(t.quiesce(ctx), wait.For(ctx, 2*markDelay)); err != nil {
		return err
	}
	return t.sampleLatency(ctx, writers, w, perSecond)
}

func (t *trial) sampleLatency(ctx context.Context, writers []writer, w workload, perSecond int) error {
	milliseconds, err := t.latencies(ctx, writers, w, perSecond)
	if err == nil {
		t.sample[p50], t.sample[p99] = percentile(milliseconds, 50), percentile(milliseconds, 99)
	}
	return err
}

func relayLive(name string, w workload, perSecond, relays int, settings ...string) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		writers, err := t.relaysAndWriters(ctx, relays, settings...)
		if err != nil {
			return err
		}
		return t.live(ctx, writers, w, perSecond)
	}}
}

func (t *trial) relaysAndWriters(ctx context.Context, relays int, settings ...string) ([]writer, error) {
	if err := t.copyDatabase(ctx, t.build.empty); err != nil {
		return nil, err
	}
	for range relays {
		if err := t.addReadyRelay(ctx, settings...); err != nil {
			return nil, err
		}
	}
	return t.outboxWriters(ctx, withOutbox)
}

// dualWrite commits and then publishes, which loses the message if it stops in between.
func dualWrite(count, perSecond int) contender {
	return contender{nameDualWrite, func(ctx context.Context, t *trial) error {
		if err := t.copyDatabase(ctx, t.build.empty); err != nil {
			return err
		}
		p, err := t.dial(ctx)
		if err != nil {
			return err
		}
		// The writers share one client, as the handlers of a service do.
		var turn sync.Mutex
		var writers []writer
		for range writerCount {
			conn, err := t.connect(ctx)
			if err != nil {
				return err
			}
			writers = append(writers, func(ctx context.Context, w workload, n int) (time.Time, error) {
				publish := p.prepare(w, []int{n}, inFlight)
				if _, err := conn.Exec(ctx, insertOrder, n, w.key(n)); err != nil {
					return time.Time{}, err
				}
				committed := time.Now()
				turn.Lock()
				defer turn.Unlock()
				return committed, publish(ctx)
			})
		}
		return errors.Join(t.live(ctx, writers, messages(count), perSecond), p.flush(ctx))
	}}
}

// commits samples how fast the writers commit while a relay sends their
// messages. It shows what the doorbell costs, and not what a row does: see insertCost.
func commits(name string, count int, doorbell bool) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		var settings []string
		if !doorbell {
			// A relay that slept through the start would leave the writers more CPU.
			settings = []string{"RELAY_NOTIFY=false", "RELAY_POLL_INTERVAL=50ms"}
		}
		writers, err := t.relaysAndWriters(ctx, 1, settings...)
		if err == nil && !doorbell {
			err = t.db.exec(ctx, `DROP TRIGGER doorbell ON outbox.messages`)
		}
		if err != nil {
			return err
		}
		w := t.expect(messages(count)).workload
		return t.drain(ctx, count, func(ctx context.Context) error {
			start := time.Now()
			_, err := write(ctx, writers, w, 0)
			t.sample[commitRate] = float64(count) / time.Since(start).Seconds()
			return err
		})
	}}
}

// percentile uses the nearest rank, so the 99th of under 100 values is the largest.
func percentile(values []float64, p float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return sorted[int(math.Ceil(p*float64(len(sorted))/100))-1]
}
