package main

import (
	"context"
	"errors"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const (
	debeziumTable = `
		CREATE TABLE public.outbox (
			id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL, type text, payload text)`
	debeziumInsert = `INSERT INTO public.outbox (id, aggregatetype, aggregateid, payload) `
	debeziumRows   = debeziumInsert + `SELECT id, '` + topic + `', key, encode(body, 'escape') FROM m`
	withDebezium   = `WITH o AS (` + insertOrder + `) ` + debeziumInsert + `VALUES ($3, '` + topic + `', $2, $4)`
)

// README.md gives the reason for each.
var debeziumProperties = []string{
	"transforms.outbox.route.topic.replacement=" + topic,
	"max.batch.size=4096",
	"max.queue.size=16384",
	"poll.interval.ms=5",
	"extended.headers.enabled=false",
	"producer.override.acks=all",
	"producer.override.enable.idempotence=true",
	"producer.override.max.in.flight.requests.per.connection=5",
	"producer.override.batch.size=262144",
	"producer.override.compression.type=snappy",
}

type debezium struct {
	*testenv.Debezium
	database *database
}

// useDebezium leaves the trial with a connector that is warm and paused.
func (t *trial) useDebezium(ctx context.Context, properties []string) error {
	if t.debezium == nil {
		if err := t.warmDebezium(ctx, slices.Concat(debeziumProperties, properties)); err != nil {
			return err
		}
	}
	t.db = t.debezium.database
	t.watch(t.debezium.Pid())
	return nil
}

func (t *trial) warmDebezium(ctx context.Context, properties []string) error {
	db, err := t.createDatabase(ctx, t.emptyOutbox.name)
	if err != nil {
		return err
	}
	if err := db.exec(ctx, debeziumTable); err != nil {
		return err
	}
	started, err := testenv.StartDebezium(ctx, t.postgres, db.name, t.broker.(*kafka).server, properties...)
	if err != nil {
		return err
	}
	t.bench.onClose(started.Close)
	w := db.number(messages(t.scaled(2 * onKafka.backlog())))
	if err = db.load(ctx, debeziumRows, w, rowsPerCommit); err == nil {
		err = t.awaitCount(ctx, w.count, func(int) error { return nil })
	}
	if err := errors.Join(err, started.Pause(ctx), t.broker.empty(ctx)); err != nil {
		started.Close()
		return errors.Join(err, errors.New(started.Log()))
	}
	t.debezium = &debezium{started, db}
	return nil
}

// withDebeziumPaused pauses the connector after a trial, so that it does not read the others' WAL.
func withDebeziumPaused(run func(context.Context, *trial) error, properties ...string) contender {
	return contender{nameDebezium, func(ctx context.Context, t *trial) error {
		if err := t.useDebezium(ctx, properties); err != nil {
			return err
		}
		return errors.Join(run(ctx, t), t.debezium.Pause(context.WithoutCancel(ctx)))
	}}
}

func debeziumDrain(w workload) contender {
	return withDebeziumPaused(func(ctx context.Context, t *trial) error {
		if err := t.db.load(ctx, debeziumRows, t.expect(w).workload, rowsPerCommit); err != nil {
			return err
		}
		return t.drain(ctx, w.count, t.debezium.Resume)
	})
}

func debeziumLive(count, perSecond int) contender {
	return withDebeziumPaused(func(ctx context.Context, t *trial) error {
		writers, err := t.outboxWriters(ctx, withDebezium)
		if err := errors.Join(err, t.debezium.Resume(ctx)); err != nil {
			return err
		}
		err = t.live(ctx, writers, messages(count), perSecond)
		delete(t.sample, memory) // its peak is from the backlogs that warmed it up
		return err
	}, "producer.override.linger.ms=0")
}
