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
	// The router has no use for deletes, so Postgres need not send them.
	insertsOnly = `DO $$ BEGIN EXECUTE (SELECT format('ALTER PUBLICATION %I SET (publish = insert)', pubname) FROM pg_publication); END $$`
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
}

const (
	debeziumSnappy   = "producer.override.compression.type=snappy"
	debeziumNoLinger = "producer.override.linger.ms=0"
)

type debezium struct {
	*testenv.Debezium
	database *database
}

// useDebezium leaves the trial with a connector that is warm and paused, and an empty table.
func (t *trial) useDebezium(ctx context.Context, properties []string) error {
	if t.connectors[t.contender] == nil {
		if err := t.warmDebezium(ctx, slices.Concat(debeziumProperties, properties)); err != nil {
			return err
		}
	}
	t.debezium = t.connectors[t.contender]
	t.db = t.debezium.database
	t.watch(t.debezium.Pid())
	return t.db.exec(ctx, "TRUNCATE public.outbox")
}

func (t *trial) warmDebezium(ctx context.Context, properties []string) error {
	db, err := t.createDatabase(ctx, t.build.empty.name)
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
	if err = errors.Join(db.exec(ctx, insertsOnly), db.load(ctx, debeziumRows, w, rowsPerCommit)); err == nil {
		err = t.awaitCount(ctx, w.count, func(int) error { return nil })
	}
	if err := errors.Join(err, started.Pause(ctx), t.broker.empty(ctx)); err != nil {
		started.Close()
		return errors.Join(err, errors.New(started.Log()))
	}
	t.connectors[t.contender] = &debezium{started, db}
	return nil
}

// withDebeziumPaused pauses the connector after a trial, so that it does not read the others' WAL.
func withDebeziumPaused(name string, run func(context.Context, *trial) error, properties ...string) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		if err := t.useDebezium(ctx, properties); err != nil {
			return err
		}
		return errors.Join(run(ctx, t), t.debezium.Pause(context.WithoutCancel(ctx)))
	}}
}

func debeziumDrain(name string, w workload, properties ...string) contender {
	return withDebeziumPaused(name, func(ctx context.Context, t *trial) error {
		if err := t.db.load(ctx, debeziumRows, t.expect(w).workload, rowsPerCommit); err != nil {
			return err
		}
		if err := t.drain(ctx, w.count, t.debezium.Resume); err != nil {
			return err
		}
		return t.addCleaning(ctx, w.count, t.cleanDebezium)
	}, properties...)
}

func (t *trial) cleanDebezium(ctx context.Context) (float64, error) {
	return t.cleanByHand(ctx, "public.outbox")
}

func debeziumLive(count, perSecond int) contender {
	return withDebeziumPaused(nameDebezium, func(ctx context.Context, t *trial) error {
		writers, err := t.outboxWriters(ctx, withDebezium)
		if err := errors.Join(err, t.debezium.Resume(ctx)); err != nil {
			return err
		}
		err = t.live(ctx, writers, messages(count), perSecond)
		delete(t.sample, memory) // its peak is from the backlogs that warmed it up
		return err
	}, debeziumNoLinger)
}
