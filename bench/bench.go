package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

var postgresSettings = []string{
	"fsync=on",
	"synchronous_commit=on",
	"wal_level=logical", // Debezium needs it, and all contenders share the server
	"shared_buffers=512MB",
	"max_wal_size=8GB", // with the next, no checkpoint starts under a clock
	"checkpoint_timeout=1h",
}

// bench is the servers of one run. A broker starts when it is first needed.
type bench struct {
	options
	postgres     *testenv.Postgres
	farPostgres  string // its address behind the added delay
	brokers      map[brokerKind]broker
	templates    map[workload]*database
	emptyOutbox  *database
	databaseName int
	cleanups

	// These outlive a trial because they are slow to make.
	debezium *debezium
	retained *database
}

// cleanups runs what was put off, the latest first.
type cleanups []func()

func (c *cleanups) onClose(f func()) { *c = append(*c, f) }

func (c *cleanups) close() {
	for _, f := range slices.Backward(*c) {
		f()
	}
	*c = nil
}

func (b *bench) start(ctx context.Context) (err error) {
	b.brokers, b.templates = map[brokerKind]broker{}, map[workload]*database{}
	if b.relay == "" {
		if err := b.buildRelay(ctx); err != nil {
			return err
		}
	}
	if b.postgres, err = testenv.StartPostgres(ctx, postgresSettings...); err != nil {
		return err
	}
	b.onClose(b.postgres.Close)
	if b.farPostgres, err = b.delay(b.postgres.Addr()); err != nil {
		return err
	}
	if b.emptyOutbox, err = b.createDatabase(ctx, "template0"); err != nil {
		return err
	}
	migrate := exec.CommandContext(ctx, b.relay, "migrate")
	migrate.Env = []string{"RELAY_DATABASE_URL=" + b.emptyOutbox.url()}
	if out, err := migrate.CombinedOutput(); err != nil {
		return fmt.Errorf("%s migrate: %w\n%s", b.relay, err, out)
	}
	return b.emptyOutbox.exec(ctx, `CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL)`)
}

// buildRelay builds in the product's own module, so the peers' dependencies
// cannot change the binary.
func (b *bench) buildRelay(ctx context.Context) error {
	workspace, err := testenv.NewWorkspace("bin")
	if err != nil {
		return err
	}
	b.onClose(workspace.Close)
	b.relay = filepath.Join(workspace.Dir(), "relay")
	build := exec.CommandContext(ctx, "go", "-C", "..", "build", "-buildvcs=false", "-o", b.relay, "./cmd/relay")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build the relay (run this in bench/, or pass -relay): %w\n%s", err, out)
	}
	return nil
}

func (b *bench) broker(ctx context.Context, kind brokerKind) (broker, error) {
	if started := b.brokers[kind]; started != nil {
		return started, nil
	}
	start := b.startRabbitMQ
	if kind == onKafka {
		start = b.startKafka
	}
	started, err := start(ctx)
	if err != nil {
		return nil, err
	}
	b.brokers[kind] = started
	// Otherwise the first contender would pay for loading the broker's code.
	_, err = b.try(ctx, scenario{broker: kind}, limit(messages(b.scaled(kind.backlog())), manyConnections))
	return started, err
}

// release frees what the last scenario kept between its rounds.
func (b *bench) release(ctx context.Context) (err error) {
	if b.debezium != nil {
		b.debezium.Close()
		err, b.debezium = b.debezium.database.drop(ctx), nil
	}
	if b.retained != nil {
		err, b.retained = errors.Join(err, b.retained.drop(ctx)), nil
	}
	return err
}

// describe names the machine and the servers that have been started.
func (b *bench) describe(ctx context.Context) (string, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	cpus, cpuErr := proc.CPUInfo()
	memory, memoryErr := proc.Meminfo()
	var version string
	if err := errors.Join(cpuErr, memoryErr, b.emptyOutbox.scan(ctx, "SHOW server_version", &version)); err != nil {
		return "", err
	}
	parts := []string{
		fmt.Sprintf("%d cores (%s) and %.0f GiB for everything", runtime.NumCPU(), cpus[0].ModelName, float64(*memory.MemTotalBytes)/(1<<30)),
		"PostgreSQL " + strings.Fields(version)[0],
	}
	for _, kind := range slices.Sorted(maps.Keys(b.brokers)) {
		parts = append(parts, b.brokers[kind].version())
	}
	return strings.Join(parts, ", "), nil
}
