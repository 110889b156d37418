package main

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// watchInterval is how often the harness looks at the broker, and so the clock's resolution.
const watchInterval = 10 * time.Millisecond

// contender is one row of a scenario's table.
type contender struct {
	name string
	run  func(context.Context, *trial) error
}

// trial is one run of one contender.
type trial struct {
	*bench
	cleanups
	scenario  scenario
	contender string
	build     *build
	debezium  *debezium
	broker    broker
	postgres  *testenv.Postgres // the run's, or a fleet's
	db        *database
	ledger    ledger
	sample    sample
	workspace *testenv.Workspace
	relays    []*testenv.Process
	fail      context.CancelCauseFunc
	// listen starts the consumer, the first time.
	listen func()

	mu   sync.Mutex
	pids []int // of the contender's processes
}

// try returns a sample only if every message arrived once, unchanged and in its key's order.
func (b *bench) try(ctx context.Context, s scenario, c contender) (_ sample, err error) {
	t := &trial{bench: b, scenario: s, contender: c.name, build: b.checkout, postgres: b.postgres, sample: sample{}}
	defer t.close()
	if t.workspace, err = testenv.NewWorkspace("trial"); err != nil {
		return nil, err
	}
	t.onClose(t.workspace.Close)

	limit := b.timeout + b.snapshotAge
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the trial took over %s; see -timeout", limit))
	defer cancel()
	ctx, t.fail = context.WithCancelCause(ctx)
	var consumer sync.WaitGroup
	defer consumer.Wait()
	defer t.fail(nil)
	t.listen = sync.OnceFunc(func() { consumer.Go(func() { t.fail(t.broker.consume(ctx, s.far, &t.ledger)) }) })

	if s.broker == noBroker {
		return t.sample, c.run(ctx, t)
	}
	if t.broker, err = b.broker(ctx, s.broker); err != nil {
		return nil, err
	}
	if err := t.broker.empty(ctx); err != nil {
		return nil, err
	}
	if err = c.run(ctx, t); err == nil {
		t.listen()
		err = t.ledger.await(ctx)
	}
	if err = errors.Join(err, t.stopRelays()); err == nil {
		// A copy may still be on its way, behind the last message that was expected.
		err = errors.Join(wait.For(ctx, 200*time.Millisecond), t.ledger.await(ctx))
	}
	if err != nil {
		if cause := context.Cause(ctx); cause != nil && !errors.Is(err, cause) {
			err = errors.Join(cause, err)
		}
		return nil, err
	}
	return t.sample, nil
}

// copyDatabase gives the trial a database of its own.
func (t *trial) copyDatabase(ctx context.Context, template *database) (err error) {
	if t.db, err = t.createDatabase(ctx, template.name); err != nil {
		return err
	}
	t.db.next = template.next
	// A database that stays behind goes with the server.
	t.onClose(func() { _ = t.db.drop(context.WithoutCancel(ctx)) })
	return nil
}

// databaseURL is the address for the contender and its writers.
func (t *trial) databaseURL() string {
	u, _ := url.Parse(t.db.url())
	if t.scenario.far {
		u.Host = t.farPostgres
	}
	return u.String()
}

// expect numbers w's messages, and enters them in the ledger.
func (t *trial) expect(w workload) *account { return t.ledger.expect(t.db.number(w)) }

func (t *trial) watch(pid int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pids = append(t.pids, pid)
}

func (t *trial) watched() []int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pids
}

// quiesce finishes the work that setting up left behind, before a clock starts.
func (t *trial) quiesce(ctx context.Context) error {
	err := t.postgres.Exec(ctx, "postgres", "CHECKPOINT")
	syscall.Sync()
	runtime.GC()
	return err
}

// stopAutovacuum lasts until the end of the trial.
func (t *trial) stopAutovacuum(ctx context.Context) error {
	t.onClose(func() {
		_ = t.checkout.empty.exec(context.WithoutCancel(ctx), "ALTER SYSTEM RESET autovacuum", "SELECT pg_reload_conf()")
	})
	return t.checkout.empty.exec(ctx, "ALTER SYSTEM SET autovacuum = off", "SELECT pg_reload_conf()")
}

// awaitCount returns when the broker has total messages.
func (t *trial) awaitCount(ctx context.Context, total int, look func(count int) error) error {
	for {
		count, err := t.broker.count(ctx)
		if err != nil || count >= total {
			return err
		}
		if err := errors.Join(look(count), wait.For(ctx, watchInterval)); err != nil {
			return fmt.Errorf("the broker has %d of %d messages: %w", count, total, err)
		}
	}
}
