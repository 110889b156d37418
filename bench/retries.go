package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	defaultAttempts = 20
	tableSize       = `SELECT pg_total_relation_size('outbox.messages')::float8`
)

// unrouted loads count rows that RabbitMQ has no binding for, and samples what
// the work on them writes. Each has a key of its own, so that none is held.
func (t *trial) unrouted(ctx context.Context, count int, work func(workload) error) error {
	if err := errors.Join(t.copyDatabase(ctx, t.build.empty), t.broker.(*rabbitMQ).unbind()); err != nil {
		return err
	}
	w := t.db.number(messages(count).keyed(count))
	inserted, err := t.walBytes(ctx, func() error { return t.db.load(ctx, outboxRows, w, rowsPerCommit) })
	var before, after float64
	if err := errors.Join(err, t.db.scan(ctx, tableSize, &before)); err != nil {
		return err
	}
	written, err := t.walBytes(ctx, func() error { return errors.Join(work(w), t.stopRelays()) })
	if err := errors.Join(err, t.db.scan(ctx, tableSize, &after)); err != nil {
		return err
	}
	t.sample[walGrowth], t.sample[tableGrowth], t.sample[wal] = written/inserted, after/before, written/float64(count)
	return nil
}

// retriesToTheEnd lets every row run out of attempts, with short waits between them.
func retriesToTheEnd(count int) contender {
	return contender{nameRelay, func(ctx context.Context, t *trial) error {
		return t.unrouted(ctx, count, func(workload) error {
			start := time.Now()
			conn, connectErr := t.connect(ctx)
			_, err := t.startRelay("RELAY_RETRY_MIN=100ms", "RELAY_RETRY_MAX=1s")
			if err := errors.Join(connectErr, err); err != nil {
				return err
			}
			if err := awaitTrue(ctx, conn, `SELECT EXISTS (SELECT FROM outbox.messages WHERE status = 'dead')`); err != nil {
				return err
			}
			// Giving up early would write less too. The waits add up to 16.5 s, less a quarter of jitter.
			if took := time.Since(start); took < 12*time.Second {
				return fmt.Errorf("a row died after %s, too soon for %d attempts", took, defaultAttempts)
			}
			return awaitNone(ctx, conn, "status <> 'dead'")
		})
	}}
}

// recovery adds the binding after the outage, to a relay with the default waits.
func recovery(count int, outage time.Duration) contender {
	return contender{nameRelay, func(ctx context.Context, t *trial) error {
		return t.unrouted(ctx, count, func(w workload) error {
			t.ledger.expect(w)
			if err := errors.Join(t.addReadyRelay(ctx), wait.For(ctx, outage), t.broker.(*rabbitMQ).bind()); err != nil {
				return err
			}
			start := time.Now()
			err := t.awaitCount(ctx, count, func(int) error { return nil })
			t.sample[recoverySeconds] = time.Since(start).Seconds()
			return err
		})
	}}
}
