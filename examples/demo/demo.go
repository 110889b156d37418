package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// Each act of the demo lasts for this many messages.
const act = 1000

type demo struct {
	programs *testenv.Workspace
	postgres *testenv.Postgres
	broker   *broker
	inPython bool

	db  *pgx.Conn // the order service's
	env []string
}

func (d *demo) close() {
	if d.programs != nil {
		d.programs.Close()
	}
	if d.postgres != nil {
		d.postgres.Close()
	}
	if d.broker != nil {
		d.broker.close()
	}
}

func (d *demo) play(ctx context.Context) (r report, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()

	d.env = append([]string{"RELAY_HTTP_ADDR=off"}, d.broker.env...)
	if err := d.createDatabase(ctx, "shop", "migrate"); err != nil {
		return r, err
	}
	if d.db, err = pgx.Connect(ctx, d.postgres.URL("shop")); err != nil {
		return r, err
	}
	defer func() { _ = d.db.Close(ctx) }()

	fmt.Println("Starting a stand-in card processor, and billing twice: naive, and with the inbox")
	cards, err := d.startCards(ctx)
	if err != nil {
		return r, err
	}
	naive, err := d.startBilling(ctx, naiveName, cards, fail)
	if err != nil {
		return r, err
	}
	careful, err := d.startBilling(ctx, inboxName, cards, fail)
	if err != nil {
		return r, err
	}
	if err := d.streamThroughAKill(ctx); err != nil {
		return r, err
	}

	if r.naive, err = naive.finish(ctx); err != nil {
		return r, err
	}
	if r.inbox, err = careful.finish(ctx); err != nil {
		return r, err
	}
	// The service's own table, not the outbox: an order at version 3 has committed the changes 1, 2 and 3.
	committed, err := collect[change](ctx, d.db, "SELECT id, generate_series(1, version) FROM orders")
	if err != nil {
		return r, err
	}
	arrived, err := d.broker.readAll(ctx)
	if err != nil {
		return r, err
	}
	r.messages, err = count(committed, arrived)
	return r, err
}

func (d *demo) createDatabase(ctx context.Context, name string, migrate ...string) error {
	if err := d.postgres.Exec(ctx, "postgres", "CREATE DATABASE "+name); err != nil || len(migrate) == 0 {
		return err
	}
	process, err := d.start("relay", name, migrate...)
	if err != nil {
		return err
	}
	return process.Wait(ctx)
}

func (d *demo) streamThroughAKill(ctx context.Context) error {
	if _, err := d.db.Exec(ctx, trapSQL); err != nil {
		return err
	}
	fmt.Println("Starting relay run and the order service; one payment in ten rolls back")
	relay, err := d.start("relay", "shop", "run")
	if err != nil {
		return err
	}
	orders, err := d.start("orders", "shop", "-customers=8", "-pause=20ms")
	if err != nil {
		return err
	}
	before, err := d.await(ctx, func(p progress) bool { return p.sent >= act }, relay, orders)
	if err != nil {
		return err
	}

	if err := d.killBeforeMarking(ctx, relay, orders); err != nil {
		return err
	}
	fmt.Printf("  SIGKILL to the relay after about %d messages, between the broker's confirm and its own commit\n", before.sent)
	down, err := d.await(ctx, func(p progress) bool { return p.waiting >= act }, orders)
	if err != nil {
		return err
	}

	fmt.Printf("Starting the relay again, with %d messages waiting\n", down.waiting)
	if relay, err = d.start("relay", "shop", "run"); err != nil {
		return err
	}
	if _, err := d.await(ctx, func(p progress) bool { return p.sent >= down.sent+down.waiting+act }, relay, orders); err != nil {
		return err
	}

	fmt.Println("Stopping the order service, and letting the relay and billing finish")
	if err := stop(ctx, orders); err != nil {
		return err
	}
	if _, err := d.await(ctx, func(p progress) bool { return p.waiting == 0 }, relay); err != nil {
		return err
	}
	return stop(ctx, relay)
}

// While the demo holds the lock, this trigger stalls a relay that is marking a
// payment's message as sent. A kill at a random moment would often miss that.
const trapSQL = `
	CREATE FUNCTION trap() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';
	CREATE TRIGGER trap BEFORE UPDATE ON outbox.messages FOR EACH ROW
		WHEN (NEW.status = 'sent' AND NEW.type = 'order.paid') EXECUTE FUNCTION trap()`

const trapped = ` FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (0, 1, 1) AND NOT granted`

func (d *demo) killBeforeMarking(ctx context.Context, relay, orders *testenv.Process) error {
	if _, err := d.db.Exec(ctx, "SELECT pg_advisory_lock(1)"); err != nil {
		return err
	}
	if _, err := d.await(ctx, func(p progress) bool { return p.trapped > 0 }, relay, orders); err != nil {
		return err
	}
	if err := relay.Kill(); err != nil {
		return err
	}
	// A session that waits for a lock does not notice that its client has gone.
	_, err := d.db.Exec(ctx, "SELECT pg_terminate_backend(pid, 10000)"+trapped+"; SELECT pg_advisory_unlock(1)")
	return err
}

// start runs a program on one of the databases, which also names its log.
func (d *demo) start(program, database string, args ...string) (*testenv.Process, error) {
	url := d.postgres.URL(database)
	if !filepath.IsAbs(program) {
		program = filepath.Join(d.programs.Dir(), program)
	}
	cmd := exec.Command(program, args...)
	cmd.Env = slices.Concat(d.env, []string{"DATABASE_URL=" + url, "RELAY_DATABASE_URL=" + url, "RELAY_CONSUMER=" + database})
	return d.programs.Spawn(filepath.Base(program)+"-"+database, cmd)
}

func stop(ctx context.Context, p *testenv.Process) error {
	return errors.Join(p.Stop(syscall.SIGTERM), p.Wait(ctx))
}

type progress struct{ sent, waiting, trapped int }

// await watches the outbox until it reaches a goal, for which the given processes must keep running.
func (d *demo) await(ctx context.Context, reached func(progress) bool, running ...*testenv.Process) (p progress, err error) {
	err = poll(ctx, func() (bool, error) {
		err := d.db.QueryRow(ctx, `SELECT count(*) FILTER (WHERE status = 'sent'), count(*) FILTER (WHERE status <> 'sent'),
			(SELECT count(*)`+trapped+`) FROM outbox.messages`).Scan(&p.sent, &p.waiting, &p.trapped)
		return reached(p), errors.Join(err, stillRunning(running...))
	})
	return p, err
}

func poll(ctx context.Context, done func() (bool, error)) error {
	for ; ctx.Err() == nil; _ = wait.For(ctx, 50*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
	}
	return ctx.Err()
}

func stillRunning(processes ...*testenv.Process) error {
	for _, process := range processes {
		select {
		case <-process.Done():
			return fmt.Errorf("a program ended early:\n%s", process.Log())
		default:
		}
	}
	return nil
}

func collect[T any](ctx context.Context, db *pgx.Conn, sql string) ([]T, error) {
	rows, _ := db.Query(ctx, sql) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[T])
}
