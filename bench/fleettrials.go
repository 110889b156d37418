package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// These are for each second.
const quietRate, wakeRate, applicationCommits = 20, 10, 5

// mostClients fit within max_connections.
const mostClients = 200

// onFleet is a contender whose measure starts the relays.
func onFleet(name string, l layout, measure func(context.Context, *fleetWatch) error) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		f, err := t.useFleet(ctx, l)
		if err != nil {
			return err
		}
		w, err := t.watchFleet(ctx, f)
		if err != nil {
			return err
		}
		if err := measure(ctx, w); err != nil {
			return err
		}
		return w.finish(ctx)
	}}
}

// idle watches Postgres alone, then with relays that have nothing to send, and then while another table gets commits.
func (o tenantOptions) idle(l layout) contender {
	return onFleet(l.name, l, func(ctx context.Context, w *fleetWatch) error {
		alone, err := w.percent(ctx, o.window/5)
		if err := errors.Join(err, w.samplePostgresMemory(alonePSS), w.serveAll(ctx)); err != nil {
			return err
		}
		silent, err := w.percent(ctx, o.window)
		if err != nil {
			return err
		}
		application, err := w.connectTo(ctx, w.fleet.tenants[0].url())
		if err != nil {
			return err
		}
		defer w.background(ctx, time.Second/applicationCommits, func(ctx context.Context) error {
			_, err := application.Exec(ctx, "INSERT INTO orders DEFAULT VALUES")
			return err
		})()
		busy, err := w.percent(ctx, o.window)
		w.sample[aloneCPU], w.sample[idleCPU], w.sample[idlePostgresCPU] = alone.postgres, silent.own, silent.postgres
		w.sample[silentCPU], w.sample[busyCPU] = silent.own+silent.postgres, busy.own+busy.postgres
		if err != nil || l.name != nameDatabases {
			return err
		}
		return w.idleWithClients(ctx, o.window)
	})
}

// idleWithClients keeps a connection to each database, as the tenants' applications would.
// The relay can then no longer rule out that a commit was theirs.
func (w *fleetWatch) idleWithClients(ctx context.Context, window time.Duration) error {
	for _, one := range w.fleet.tenants[:min(w.fleet.count, mostClients)] {
		conn, err := pgx.Connect(ctx, one.url())
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close(ctx) }() // before Postgres's memory is taken
	}
	waitErr := wait.For(ctx, time.Second)
	used, err := w.percent(ctx, window)
	w.sample[attendedCPU] = used.own + used.postgres
	return errors.Join(waitErr, err)
}

// tenantDrain starts a relay on a backlog that is dealt among the tenants.
func tenantDrain(l layout, backlog workload) contender {
	return onFleet(l.name, l, func(ctx context.Context, w *fleetWatch) error {
		if err := w.fleet.deal(ctx, w.expect(backlog).workload); err != nil {
			return err
		}
		return w.costed(ctx, backlog.count, func() (usage, error) {
			before, err := w.usage()
			if err != nil {
				return before, err
			}
			start := time.Now()
			w.sample[rate], _, err = w.clock(ctx, backlog.count, func(context.Context) error { return w.startRelays(ctx) })
			w.sample[wholeRate] = float64(backlog.count) / time.Since(start).Seconds()
			return before, err
		})
	})
}

// listenAside consumes the topic that is aside. The other is left until the end, as in a drain.
func (t *trial) listenAside(ctx context.Context) error {
	aside, err := t.broker.aside(ctx)
	if err == nil {
		t.background(ctx, 0, func(ctx context.Context) error { return aside.consume(ctx, false, &t.ledger) })
	}
	return err
}

// neighbour times the last tenant's messages alone, and then while the first drains a backlog.
func (o tenantOptions) neighbour(l layout) contender {
	return onFleet(l.name, l, func(ctx context.Context, w *fleetWatch) error {
		quiet, noisy := w.fleet.tenants[l.count-1], w.fleet.tenants[0]
		quietConn, quietErr := w.connectTo(ctx, quiet.url())
		noisyConn, noisyErr := w.connectTo(ctx, noisy.url())
		if err := errors.Join(quietErr, noisyErr, w.listenAside(ctx), w.serveAll(ctx)); err != nil {
			return err
		}
		commit, wanted := quiet.writer(quietConn), int(o.window.Seconds()*quietRate)
		if err := w.awaitPrompt(ctx, commit); err != nil {
			return err
		}
		usual, err := w.trickle(ctx, commit, wanted, always)
		if err != nil {
			return err
		}

		var beside []float64
		for len(beside) < wanted {
			backlog := w.expect(messages(min(o.rows, 10*w.scenario.broker.backlog()))).workload
			base, err := w.broker.count(ctx)
			if err != nil {
				return err
			}
			if err := noisy.load(ctx, noisyConn, backlog, backlog.split(1)[0]); err != nil {
				return err
			}
			nothing := func(int) error { return nil }
			if err := w.awaitCount(ctx, base+1, nothing); err != nil {
				return err
			}
			some, err := w.trickle(ctx, commit, wanted-len(beside), func() (bool, error) {
				count, err := w.broker.count(ctx)
				return count < base+backlog.count, err
			})
			if err := errors.Join(err, w.awaitCount(ctx, base+backlog.count, nothing)); err != nil {
				return err
			} else if len(some) == 0 {
				return errors.New("the backlog was gone before one message could be timed; raise -tenant-rows")
			}
			beside = append(beside, some...)
		}
		w.sampleSpread(beside)
		w.sample[usualP99] = percentile(usual, 99)
		w.sample[slowdown] = w.sample[p99] / w.sample[usualP99]
		return nil
	})
}

