package e2e

import (
	"context"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/e2e/broker"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const (
	rabbitMQ = "rabbitmq"
	kafka    = "kafka"

	kib = 1 << 10
	mib = 1 << 20
	// kafkaTopicLimit is below the relay's own limit, so that tests can pass either.
	kafkaTopicLimit = 600 * kib

	patience = 2 * time.Minute
)

var (
	startRabbitMQ = sync.OnceValues(func() (*testenv.RabbitMQ, error) {
		// The default of RabbitMQ 4; 3.10 would take more.
		return testenv.StartRabbitMQ(context.Background(), "max_message_size = "+strconv.Itoa(16*mib))
	})
	startKafka = sync.OnceValues(func() (*testenv.Kafka, error) { return testenv.StartKafka(context.Background()) })
)

func TestMain(m *testing.M) {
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

var brokers = map[string]func(*testing.T) broker.Broker{
	rabbitMQ: func(t *testing.T) broker.Broker { return broker.NewRabbitMQ(started(t, startRabbitMQ).URL()) },
	kafka: func(t *testing.T) broker.Broker {
		return broker.NewKafka(started(t, startKafka), map[string]string{"max.message.bytes": strconv.Itoa(kafkaTopicLimit)})
	},
}

// onEachBroker runs a test that leaves the servers alone, beside the others.
func onEachBroker(t *testing.T, test func(*testing.T, *rig)) {
	t.Parallel()
	for kind := range brokers {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			test(t, newRig(t, kind))
		})
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := 2 * time.Millisecond; !done(); pause = min(pause*3/2, 200*time.Millisecond) {
		require.False(t, time.Now().After(deadline), "gave up waiting for %s", what)
		time.Sleep(pause)
	}
}
