package main

import (
	"context"
	"fmt"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// What another connection does, and then leaves open.
const (
	holdSnapshot = `BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM outbox.messages`
	holdEnqueue  = `BEGIN; INSERT INTO outbox.messages (topic, key, payload) VALUES ('` + topic + `', 'open', 'never committed')`
)

// besideOpenTransaction keeps one relay running while rows pass, and then
// samples a drain, writers at full speed, and steady traffic.
func (o options) besideOpenTransaction(name, open string) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		writers, err := t.relaysAndWriters(ctx, 1)
		if err != nil {
			return err
		}
		var age time.Duration
		var holder int
		if open != "" {
			conn, err := t.connect(ctx)
			if err != nil {
				return err
			}
			if _, err := conn.Exec(ctx, open); err != nil {
				return err
			}
			age, holder = o.snapshotAge, int(conn.PgConn().PID())
		}
		if err := t.pass(ctx, o.passingRows(), age); err != nil {
			return err
		}
		if err := t.drainRunning(ctx, messages(o.scaled(t.scenario.broker.backlog()/2))); err != nil {
			return err
		}
		burst := t.expect(messages(o.scaled(10_000))).workload
		t.sample[liveRate], _, err = t.clock(ctx, burst.count, func(ctx context.Context) error {
			_, err := write(ctx, writers, burst, 0)
			return err
		})
		if err != nil {
			return err
		}
		if err := t.warmUp(ctx, writers); err != nil {
			return err
		}
		if err := t.sampleLatency(ctx, writers, messages(o.scaled(2000)), 1000); err != nil || open == "" {
			return err
		}
		// No row, and so an error, if the transaction did not hold vacuum back to the end.
		var seconds float64
		err = t.db.scan(ctx, fmt.Sprint(`
			SELECT extract(epoch FROM now() - xact_start)::float8 FROM pg_stat_activity
			WHERE coalesce(backend_xmin, backend_xid) IS NOT NULL AND pid = `, holder), &seconds)
		t.sample[openSeconds] = seconds
		return err
	}}
}

// pass sends rows through the running relay, spread over a span of time.
func (t *trial) pass(ctx context.Context, rows int, span time.Duration) error {
	steps := 1 + min(rows-1, int(span/time.Second))
	all := t.expect(messages(rows)).workload
	start := time.Now()
	for step := range steps {
		part := all
		part.first = all.first + rows*step/steps
		part.count = all.first + rows*(step+1)/steps - part.first
		if err := t.db.load(ctx, outboxRows, part, rowsPerCommit); err != nil {
			return err
		}
		if err := wait.For(ctx, time.Until(start.Add(span*time.Duration(step+1)/time.Duration(steps)))); err != nil {
			return err
		}
	}
	return t.awaitCount(ctx, rows, func(int) error { return nil })
}

// drainRunning gives a running relay a backlog, which one commit makes visible.
func (t *trial) drainRunning(ctx context.Context, w workload) error {
	w = t.expect(w).workload
	conn, err := t.connect(ctx)
	if err != nil {
		return err
	}
	tx, err := conn.Begin(ctx)
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, `
		WITH m AS (SELECT r.* FROM (SELECT $1::bytea pool, $2::bigint low, $3::bigint high) given, LATERAL (`+w.rowsSQL()+`) r)`+outboxRows,
		pool, w.first, w.end()-1)
	if err != nil {
		return err
	}
	return t.drain(ctx, w.count, tx.Commit)
}
