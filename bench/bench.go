package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// fsync is on by default. Naming it here would keep a fleet from being built without.
var postgresSettings = []string{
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
	checkout     *build
	lastBuild    *build // of the last release, once it is needed
	databaseName int
	cleanups

	// These outlive a trial because they are slow to make.
	connectors map[string]*debezium // by contender
	counted    *testenv.Postgres    // under valgrind
	retained   *database
	fleets     map[layout]*fleet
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
	b.brokers, b.connectors, b.fleets = map[brokerKind]broker{}, map[string]*debezium{}, map[layout]*fleet{}
	if b.relay == "" {
		if b.relay, err = b.compileCheckout(ctx); err != nil {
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
	b.checkout, err = b.newBuild(ctx, b.relay, b.env)
	return err
}

func (b *bench) broker(ctx context.Context, kind brokerKind) (broker, error) {
	if started := b.brokers[kind]; started != nil || kind == noBroker {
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
	for _, connector := range b.connectors {
		connector.Close()
		err = errors.Join(err, connector.database.drop(ctx))
	}
	clear(b.connectors)
	if b.counted != nil {
		b.counted.Close() // one scenario uses it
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
	if err := errors.Join(cpuErr, memoryErr, b.checkout.empty.scan(ctx, "SHOW server_version", &version)); err != nil {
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
