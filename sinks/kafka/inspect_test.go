package kafka_test

import (
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

const (
	loggedIn = `^ok login: Kafka broker \d at 127`
	writable = `^ok topic: `
	oneCopy  = `^warning replication: .* replication factor 1,`
)

func to(topic string) []sinks.Route { return []sinks.Route{{Topic: topic}} }

func TestInspectChecksTopicsAndCreatesNothing(t *testing.T) {
	t.Parallel()
	needBroker(t)
	sink := newSink(t, kafka.Config{})
	sinktest.Finds(t, sink, nil, loggedIn)
	sinktest.Finds(t, sink, to("orders/new"), loggedIn, `^failure topic: .* not a legal Kafka name`)
	sinktest.Finds(t, sink, to("never-made"), loggedIn, `^failure topic: topic "never-made" does not exist`)
	sinktest.Finds(t, newSink(t, kafka.Config{CreateTopics: true}), to("never-made"), loggedIn, `^warning topic: .* will ask for one`)

	risky := broker.CreateTopic(t, 2, map[string]string{"min.insync.replicas": "2", "unclean.leader.election.enable": "true"})
	sinktest.Finds(t, sink, append(to(risky), sinks.Route{Topic: risky, Exchange: "ignored"}),
		loggedIn, writable, oneCopy, `^warning replication: .* above its replication factor`, `^warning replication: .* unclean`)
	require.Empty(t, stored(t, broker.Brokers(), risky))
	// This broker creates topics on request, and in order, so one would be there by now.
	topics, err := admin(t).ListTopics(t.Context())
	require.NoError(t, err)
	require.False(t, topics.Has("never-made"))
}

func TestInspectChecksLoginAndPermissions(t *testing.T) {
	t.Parallel()
	needBroker(t)
	allowing := func(user string, operation kadm.ACLOperation) []sinks.Route {
		topic := broker.CreateTopic(t, 1, nil)
		_, err := admin(t).CreateACLs(t.Context(),
			kadm.NewACLs().Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral).Allow(user).Operations(operation))
		require.NoError(t, err)
		return to(topic)
	}
	readOnly, writeOnly, hidden := allowing("User:relay", kadm.OpRead), allowing("User:relay", kadm.OpWrite), allowing("User:other", kadm.OpWrite)
	broker.CreateTopic(t, 1, nil) // the broker applies changes in order, so the rules now hold
	as := func(secret string) *kafka.Sink {
		return newSink(t, kafka.Config{Brokers: []string{broker.saslAddr}, SASLMechanism: "plain", Credentials: login(secret)})
	}
	sinktest.Finds(t, as("wrong"), readOnly, `^failure login: .*Correct RELAY_KAFKA_SASL_MECHANISM`)
	sinktest.Finds(t, as(password), readOnly, loggedIn, `^failure topic: .* may not write`)
	sinktest.Finds(t, as(password), hidden, loggedIn, `^failure topic: .* may not write`)
	sinktest.Finds(t, as(password), writeOnly, loggedIn, writable, oneCopy, `^warning replication: cannot read min.insync.replicas`)
}

func TestInspectTriesTheAdvertisedAddress(t *testing.T) {
	needBroker(t)
	properties, err := os.ReadFile(broker.Dir() + "/server.properties")
	require.NoError(t, err)
	behindProxy := regexp.MustCompile(`(?m)^listeners=.*PROXIED://([^,]+)`).FindStringSubmatch(string(properties))[1]
	broker.proxy.Refuse(true)
	defer broker.proxy.Refuse(false)
	sinktest.Finds(t, newSink(t, kafka.Config{Brokers: []string{broker.proxy.Addr()}}), nil, `^failure login: .*Start the brokers`)
	sinktest.Finds(t, newSink(t, kafka.Config{Brokers: []string{behindProxy}}), nil,
		`^failure login: Kafka broker 1 does not answer at `+broker.proxy.Addr()+`.*advertised.listeners`)
}

func TestInspectJudgesReplicasOnThreeBrokers(t *testing.T) {
	if os.Getenv("TESTENV_CLUSTER") == "" {
		t.Skip("starts three more brokers; set TESTENV_CLUSTER=1")
	}
	nodes, err := testenv.StartKafkaCluster(t.Context(), [testenv.ClusterSize][]string{})
	require.NoError(t, err)
	for _, node := range nodes {
		defer node.Close()
	}
	first, last := nodes[0], nodes[2]
	sink, cluster := newSink(t, kafka.Config{Brokers: first.Brokers()}), kadm.NewClient(newClient(t, first.Brokers()))
	require.Eventually(t, func() bool { return len(sink.Inspect(t.Context(), nil)) == len(nodes) }, deadline, 100*time.Millisecond)
	for _, minInSync := range []string{"1", "2", "3"} {
		_, err := cluster.CreateTopic(t.Context(), 1, 3, map[string]*string{"min.insync.replicas": &minInSync}, "min"+minInSync)
		require.NoError(t, err)
	}
	_, err = cluster.CreateTopic(t.Context(), 3, 1, map[string]*string{"min.insync.replicas": new("1")}, "single") // a partition on each broker
	require.NoError(t, err)

	// Each broker learns of a change in its own time.
	finds := func(topic string, patterns ...string) {
		t.Helper()
		require.EventuallyWithT(t, func(c *assert.CollectT) { sinktest.Finds(c, sink, to(topic), patterns...) }, deadline, 100*time.Millisecond)
	}
	finds("min1", loggedIn, loggedIn, loggedIn, writable, `^warning replication: .* on one broker only`)
	finds("min2", loggedIn, loggedIn, loggedIn, writable, `^ok replication: .* 3 replicas in sync`)
	finds("min3", loggedIn, loggedIn, loggedIn, writable, `^warning replication: .* restarting one broker`)
	finds("single", loggedIn, loggedIn, loggedIn, writable, oneCopy)

	require.NoError(t, last.Kill())
	finds("single", loggedIn, loggedIn, writable, `^failure replication: .* no leader for 1 of its 3`, oneCopy)
	finds("min2", loggedIn, loggedIn, writable, `^warning replication: .* 2 of 3 replicas in sync;`)
	finds("min3", loggedIn, loggedIn, writable, `^failure replication: .* and needs 3`, `^warning replication`)
}
