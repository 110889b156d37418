package rig

import (
	"context"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
)

// The kinds of broker, and sizes.
const (
	RabbitMQ = "rabbitmq"
	Kafka    = "kafka"

	KiB = 1 << 10
	MiB = 1 << 20
	// KafkaTopicLimit is below the relay's own limit, so that tests can pass either.
	KafkaTopicLimit = 600 * KiB

	// Patience bounds each wait.
	Patience = 2 * time.Minute
)

// Kinds lists the kinds of broker.
var Kinds = []string{RabbitMQ, Kafka}

var (
	startRabbitMQ = sync.OnceValues(func() (*testenv.RabbitMQ, error) {
		// The default of RabbitMQ 4; 3.10 would take more.
		return testenv.StartRabbitMQ(context.Background(), "max_message_size = "+strconv.Itoa(16*MiB))
	})
	startKafka = sync.OnceValues(func() (*testenv.Kafka, error) {
		// Retention runs often, so that a test can wait for it.
		return testenv.StartKafka(context.Background(), "log.retention.check.interval.ms=2000", "log.initial.task.delay.ms=0")
	})
)

// Main runs a package's tests with one shared server of each kind, and exits.
func Main(m *testing.M) {
	// The brokers start side by side. Tests report a failure when they ask for one.
	go func() { _, _ = startRabbitMQ() }()
	go func() { _, _ = startKafka() }()
	code := m.Run()
	if server, err := startRabbitMQ(); err == nil {
		server.Close()
	}
	if server, err := startKafka(); err == nil {
		server.Close()
	}
	testenv.CloseShared()
	os.Exit(code)
}

func started[T any](t *testing.T, start func() (T, error)) T {
	t.Helper()
	server, err := start()
	require.NoError(t, err)
	return server
}

// SharedRabbitMQ returns the test binary's node.
func SharedRabbitMQ(t *testing.T) *testenv.RabbitMQ { return started(t, startRabbitMQ) }

// SharedKafka returns the test binary's broker.
func SharedKafka(t *testing.T) *testenv.Kafka { return started(t, startKafka) }

// SharedBroker returns a new share of the shared server of a kind.
func SharedBroker(t *testing.T, kind string) broker.Broker {
	if kind == RabbitMQ {
		return broker.NewRabbitMQ(SharedRabbitMQ(t).URL())
	}
	return broker.NewKafka(SharedKafka(t), map[string]string{"max.message.bytes": strconv.Itoa(KafkaTopicLimit)})
}

// OnEachBroker runs a test that leaves the servers alone, beside the others.
func OnEachBroker(t *testing.T, test func(*testing.T, *Rig)) {
	t.Parallel()
	for _, kind := range Kinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			test(t, New(t, kind))
		})
	}
}

// Await polls until done, and fails the test after Patience.
func Await(t *testing.T, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 2 * time.Millisecond; !done(); pause = min(pause*3/2, 200*time.Millisecond) {
		require.False(t, time.Now().After(deadline), "gave up waiting for %s", what)
		time.Sleep(pause)
	}
}
