package main

import (
	"context"
	"log"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const (
	relays, consumers, receivers, workers = 3, 2, 2, 2
	clients                               = relays + consumers + receivers + workers
	nodes                                 = testenv.ClusterSize
)

// victim is a server or a client process.
type victim interface {
	Start(context.Context) error
	Stop() error
	Kill() error
	Freeze() error
	Thaw() error
}

// cluster is a three-node broker. A stream is a queue or a topic.
type cluster interface {
	node(i int) victim
	// address is how a client names the node behind a link.
	address(link *testenv.Proxy) string
	// variable is the relay's setting that takes the addresses.
	variable() string
	// addStream makes one that each of the readers gets whole.
	addStream(ctx context.Context, name string, readers ...string) error
	// leader returns the node that leads the stream, or the most of its partitions.
	leader(ctx context.Context, stream string) (int, error)
	// backlog counts the messages that wait for a reader: a queue, or a consumer group.
	backlog(ctx context.Context, stream, reader string) (int64, error)
	log(node int) string
	close()
}

// clusters start a broker, and give each client a link to each node.
var clusters = map[string]func(context.Context, *servers) (cluster, error){
	"rabbitmq": startRabbitMQ,
	"kafka":    startKafka,
}

// servers can serve several runs, one after another. Each client has links of
// its own, so that it can be cut off alone.
type servers struct {
	sink          string
	postgres      *testenv.Postgres
	cluster       cluster
	databaseLinks [clients]*testenv.Proxy
	brokerLinks   [clients][nodes]*testenv.Proxy
	closers       []func()
	runs          int
}

func startServers(ctx context.Context, sink string) (_ *servers, err error) {
	log.Printf("starting PostgreSQL and %d nodes of %s", nodes, sink)
	s := &servers{sink: sink}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	// A kill spares the kernel's cache, so a commit must have been written but need
	// not have been flushed. It can tear a page, so full_page_writes stays on.
	// Frequent checkpoints keep recovery short.
	if s.postgres, err = testenv.StartPostgres(ctx, "fsync=off", "checkpoint_timeout=30s", "log_checkpoints=off"); err != nil {
		return nil, err
	}
	s.closers = append(s.closers, s.postgres.Close)
	for client := range clients {
		if s.databaseLinks[client], err = s.link(s.postgres.Addr()); err != nil {
			return nil, err
		}
	}
	if s.cluster, err = clusters[sink](ctx, s); err != nil {
		return nil, err
	}
	s.closers = append(s.closers, s.cluster.close)
	return s, nil
}

func (s *servers) link(target string) (*testenv.Proxy, error) {
	proxy, err := testenv.StartProxy(target)
	if err == nil {
		s.closers = append(s.closers, proxy.Close)
	}
	return proxy, err
}

func (s *servers) close() {
	for _, closer := range s.closers {
		closer()
	}
}
