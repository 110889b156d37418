package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const partitions = 6

type kafkaCluster []*testenv.Kafka

// Clients go where a broker tells them to, so each has a listener on each node
// that advertises its link.
func startKafka(ctx context.Context, s *servers) (cluster, error) {
	var properties [nodes][]string
	for node := range nodes {
		// Leadership spreads out again soon after a node returns.
		properties[node] = []string{"leader.imbalance.check.interval.seconds=30"}
		for client := range clients {
			port, err := testenv.FreePort()
			if err != nil {
				return nil, err
			}
			target := fmt.Sprint("127.0.0.1:", port)
			if s.brokerLinks[client][node], err = s.link(target); err != nil {
				return nil, err
			}
			properties[node] = append(properties[node],
				fmt.Sprintf("listeners=CLIENT%d://%s", client, target),
				fmt.Sprintf("advertised.listeners=CLIENT%d://%s", client, s.brokerLinks[client][node].Addr()),
				fmt.Sprintf("listener.security.protocol.map=CLIENT%d:PLAINTEXT", client))
		}
	}
	started, err := testenv.StartKafkaCluster(ctx, properties)
	return kafkaCluster(started), err
}

func (k kafkaCluster) node(i int) victim                  { return k[i] }
func (k kafkaCluster) log(i int) string                   { return k[i].Log() }
func (k kafkaCluster) address(link *testenv.Proxy) string { return link.Addr() }
func (k kafkaCluster) variable() string                   { return "RELAY_KAFKA_BROKERS" }

func (k kafkaCluster) addStream(ctx context.Context, name string, _ ...string) error {
	return k[0].AddTopic(ctx, name, partitions, map[string]string{"max.message.bytes": fmt.Sprint(oversize / 2)})
}

func (k kafkaCluster) admin() (*kadm.Client, error) {
	return kadm.NewOptClient(kgo.SeedBrokers(k[0].Addr(), k[1].Addr(), k[2].Addr()))
}

func (k kafkaCluster) leader(ctx context.Context, stream string) (int, error) {
	admin, err := k.admin()
	if err != nil {
		return 0, err
	}
	defer admin.Close()
	topics, err := admin.ListTopics(ctx, stream)
	if err := errors.Join(err, topics.Error()); err != nil {
		return 0, err
	}
	led := make([]int, nodes)
	for _, partition := range topics[stream].Partitions {
		if partition.Leader < 0 || len(partition.Replicas) != nodes {
			return 0, fmt.Errorf("partition %d has the leader %d and the replicas %v", partition.Partition, partition.Leader, partition.Replicas)
		}
		led[partition.Leader]++
	}
	return slices.Index(led, slices.Max(led)), nil
}

func (k kafkaCluster) backlog(ctx context.Context, stream, group string) (waiting int64, err error) {
	admin, err := k.admin()
	if err != nil {
		return 0, err
	}
	defer admin.Close()
	ends, endsErr := admin.ListEndOffsets(ctx, stream)
	committed, err := admin.FetchOffsets(ctx, group)
	ends.Each(func(end kadm.ListedOffset) {
		at, _ := committed.Lookup(stream, end.Partition)
		waiting += max(0, end.Offset-at.At)
	})
	return waiting, errors.Join(endsErr, ends.Error(), err, committed.Error())
}

func (k kafkaCluster) close() {
	for _, node := range k {
		node.Close()
	}
}
