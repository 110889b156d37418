//go:build faults

package faults

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so more can run at once than there are cores.
	// The command line is parsed later, and can still say otherwise.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	rig.Main(m)
}

// With these settings, a row that was charged for an outage would die within 100 ms.
var fewAttempts = []string{"RELAY_MAX_ATTEMPTS=3", "RELAY_RETRY_MIN=20ms", "RELAY_RETRY_MAX=40ms"}

// With these, a refused row is tried often and never dies.
var endlessAttempts = []string{"RELAY_MAX_ATTEMPTS=1000000", "RELAY_RETRY_MIN=20ms", "RELAY_RETRY_MAX=200ms"}

func with(settings []string, more ...string) []string { return slices.Concat(settings, more) }

// own starts a server that ends with the test.
func own[T interface{ Close() }](t *testing.T, start func(context.Context, ...string) (T, error), settings ...string) T {
	t.Helper()
	server, err := start(t.Context(), settings...)
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

// server is a broker's process.
type server interface {
	Start(context.Context) error
	Kill() error
	Freeze() error
	Thaw() error
}

// onEachOwnBroker runs a test that may harm its broker. Each call of newRig
// gives a new outbox and topic on that broker.
func onEachOwnBroker(t *testing.T, test func(t *testing.T, s server, newRig func() *rig.Rig)) {
	t.Parallel()
	t.Run(rig.RabbitMQ, func(t *testing.T) {
		t.Parallel()
		s := own(t, testenv.StartRabbitMQ)
		test(t, s, func() *rig.Rig {
			r := on(t, broker.NewRabbitMQ(s.URL()))
			require.NoError(t, s.SyncTopology(t.Context()))
			return r
		})
	})
	t.Run(rig.Kafka, func(t *testing.T) {
		t.Parallel()
		s := own(t, testenv.StartKafka)
		test(t, s, func() *rig.Rig { return on(t, broker.NewKafka(s, nil)) })
	})
}

// on makes a rig on the shared Postgres.
func on(t *testing.T, b broker.Broker) *rig.Rig {
	t.Helper()
	return rig.On(t, testenv.SharedPostgres(t).NewOutbox(t), b)
}

// flow commits rows on keys that all calls share, and audits the run so far.
func flow(r *rig.Rig) audit.Verdict {
	r.T.Helper()
	r.Commit(rig.Spread(200, "k", 50)...)
	return r.Audit(0)
}

func awaitTrue(r *rig.Rig, what, sql string, args ...any) {
	r.T.Helper()
	rig.Await(r.T, what, func() bool { return rig.Value[bool](r, sql, args...) })
}

// awaitArrivals waits without a look at the outbox.
func awaitArrivals(r *rig.Rig, n int) {
	r.T.Helper()
	rig.Await(r.T, fmt.Sprint(n, " arrivals"), func() bool { r.Messages(); return len(r.Arrivals) >= n })
}

func stop(p *rig.Relay) {
	_ = syscall.Kill(p.Pid(), syscall.SIGTERM)
	p.AwaitCleanExit()
}

func kafkaClient(t *testing.T, brokers []string, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(brokers...), kgo.MetadataMinAge(10*time.Millisecond))...)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

func amqpChannel(t *testing.T, url string) *amqp.Channel {
	t.Helper()
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	channel, err := conn.Channel()
	require.NoError(t, err)
	return channel
}
