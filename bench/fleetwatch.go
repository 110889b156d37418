package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	scrapeInterval = 15 * time.Second
	// settleTime lets the jobs that follow a start end.
	settleTime = 10 * time.Second

	relayBackends = `SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE '%outbox-relay%'`
)

// fleetWatch counts the relays' connections, and scrapes their metrics as Prometheus would.
type fleetWatch struct {
	*trial
	fleet   *fleet
	addrs   []string
	counter int // the process id of the backend that counts
	most    atomic.Int64

	stopScraping func()
}

// background repeats a job until the trial ends. An error fails the trial.
func (t *trial) background(ctx context.Context, pause time.Duration, job func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for wait.For(ctx, pause) == nil {
			if err := job(ctx); err != nil && ctx.Err() == nil {
				t.fail(err)
			}
		}
	})
	stop = func() { cancel(); running.Wait() }
	t.onClose(stop)
	return stop
}

func (t *trial) watchFleet(ctx context.Context, f *fleet) (*fleetWatch, error) {
	conn, err := t.connectTo(ctx, f.server.URL("postgres"))
	if err != nil {
		return nil, err
	}
	w := &fleetWatch{trial: t, fleet: f, counter: int(conn.PgConn().PID())}
	t.background(ctx, watchInterval, func(ctx context.Context) error {
		var now int64
		err := conn.QueryRow(ctx, relayBackends).Scan(&now)
		w.most.Store(max(w.most.Load(), now))
		return err
	})
	return w, nil
}

func (w *fleetWatch) startRelays(ctx context.Context) error {
	for _, settings := range w.fleet.relays() {
		addr, err := w.startRelay(settings...)
		if err != nil {
			return err
		}
		w.addrs = append(w.addrs, addr)
	}
	w.stopScraping = w.background(ctx, scrapeInterval, w.scrape)
	return nil
}

// serveAll starts the relays with a message in each outbox, and returns when they have sent those and settled.
func (w *fleetWatch) serveAll(ctx context.Context) error {
	first := messages(w.fleet.count).keyed(w.fleet.count)
	first.keyPrefix = "first-"
	if err := errors.Join(w.fleet.deal(ctx, w.expect(first).workload), w.quiesce(ctx)); err != nil {
		return err
	}
	start := time.Now()
	if err := w.startRelays(ctx); err != nil {
		return err
	}
	if err := w.awaitCount(ctx, first.count, func(int) error { return nil }); err != nil {
		return err
	}
	w.sample[servedSeconds] = time.Since(start).Seconds()
	used, err := w.percent(ctx, min(settleTime, w.tenants.window))
	w.sample[settlingCPU] = used.own + used.postgres
	return err
}

func (w *fleetWatch) scrape(ctx context.Context) error {
	for _, addr := range w.addrs {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+"/metrics", nil)
		if err != nil {
			return err
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, response.Body)
		if response.StatusCode != http.StatusOK {
			err = fmt.Errorf("/metrics answered %s", response.Status)
		}
		if err := errors.Join(err, response.Body.Close()); err != nil {
			return err
		}
	}
	return nil
}

// backends are Postgres's processes, but for the one that counts.
func (w *fleetWatch) backends() ([]int, error) {
	pids, err := family(w.postgres.Pid())
	return slices.DeleteFunc(pids, func(pid int) bool { return pid == w.counter }), err
}

// percent returns the share of a core that the relays and Postgres use in a window.
func (w *fleetWatch) percent(ctx context.Context, window time.Duration) (usage, error) {
	look := func() (usage, error) {
		for ctx.Err() == nil {
			// A backend that ends in the midst of a look would be missed, or count twice.
			pids, err := w.backends()
			used := usage{own: cpuSeconds(w.watched()...), postgres: cpuSeconds(pids...)}
			if again, _ := w.backends(); err != nil || slices.Equal(pids, again) {
				return used, err
			}
		}
		return usage{}, ctx.Err()
	}
	before, beforeErr := look()
	start := time.Now()
	waitErr := wait.For(ctx, window)
	after, afterErr := look()
	scale := 100 / time.Since(start).Seconds()
	return usage{(after.own - before.own) * scale, (after.postgres - before.postgres) * scale}, errors.Join(beforeErr, waitErr, afterErr)
}

func (w *fleetWatch) samplePostgresMemory(m metric) error {
	pids, err := w.backends()
	if err == nil {
		w.sample[m], err = proportionalMegabytes(pids)
	}
	return err
}

// finish samples memory and connections. It scrapes once more, since a trial may be shorter than the interval.
func (w *fleetWatch) finish(ctx context.Context) (err error) {
	w.stopScraping()
	if err := errors.Join(w.scrape(ctx), w.samplePostgresMemory(postgresPSS)); err != nil {
		return err
	}
	var sum float64
	for _, pid := range w.watched() {
		peak, err := peakMegabytes([]int{pid})
		if err != nil {
			return err
		}
		sum += peak
	}
	if w.most.Load() == 0 {
		return errors.New("pg_stat_activity never showed a connection of the relay's")
	}
	w.sample[memory], w.sample[mostConnections] = sum, float64(w.most.Load())
	w.sample[relayPSS], err = proportionalMegabytes(w.watched())
	return err
}
