//go:build faults

package faults

import (
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// Three nodes are slow to start, so one cluster serves both faults in turn.
func TestAKafkaClusterLosesANode(t *testing.T) {
	t.Parallel()
	nodes, err := testenv.StartKafkaCluster(t.Context(), [testenv.ClusterSize][]string{})
	require.NoError(t, err)
	var addrs []string
	for _, node := range nodes {
		t.Cleanup(node.Close)
		addrs = append(addrs, node.Addr())
	}
	const frozen, spared, killed = 0, 1, 2
	admin := kadm.NewClient(kafkaClient(t, nodes[spared].Brokers()))
	settings := with(fewAttempts, "RELAY_KAFKA_BROKERS="+strings.Join(addrs, ","), "RELAY_BATCH_SIZE=100")

	t.Run("a stall past a short claim timeout", func(t *testing.T) {
		r := on(t, broker.NewKafka(nodes[spared], nil))
		strict := r.Topic + ".strict"
		require.NoError(t, r.Broker.AddTopic(t.Context(), strict))
		altered, err := admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "min.insync.replicas", Value: new("3")}}, strict)
		require.NoError(t, err)
		require.NoError(t, altered[0].Err)
		r.Start(with(settings, "RELAY_CLAIM_TIMEOUT=2s")...)
		flow(r)

		// The strict topic's partitions first time out, and then lack a replica.
		// Their rows fill many batches ahead of the others.
		require.NoError(t, nodes[frozen].Freeze())
		thaw := sync.OnceValue(nodes[frozen].Thaw)
		t.Cleanup(func() { assert.NoError(t, thaw()) })
		rows := rig.Spread(1000, "stalled", 500)
		for i := range rows {
			rows[i].Topic = strict
		}
		r.Commit(append(rows, rig.Spread(200, "k", 50)...)...)
		r.AwaitRows(400, `status = 'sent' AND key LIKE 'k%'`)
		r.AwaitRows(len(rows), `status IN ('retrying', 'held')`)

		require.NoError(t, thaw())
		t.Log(flow(r))
		assert.Zero(t, r.Count(`attempts > 0`))
	})

	t.Run("a killed leader", func(t *testing.T) {
		r := on(t, broker.NewKafka(nodes[spared], nil))
		rig.Await(t, "the node to lead a partition that has all its replicas", func() bool {
			_, _ = admin.ElectLeaders(t.Context(), kadm.ElectPreferredReplica, nil)
			topics, err := admin.ListTopics(t.Context(), r.Topic)
			return err == nil && slices.ContainsFunc(topics[r.Topic].Partitions.Sorted(), func(p kadm.PartitionDetail) bool {
				return p.Leader == killed && len(p.ISR) == len(nodes)
			})
		})
		r.Start(settings...)
		rig.Await(t, "a stream", func() bool { r.KeepBacklog(); return r.Count(`status = 'sent'`) > 2000 })
		r.Commit(rig.Spread(10_000, "backlog", 150)...)
		require.NoError(t, nodes[killed].Kill())
		assert.Zero(t, flow(r).Duplicates)
		assert.Zero(t, r.Count(`attempts > 0`))
	})
}
