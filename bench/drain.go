package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	manyConnections = 4
	// inFlight is the most that the limit leaves unconfirmed, as the relay's defaults do.
	inFlight = 4000
	// markDelay outlasts the time from a row's confirm to its mark.
	markDelay = 300 * time.Millisecond
)

// clock calls start, and returns the rate at which count more messages reach
// the broker. It also returns the usage at the last look that finds none of them.
func (t *trial) clock(ctx context.Context, count int, start func(context.Context) error) (perSecond float64, before usage, err error) {
	base, err := t.broker.count(ctx)
	if err != nil {
		return 0, before, err
	}
	watch := stopwatch{total: count}
	look := func(now int) (err error) {
		if watch.look(now-base, time.Now()); watch.most == 0 {
			before, err = t.usage()
		}
		return err
	}
	if err := look(base); err != nil {
		return 0, before, err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return start(ctx) })
	group.Go(func() error {
		err := t.awaitCount(ctx, base+count, look)
		perSecond = watch.rate(time.Now())
		return err
	})
	err = group.Wait()
	return perSecond, before, err
}

// stopwatch times the last three quarters of a drain. That leaves out start-up,
// and the head start of a contender that reads far ahead before it first publishes.
type stopwatch struct {
	total, most int
	began       time.Time
	countThen   int
}

func (s *stopwatch) look(count int, at time.Time) {
	if count < s.most {
		return // a quorum queue that is slow to answer is reported as empty
	}
	if s.most = count; count <= s.total/4 {
		s.began, s.countThen = at, count
	}
}

func (s *stopwatch) rate(end time.Time) float64 {
	return float64(s.total-s.countThen) / end.Sub(s.began).Seconds()
}

// drain samples the rate and the cost of count messages, which start sets moving.
func (t *trial) drain(ctx context.Context, count int, start func(context.Context) error) error {
	return t.costed(ctx, count, func() (before usage, err error) {
		t.sample[rate], before, err = t.clock(ctx, count, start)
		return before, err
	})
}

// walBytes returns the WAL that some work writes, from a checkpoint on.
func (t *trial) walBytes(ctx context.Context, work func() error) (float64, error) {
	const position = `SELECT (pg_current_wal_insert_lsn() - '0/0')::float8`
	var before, after float64
	if err := errors.Join(t.quiesce(ctx), t.db.scan(ctx, position, &before)); err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	err := t.db.scan(ctx, position, &after)
	return after - before, err
}

// costed samples what each message of some work costs. The work says where its usage began.
func (t *trial) costed(ctx context.Context, count int, work func() (usage, error)) error {
	var before, after usage
	written, err := t.walBytes(ctx, func() error {
		stopProfile, err := t.startProfile()
		if err != nil {
			return err
		}
		if before, err = work(); err != nil {
			return err
		}
		waitErr := wait.For(ctx, markDelay)
		after, err = t.usage()
		return errors.Join(waitErr, err, stopProfile())
	})
	if err != nil {
		return err
	}
	t.sample[postgresCPU] = (after.postgres - before.postgres) * 1e6 / float64(count)
	t.sample[wal] = written / float64(count)
	if pids := t.watched(); len(pids) > 0 {
		t.sample[cpu] = (after.own - before.own) * 1e6 / float64(count)
		t.sample[memory], err = peakMegabytes(pids)
	}
	return err
}

// cleanedDrain is relayDrain with one relay, and then the cost of removing its rows.
func cleanedDrain(name string, w workload, settings ...string) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		if err := relayDrain(name, w, 1, settings...).run(ctx, t); err != nil {
			return err
		}
		return t.addCleaning(ctx, w.count, t.cleanOutbox)
	}}
}

// relayDrain starts relays on a backlog.
func relayDrain(name string, w workload, relays int, settings ...string) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		template, err := t.template(ctx, w)
		if err != nil {
			return err
		}
		if err := t.copyDatabase(ctx, template); err != nil {
			return err
		}
		t.ledger.expect(w)
		return t.drainWithRelays(ctx, w.count, relays, settings...)
	}}
}

func (t *trial) drainWithRelays(ctx context.Context, count, relays int, settings ...string) error {
	err := t.drain(ctx, count, func(context.Context) error {
		for range relays {
			if _, err := t.startRelay(settings...); err != nil {
				return err
			}
		}
		return nil
	})
	if err := errors.Join(err, t.stopRelays()); err != nil {
		return err
	}
	var pending int
	if err := t.db.scan(ctx, `SELECT count(*) FROM outbox.messages WHERE status = 'pending'`, &pending); err != nil || pending == 0 {
		return err
	}
	return fmt.Errorf("%d rows are still pending after the drain", pending)
}

// limit publishes messages that are already built, with no database. Each
// connection has its own keys, which take turns, so a window no wider than its
// keys leaves one message of each in flight.
func limit(w workload, connections int) contender {
	name := nameLimit
	if connections == 1 {
		name = nameLimitOfOne
	}
	return contender{name, func(ctx context.Context, t *trial) (err error) {
		t.ledger.expect(w)
		var jobs []func(context.Context) error
		for _, numbers := range w.split(connections) {
			p, err := t.dial(ctx)
			if err != nil {
				return err
			}
			publish := p.prepare(w, numbers, max(1, min(w.keys, inFlight)/connections))
			jobs = append(jobs, func(ctx context.Context) error { return errors.Join(publish(ctx), p.flush(ctx)) })
		}
		if err := t.quiesce(ctx); err != nil {
			return err
		}
		t.sample[rate], _, err = t.clock(ctx, w.count, func(ctx context.Context) error { return together(ctx, jobs...) })
		return err
	}}
}

func (t *trial) dial(ctx context.Context) (publisher, error) {
	p, err := t.broker.dial(ctx, t.scenario.far)
	if p != nil {
		t.onClose(p.close)
	}
	return p, err
}

// split deals the message numbers into shares, and keeps each key in one.
func (w workload) split(shares int) [][]int {
	numbers := make([][]int, min(shares, w.keys))
	for n := w.first; n < w.end(); n++ {
		share := n % w.keys % shares
		numbers[share] = append(numbers[share], n)
	}
	return numbers
}

func together(ctx context.Context, jobs ...func(context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, job := range jobs {
		group.Go(func() error { return job(ctx) })
	}
	return group.Wait()
}
