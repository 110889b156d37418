package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// Each act of the demo lasts for this many messages.
const act = 1000

type demo struct {
	programs *testenv.Workspace
	postgres *testenv.Postgres
	broker   *broker

	db  *pgx.Conn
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

func (d *demo) play(ctx context.Context) (tally, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	httpPort, err := testenv.FreePort()
	if err != nil {
		return tally{}, err
	}
	url := d.postgres.URL("postgres")
	d.env = append([]string{"DATABASE_URL=" + url, "RELAY_DATABASE_URL=" + url,
		fmt.Sprintf("RELAY_HTTP_ADDR=127.0.0.1:%d", httpPort)}, d.broker.env...)
	if d.db, err = pgx.Connect(ctx, url); err != nil {
		return tally{}, err
	}
	defer func() { _ = d.db.Close(ctx) }()

	if err := d.streamThroughAKill(ctx); err != nil {
		return tally{}, err
	}
	committed, err := d.committed(ctx)
	if err != nil {
		return tally{}, err
	}
	arrived, err := d.broker.readAll(ctx)
	if err != nil {
		return tally{}, err
	}
	return count(committed, arrived)
}

func (d *demo) streamThroughAKill(ctx context.Context) error {
	fmt.Println("Running relay migrate")
	migrate, err := d.start("relay", "migrate")
	if err != nil {
		return err
	}
	if err := migrate.Wait(ctx); err != nil {
		return err
	}

	fmt.Println("Starting relay run and the order service; one payment in ten rolls back")
	relay, err := d.start("relay", "run")
	if err != nil {
		return err
	}
	orders, err := d.start("orders", "-customers=8", "-pause=10ms")
	if err != nil {
		return err
	}
	before, err := d.await(ctx, func(p progress) bool { return p.sent >= act }, relay, orders)
	if err != nil {
		return err
	}

	if err := relay.Kill(); err != nil {
		return err
	}
	fmt.Printf("Killed the relay with SIGKILL after about %d messages; orders keep coming\n", before.sent)
	down, err := d.await(ctx, func(p progress) bool { return p.waiting >= act }, orders)
	if err != nil {
		return err
	}

	fmt.Printf("Starting the relay again, with %d messages waiting\n", down.waiting)
	if relay, err = d.start("relay", "run"); err != nil {
		return err
	}
	if _, err := d.await(ctx, func(p progress) bool { return p.sent >= down.sent+down.waiting+act }, relay, orders); err != nil {
		return err
	}

	fmt.Println("Stopping the order service, and letting the relay finish")
	if err := errors.Join(orders.Stop(syscall.SIGTERM), orders.Wait(ctx)); err != nil {
		return err
	}
	if _, err := d.await(ctx, func(p progress) bool { return p.waiting == 0 }, relay); err != nil {
		return err
	}
	return errors.Join(relay.Stop(syscall.SIGTERM), relay.Wait(ctx))
}

func (d *demo) start(program string, args ...string) (*testenv.Process, error) {
	cmd := exec.Command(filepath.Join(d.programs.Dir(), program), args...)
	cmd.Env = d.env
	return d.programs.Spawn(program, cmd)
}

type progress struct{ sent, waiting int }

// await watches the outbox until it reaches a goal, for which the given processes must keep running.
func (d *demo) await(ctx context.Context, reached func(progress) bool, running ...*testenv.Process) (progress, error) {
	for {
		var p progress
		err := d.db.QueryRow(ctx, `SELECT count(*) FILTER (WHERE status = 'sent'), count(*) FILTER (WHERE status <> 'sent')
			FROM outbox.messages`).Scan(&p.sent, &p.waiting)
		if err != nil || reached(p) {
			return p, err
		}
		for _, process := range running {
			select {
			case <-process.Done():
				return p, fmt.Errorf("a program ended early:\n%s", process.Log())
			default:
			}
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// committed reads the service's own table, not the outbox: an order at version
// 3 has committed the changes 1, 2 and 3.
func (d *demo) committed(ctx context.Context) ([]change, error) {
	rows, err := d.db.Query(ctx, "SELECT id, generate_series(1, version) FROM orders")
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowToStructByPos[change])
}
