package kafka

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// queue holds one call's unsettled messages for one partition, in order.
type queue struct {
	id       partitionID
	topic    *topic
	pending  []int // indexes into the call's messages
	maxCount int   // the most records in a batch; halved to find one that the broker rejects

	batch *batch // in flight, or to be sent again as it is
	reply reply

	failures     int       // tries in a row without a verdict
	failingSince time.Time // when the first of them began
	probing      bool      // it was pushed back lately, so it is pushed back again sooner

	refusedBefore bool // with a code that the sink does not know; in a transaction, with any
}

// readRecords applies each message's properties, and settles those that have a bad one.
func (c *call) readRecords() {
	c.records = make([]record, len(c.messages))
	failed := map[string]bool{}
	for i := range c.messages {
		m := &c.messages[i]
		var err error
		c.records[i], err = recordOf(m)
		if m.HasKey && failed[m.Key] {
			c.results[i] = sinks.Result{Outcome: sinks.PushedBack, Err: errBehind}
		} else if err != nil {
			c.results[i] = sinks.Result{Outcome: sinks.Invalid, Err: err}
			failed[m.Key] = failed[m.Key] || m.HasKey
		}
	}
}

// lookUpTopics learns every topic of the call, from the cache where it can.
func (c *call) lookUpTopics(ctx context.Context) error {
	c.topics = map[string]*topic{}
	var stale, awaited []string
	for i := range c.messages {
		name := c.messages[i].Topic
		if _, seen := c.topics[name]; seen {
			continue
		}
		t, fresh := c.sink.topics.get(name)
		c.topics[name] = t
		if fresh {
			continue
		}
		if err := checkTopicName(name); err != nil {
			c.topics[name] = &topic{problem: sinks.Result{Outcome: sinks.Invalid, Err: err}}
			continue
		}
		stale = append(stale, name)
		if c.sink.createTopics && (t == nil || t.problem.Err == nil) {
			awaited = append(awaited, name)
		}
	}
	// A partition that the cache does not know may have been added since.
	for i := range c.records {
		r := &c.records[i]
		if r.partition == unset {
			continue
		}
		if t := c.topics[r.Topic]; t != nil && t.problem.Err == nil && int(r.partition) >= len(t.leaders) && !slices.Contains(stale, r.Topic) {
			stale = append(stale, r.Topic)
		}
	}
	// A topic counts as missing while the broker creates it. Wait for that,
	// but not again for a topic that failed to appear before.
	for start := time.Now(); len(stale) > 0; stale = slices.Clone(awaited) {
		if err := c.sink.fetchTopics(ctx, c.producer.client, stale, c.topics); err != nil {
			return err
		}
		awaited = slices.DeleteFunc(awaited, func(name string) bool { return !kerr.IsRetriable(c.topics[name].problem.Err) })
		if len(awaited) == 0 || time.Since(start) > c.patience {
			break
		}
		if err := wait.For(ctx, retryPause); err != nil {
			return err
		}
	}
	return nil
}

// route sorts the unsettled messages into queues, and settles those that need
// not be sent to know their fate.
func (c *call) route() {
	c.queues = nil
	byTopic := map[*topic][]*queue{}
	keyless := map[*topic]int32{}
	for i := range c.messages {
		if c.results[i].Outcome != sinks.Unknown {
			continue
		}
		r := &c.records[i]
		t := c.topics[r.Topic]
		if size := batchHeaderBytes + recordBytes(r, 0, 0); size > c.sink.maxBytes {
			c.results[i] = sinks.Result{Outcome: sinks.Invalid, Err: fmt.Errorf(
				"message too large: the record takes %d bytes, and the relay's limit for Kafka is %d", size, c.sink.maxBytes)}
		} else if t.problem.Err != nil {
			c.results[i] = t.problem
		}
		if t.problem.Err != nil {
			continue
		}
		if err := r.checkPartition(len(t.leaders)); err != nil {
			c.results[i] = sinks.Result{Outcome: sinks.Invalid, Err: err}
			continue
		}

		partition, chosen := keyless[t]
		switch {
		case r.partition != unset:
			partition = r.partition
		case r.hasKey:
			partition = c.producer.partitionOf(r.key, len(t.leaders))
		case !chosen:
			partition = c.healthyPartition(t)
			keyless[t] = partition
		}
		queues := byTopic[t]
		if queues == nil {
			queues = make([]*queue, len(t.leaders))
			byTopic[t] = queues
		}
		if queues[partition] == nil {
			evenShare := len(c.messages) / len(c.topics) / len(t.leaders)
			queues[partition] = &queue{
				id: partitionID{t.name, t.id, partition}, topic: t,
				pending: make([]int, 0, evenShare*5/4+1), maxCount: len(c.messages),
			}
			c.queues = append(c.queues, queues[partition])
		}
		queues[partition].pending = append(queues[partition].pending, i)
	}
	for _, q := range c.queues {
		c.dropFailedKeys(q)
		stall, fresh := c.sink.stalls.get(q.id)
		q.probing = stall != nil
		if fresh {
			c.failAll(q, sinks.PushedBack, stall)
		}
	}
}

// healthyPartition picks where one call's keyless messages go.
func (c *call) healthyPartition(t *topic) int32 {
	count := int32(len(t.leaders))
	first := rand.Int32N(count)
	for step := range count {
		partition := (first + step) % count
		if _, stalled := c.sink.stalls.get(partitionID{t.name, t.id, partition}); !stalled && t.leaders[partition] != noLeader {
			return partition
		}
	}
	return first
}

// refresh asks who leads the failing queues now. If a topic has gone, been
// recreated or gained partitions, it routes everything afresh.
func (c *call) refresh(ctx context.Context, failing []*queue) (rerouted bool, err error) {
	names := make([]string, len(failing))
	for i, q := range failing {
		names[i] = q.id.topic
	}
	slices.Sort(names)
	if err := c.sink.fetchTopics(ctx, c.producer.client, slices.Compact(names), c.topics); err != nil {
		return false, err
	}
	for _, q := range c.queues {
		t := c.topics[q.id.topic]
		if t.problem.Err != nil || t.id != q.topic.id || len(t.leaders) != len(q.topic.leaders) {
			c.discardBatches()
			c.route()
			return true, nil
		}
		t.batchBytes.Store(min(t.batchBytes.Load(), q.topic.batchBytes.Load()))
		q.topic = t
	}
	return false, nil
}

var errBehind = errors.New("not sent, because an earlier message of its key failed")

// dropFailedKeys takes settled messages out of the queue, and with them every
// later message of their keys.
func (c *call) dropFailedKeys(q *queue) {
	failed := map[string]bool{}
	q.pending = slices.DeleteFunc(q.pending, func(i int) bool {
		m := &c.messages[i]
		switch {
		case m.HasKey && failed[m.Key]:
			c.results[i] = sinks.Result{Outcome: sinks.PushedBack, Err: errBehind}
		case c.results[i].Outcome == sinks.Unknown:
			return false
		case m.HasKey:
			failed[m.Key] = true
		}
		return true
	})
}