func always() (bool, error) { return true, nil }

// awaitPrompt writes until the relay listens to the tenant. Until then it only looks
// now and then, and that as the usual latency would make any neighbour look harmless.
func (t *trial) awaitPrompt(ctx context.Context, commit writer) error {
	const promptMillis, longest = 100, 30 * time.Second
	for start := time.Now(); time.Since(start) < longest; {
		t.sample[warmSeconds] = time.Since(start).Seconds()
		if some, err := t.trickle(ctx, commit, quietRate, always); err != nil || slices.Max(some) < promptMillis {
			return err
		}
	}
	return fmt.Errorf("a tenant that wrote for %s never had a second with all its messages under %d ms", longest, promptMillis)
}

// trickle commits up to most messages at the quiet rate, for as long as goOn says, and returns their latencies.
func (t *trial) trickle(ctx context.Context, commit writer, most int, goOn func() (bool, error)) ([]float64, error) {
	w := messages(most)
	w.keyPrefix = "quiet-"
	a := t.expect(w)
	var commits []time.Time
	for start := time.Now(); len(commits) < most; {
		if more, err := goOn(); err != nil {
			return nil, err
		} else if !more {
			break
		}
		at, err := commit(ctx, a.workload, a.first+len(commits))
		commits = append(commits, at)
		due := start.Add(time.Duration(len(commits)) * time.Second / quietRate)
		if err := errors.Join(err, wait.For(ctx, time.Until(due))); err != nil {
			return nil, err
		}
	}
	return t.awaitLatencies(ctx, a, commits)
}

func (t *trial) sampleSpread(milliseconds []float64) {
	t.sample[p50], t.sample[p99] = percentile(milliseconds, 50), percentile(milliseconds, 99)
	t.sample[slowest], t.sample[sampleCount] = slices.Max(milliseconds), float64(len(milliseconds))
}

// wake commits one message each in databases to which the relay has no connection. A writer
// that stays was connected before the relay started, and one that leaves connects for its commit alone.
func (o tenantOptions) wake(name string, stays bool) contender {
	return onFleet(name, layout{name: nameDatabases, count: o.count, databases: true}, func(ctx context.Context, w *fleetWatch) (err error) {
		chosen := rand.New(rand.NewPCG(1, 1)).Perm(o.count)[:min(o.count, mostClients, int(o.window.Seconds()*wakeRate))]
		conns := make([]*pgx.Conn, o.count)
		for _, i := range chosen {
			if !stays {
				break
			}
			if conns[i], err = w.connectTo(ctx, w.fleet.tenants[i].url()); err != nil {
				return err
			}
		}
		admin, err := w.connectTo(ctx, w.postgres.URL("postgres"))
		if err := errors.Join(err, w.listenAside(ctx), w.serveAll(ctx)); err != nil {
			return err
		}

		a := w.expect(messages(len(chosen)).keyed(len(chosen)))
		var commits []time.Time
		for _, i := range chosen {
			one, held := w.fleet.tenants[i], 0
			if err := errors.Join(wait.For(ctx, time.Second/wakeRate), admin.QueryRow(ctx, relayBackends+" AND datname = $1", one.name).Scan(&held)); err != nil {
				return err
			} else if held > 0 {
				continue
			}
			commit := func(conn *pgx.Conn) error {
				at, err := one.writer(conn)(ctx, a.workload, a.first+len(commits))
				commits = append(commits, at)
				return err
			}
			if stays {
				err = commit(conns[i])
			} else {
				err = one.connected(ctx, commit)
			}
			if err != nil {
				return err
			}
		}
		if len(commits) == 0 {
			return fmt.Errorf("the relay had a connection to each of %d databases; raise -tenant-count", len(chosen))
		}
		milliseconds, err := w.awaitLatencies(ctx, a, commits)
		if err == nil {
			w.sampleSpread(milliseconds)
		}
		return err
	})
}
