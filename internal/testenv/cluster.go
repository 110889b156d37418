package testenv

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"
)

// ClusterSize is the number of nodes in a cluster, which survives losing one.
const ClusterSize = 3

// StartKafkaCluster starts nodes that are each a broker and a controller, with
// their index as their id. Topics have a replica on each node, and a write
// needs two. Each node also gets its own properties, as in StartKafka. There
// is no stand-in.
func StartKafkaCluster(ctx context.Context, properties [ClusterSize][]string) ([]*Kafka, error) {
	if err := Install(ctx, "kafka"); err != nil {
		return nil, err
	}
	var ports [ClusterSize]int
	var voters []string
	for i := range ports {
		if err := freePorts(&ports[i]); err != nil {
			return nil, err
		}
		voters = append(voters, fmt.Sprintf("%d@%s", i, loopback(ports[i])))
	}
	return startTogether(ctx, ClusterSize, func(ctx context.Context, i int) (*Kafka, error) {
		return startKafkaNode(ctx, ports[i], append([]string{
			fmt.Sprint("node.id=", i),
			"controller.quorum.voters=" + strings.Join(voters, ","),
			fmt.Sprint("default.replication.factor=", ClusterSize),
			fmt.Sprint("offsets.topic.replication.factor=", ClusterSize),
			fmt.Sprint("transaction.state.log.replication.factor=", ClusterSize),
			"min.insync.replicas=2",
			"transaction.state.log.min.isr=2",
			"num.network.threads=1",
			"num.io.threads=2",
		}, properties[i]...))
	})
}

// RabbitMQNodeName is the name of the node at an index of a cluster.
func RabbitMQNodeName(i int) string { return fmt.Sprintf("rabbit%d@localhost", i) }

// StartRabbitMQCluster starts nodes that form one cluster. The first node's
// Close also ends the port mapper that they share.
func StartRabbitMQCluster(ctx context.Context) ([]*RabbitMQ, error) {
	epmdPort, err := FreePort()
	if err != nil {
		return nil, err
	}
	cookie := rand.Text()
	start := func(ctx context.Context, i int, confLines ...string) (*RabbitMQ, error) {
		node := erlangNode{name: RabbitMQNodeName(i), cookie: cookie, schedulers: "1:1", epmdPort: epmdPort, runsEpmd: i == 0}
		return startRabbitMQNode(ctx, node, confLines)
	}
	first, err := start(ctx, 0)
	if err != nil {
		return nil, err
	}
	others, err := startTogether(ctx, ClusterSize-1, func(ctx context.Context, i int) (*RabbitMQ, error) {
		return start(ctx, i+1,
			"cluster_formation.peer_discovery_backend = classic_config",
			"cluster_formation.classic_config.nodes.1 = "+RabbitMQNodeName(0),
			"cluster_formation.classic_config.nodes.2 = "+RabbitMQNodeName(i+1))
	})
	if err != nil {
		first.Close()
		return nil, err
	}
	return append([]*RabbitMQ{first}, others...), nil
}

// startTogether starts all n nodes or leaves none.
func startTogether[T interface{ Close() }](ctx context.Context, n int, start func(context.Context, int) (T, error)) ([]T, error) {
	nodes, started := make([]T, n), make([]bool, n)
	group, ctx := errgroup.WithContext(ctx)
	for i := range n {
		group.Go(func() (err error) {
			nodes[i], err = start(ctx, i)
			started[i] = err == nil
			return err
		})
	}
	if err := group.Wait(); err != nil {
		for i, node := range nodes {
			if started[i] {
				node.Close()
			}
		}
		return nil, err
	}
	return nodes, nil
}
