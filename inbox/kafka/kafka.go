// Package kafka feeds an inbox from Kafka topics, as a member of a consumer group.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/internal/lanes"
	"github.com/outboxrelay/outbox-relay/inbox/internal/source"
	"github.com/outboxrelay/outbox-relay/internal/feed"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const rejoinPause = time.Second

// Config says what to consume. Brokers, Topics and Group are required; any other
// field left at zero takes the default in its comment.
type Config struct {
	// Brokers are the host:port addresses from which to learn the cluster.
	Brokers []string
	// Topics are the topics to read.
	Topics []string
	// Group names the consumer group. A new group starts at the earliest offset.
	Group string
	// Workers is how many records are processed at once (16).
	Workers int
	// Options go to the client, for TLS, SASL, timeouts and the like. They cannot
	// change the isolation level, the commits or the rebalance callbacks.
	Options []kgo.Opt
	// Logger takes the log (slog.Default()).
	Logger *slog.Logger
}

// Consume gives p the topics' records, keys in parallel and each key in order.
// It commits an offset only when p has settled every record before it. It runs
// p.Run too, and reconnects for as long as it takes.
//
// When ctx ends, Consume finishes the attempts that have begun, commits and
// returns nil. It returns an error only for a bad Config or when p fails.
func Consume(ctx context.Context, config Config, p inbox.Processor) error {
	config.Brokers, config.Topics = trimmed(config.Brokers), trimmed(config.Topics)
	if err := config.validate(); err != nil {
		return fmt.Errorf("inbox/kafka: %w", err)
	}
	log := &throttledLog{Logger: cmp.Or(config.Logger, slog.Default()).With("group", config.Group)}
	receiver, _ := p.(feed.Receiver)
	return lanes.Run(source.With(ctx, "kafka"), p, config.Workers, func(ctx context.Context, pool *lanes.Pool) error {
		for {
			if err := config.join(ctx, pool, log, receiver); err != nil {
				return fmt.Errorf("inbox/kafka: %w", err)
			}
			if wait.For(ctx, rejoinPause) != nil {
				return nil
			}
		}
	})
}

// join consumes until ctx ends or a topic is deleted. A client never reads a
// topic that was created again, so that takes another.
func (c Config) join(ctx context.Context, pool *lanes.Pool, log *throttledLog, receiver feed.Receiver) error {
	// The client outlives ctx, for the last commit.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	m := &member{
		pool: pool, log: log, group: c.Group, leave: leave,
		partitions: map[partitionID]*partition{}, stopped: map[partitionID]*kgo.ErrDecompressTooLarge{},
	}
	client, err := kgo.NewClient(c.clientOptions(life, m)...)
	if err != nil {
		return err
	}
	var reporter sync.WaitGroup
	if receiver != nil {
		reporter.Go(func() { m.report(ctx, client, receiver) })
	}
	m.run(ctx, client)
	reporter.Wait()
	end()
	client.Close()
	return nil
}

func trimmed(names []string) []string {
	result := make([]string, len(names))
	for i, name := range names {
		result[i] = strings.TrimSpace(name)
	}
	return result
}

func (c Config) validate() error {
	// An address stays out of the error: a pasted URL may hold a password.
	malformed := func(address string) bool { return address == "" || strings.ContainsAny(address, "@/, ") }
	switch {
	case len(c.Brokers) == 0 || slices.ContainsFunc(c.Brokers, malformed):
		return errors.New("Config.Brokers must hold one or more addresses, each of the form host:port")
	case len(c.Topics) == 0 || slices.Contains(c.Topics, ""):
		return errors.New("Config.Topics must hold one or more names")
	case strings.TrimSpace(c.Group) == "":
		return errors.New("Config.Group must not be empty")
	}
	return nil
}

func (c Config) clientOptions(life context.Context, m *member) []kgo.Opt {
	defaults := []kgo.Opt{
		kgo.ClientID("outbox-relay-inbox"),
		kgo.WithLogger(m.log),
		kgo.DisableClientMetrics(),
		kgo.ConsumeStartOffset(kgo.NewOffset().AtStart()),
		kgo.FetchMaxBytes(partitionBytes),
		// A resumed partition waits for the fetch that is under way.
		kgo.FetchMaxWait(250 * time.Millisecond),
		// Giving up a partition waits for the attempts that have begun.
		kgo.RebalanceTimeout(5 * time.Minute),
	}
	fixed := []kgo.Opt{
		kgo.WithContext(life),
		kgo.SeedBrokers(c.Brokers...),
		kgo.ConsumerGroup(c.Group),
		kgo.ConsumeTopics(c.Topics...),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.KeepControlRecords(),       // to commit past them, so that the lag reaches zero
		kgo.KeepRetryableFetchErrors(), // or a missing topic or a broken disk would go unreported
		kgo.DisableAutoCommit(),
		kgo.BlockRebalanceOnPoll(),
		kgo.OnPartitionsAssigned(m.assigned),
		kgo.OnPartitionsRevoked(m.revoked),
		kgo.OnPartitionsLost(m.lost),
	}
	return slices.Concat(defaults, c.Options, fixed)
}
