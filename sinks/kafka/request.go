package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// slowLink is the least speed, in bytes a second, that a request's deadline allows for.
	slowLink = 1 << 20
	// The most that a request adds to its batches: once, and for each batch
	// besides the topic's name.
	requestFraming, batchFraming = 64, 32
	// Brokers are known to hang up on requests from this size on.
	largeRequest = 1_000_000
)

// reply is what came of one try of a batch.
type reply struct {
	err       error
	silent    bool // the broker did not answer at all
	throttled bool // the broker asked for a longer pause than the call has time for
	unsent    bool // the batch certainly did not reach the broker
	culprits  []kmsg.ProduceResponseTopicPartitionErrorRecord
}

var errNoReply = errors.New("the broker's answer left out the partition")

// send tries the queues' batches, on all brokers at once, and leaves each queue its reply.
func (c *call) send(ctx context.Context, queues []*queue) {
	slices.SortFunc(queues, func(a, b *queue) int { return cmp.Compare(a.leader(), b.leader()) })
	var brokers sync.WaitGroup
	defer brokers.Wait()
	for len(queues) > 0 {
		count := slices.IndexFunc(queues, func(q *queue) bool { return q.leader() != queues[0].leader() })
		if count < 0 {
			c.sendToLeader(ctx, queues)
			return
		}
		sameLeader := queues[:count]
		brokers.Go(func() { c.sendToLeader(ctx, sameLeader) })
		queues = queues[count:]
	}
}

// sendToLeader uses as few requests as their size limit allows.
func (c *call) sendToLeader(ctx context.Context, queues []*queue) {
	leader := queues[0].leader()
	if leader == noLeader {
		replyAll(queues, reply{err: kerr.LeaderNotAvailable, unsent: true})
		return
	}
	for len(queues) > 0 {
		if err := c.sink.throttles.await(ctx, leader, c.waitUntil); err != nil {
			replyAll(queues, reply{err: err, throttled: ctx.Err() == nil, unsent: true})
			return
		}
		req, count, size := newRequest(queues, c.sink.maxRequestBytes)
		resp, err := c.producer.request(ctx, leader, req, size)
		if err != nil {
			replyAll(queues[:count], reply{err: err, silent: true, unsent: neverConnected(err)})
			replyAll(queues[count:], reply{err: err, silent: true, unsent: true})
			return
		}
		for _, q := range queues[:count] {
			q.reply = replyFor(q.id, resp)
		}
		queues = queues[count:]
	}
}

// newRequest takes the batches of the first count queues, and at least one.
func newRequest(queues []*queue, limit int) (req *kmsg.ProduceRequest, count, size int) {
	req = kmsg.NewPtrProduceRequest()
	req.Acks = -1
	size = requestFraming
	for _, q := range queues {
		more := batchFraming + len(q.id.topic) + len(q.batch.wire)
		if count > 0 && size+more > limit {
			break
		}
		count, size = count+1, size+more
		at := slices.IndexFunc(req.Topics, func(t kmsg.ProduceRequestTopic) bool { return t.Topic == q.id.topic })
		if at < 0 {
			at = len(req.Topics)
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{
				Topic: q.id.topic, TopicID: q.id.topicID,
				Partitions: make([]kmsg.ProduceRequestTopicPartition, 0, min(len(queues), len(q.topic.leaders))),
			})
		}
		req.Topics[at].Partitions = append(req.Topics[at].Partitions,
			kmsg.ProduceRequestTopicPartition{Partition: q.id.partition, Records: q.batch.wire})
	}
	return req, count, size
}

// room returns the size of the largest batch that fits in a request.
func (s *Sink) room(topic string) int {
	return s.maxRequestBytes - requestFraming - batchFraming - len(topic)
}

func (p *producer) request(ctx context.Context, leader int32, req *kmsg.ProduceRequest, size int) (*kmsg.ProduceResponse, error) {
	timeout := patienceWithin(ctx)
	req.TimeoutMillis = int32(timeout.Milliseconds())
	ctx, cancel := context.WithTimeout(ctx, timeout*5/3+time.Duration(size/slowLink)*time.Second)
	defer cancel()
	resp, err := req.RequestWith(ctx, p.client.Broker(int(leader)))
	switch {
	case err == nil:
		return resp, nil
	case size > largeRequest && ctx.Err() == nil && !neverConnected(err):
		return nil, fmt.Errorf("no answer from broker %d, which may not take a request of %d bytes (RELAY_KAFKA_MAX_REQUEST_BYTES): %w", leader, size, err)
	}
	return nil, fmt.Errorf("no answer from broker %d: %w", leader, err)
}

// neverConnected reports whether a request failed at the dial or the login.
func neverConnected(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "dial" || errors.Is(err, kerr.SaslAuthenticationFailed)
}

func replyAll(queues []*queue, r reply) {
	for _, q := range queues {
		q.reply = r
	}
}

func replyFor(id partitionID, resp *kmsg.ProduceResponse) reply {
	for _, t := range resp.Topics {
		// An answer names its topic or, from version 13, gives its id.
		if t.Topic != id.topic && (t.Topic != "" || t.TopicID != id.topicID) {
			continue
		}
		for i := range t.Partitions {
			if p := &t.Partitions[i]; p.Partition == id.partition {
				return reply{err: explain(errorFor(p.ErrorCode), p.ErrorMessage), culprits: p.ErrorRecords}
			}
		}
	}
	return reply{err: errNoReply, silent: true}
}
