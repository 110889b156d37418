package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// stallRest is how long a pushed-back partition is left alone.
const stallRest = 5 * time.Second

// call is the state of one Publish. A result stays Unknown until it is settled.
type call struct {
	sink     *Sink
	producer *producer
	messages []sinks.Message
	results  []sinks.Result
	patience time.Duration

	topics     map[string]*topic
	sizeLimits map[string]int // asked for only when needed; 0 if the cluster does not tell
	queues     []*queue
}

// run settles every message, unless it returns an error that concerns the
// whole cluster. It works in rounds of one batch for each partition.
func (c *call) run(ctx context.Context) error {
	if err := c.lookUpTopics(ctx); err != nil {
		return err
	}
	c.route()
	defer c.discardBatches()
	for {
		c.queues = slices.DeleteFunc(c.queues, func(q *queue) bool { return len(q.pending) == 0 })
		if len(c.queues) == 0 {
			return nil
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if c.producer.spent {
			c.discardBatches()
			if err := c.producer.renew(ctx); errors.Is(err, kerr.ClusterAuthorizationFailed) {
				// Kafka's way of saying that this user may write to no topic.
				for _, q := range c.queues {
					c.failAll(q, sinks.Refused, err)
				}
				return nil
			} else if err != nil {
				return err
			}
		}
		if err := c.round(ctx); err != nil {
			return err
		}
	}
}

func (c *call) round(ctx context.Context) error {
	start := time.Now()
	byLeader := map[int32][]*queue{}
	for _, q := range c.queues {
		if !c.prepare(ctx, q) {
			continue
		}
		if leader := q.topic.leaders[q.id.partition]; leader != noLeader {
			byLeader[leader] = append(byLeader[leader], q)
		} else {
			q.reply = reply{err: kerr.LeaderNotAvailable}
		}
	}
	var requests sync.WaitGroup
	for leader, queues := range byLeader {
		requests.Go(func() { c.producer.send(ctx, leader, queues, c.patience) })
	}
	requests.Wait()

	var failing []*queue
	firstFailure, othersWait := false, false
	for _, q := range c.queues {
		if q.batch == nil {
			continue
		}
		if c.settle(ctx, q) {
			q.failures = 0
			othersWait = othersWait || len(q.pending) > 0
			continue
		}
		failing = append(failing, q)
		if q.failures++; q.failures == 1 {
			q.failingSince, firstFailure = start, true
		}
	}
	if len(failing) == 0 {
		return nil
	}
	if !firstFailure && !othersWait {
		if err := wait.For(ctx, retryPause); err != nil {
			return err
		}
	}
	return c.retryOrPushBack(ctx, failing)
}

// prepare gives the queue a batch to send, unless it has run empty.
func (c *call) prepare(ctx context.Context, q *queue) bool {
	for q.batch == nil && len(q.pending) > 0 {
		b := c.producer.encode(q, c.messages, c.sink.compressor)
		limit := c.sizeLimits[q.id.topic]
		if len(b.wire) > defaultMaxBytes {
			// Ask first: a broker hangs up on a request that is far too large.
			limit = c.sizeLimit(ctx, q.id.topic)
		}
		if limit > 0 && len(b.wire) > limit {
			c.tooLarge(q, b, limit, kerr.MessageTooLarge)
		} else {
			q.batch = b
		}
	}
	return q.batch != nil
}

// settle acts on the reply to the queue's batch. It reports false if the
// batch has yet to get a verdict.
func (c *call) settle(ctx context.Context, q *queue) bool {
	b, err := q.batch, q.reply.err
	switch {
	case err == nil:
		c.confirm(q)
	case isAny(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		c.discardBatch(q)
		c.tooLarge(q, b, c.sizeLimit(ctx, q.id.topic), err)
	case isAny(err, kerr.InvalidRecord):
		c.discardBatch(q)
		c.findCulprits(q, b, sinks.Invalid)
	case isAny(err, kerr.CorruptMessage, kerr.PolicyViolation):
		c.discardBatch(q)
		c.findCulprits(q, b, sinks.Refused)
	case isAny(err, kerr.TopicAuthorizationFailed, kerr.ClusterAuthorizationFailed):
		c.failAll(q, sinks.Refused, noRoute{q.describe(err)})
	case isAny(err, kerr.InvalidTopicException):
		c.failAll(q, sinks.Invalid, q.describe(err))
	case isAny(err, kerr.OutOfOrderSequenceNumber):
		c.sink.log.Error("Kafka may have lost messages that it confirmed; check for an unclean leader election",
			"topic", q.id.topic, "partition", q.id.partition, "error", err)
		c.producer.spent = true
		return false
	case isAny(err, kerr.UnknownProducerID, kerr.InvalidProducerEpoch, kerr.InvalidProducerIDMapping,
		kerr.ProducerFenced, kerr.DuplicateSequenceNumber):
		c.producer.id, c.producer.spent = noProducerID, true
		return false
	default:
		b.unsure = true
		return false
	}
	return true
}

func (c *call) confirm(q *queue) {
	count := q.batch.count
	for _, i := range q.pending[:count] {
		c.results[i].Outcome = sinks.Confirmed
	}
	c.producer.advance(q.id, q.batch)
	q.batch, q.pending = nil, q.pending[count:]
	q.maxCount = min(2*q.maxCount, len(c.messages))
	if q.probing {
		q.probing = false
		c.sink.stalls.delete(q.id)
	}
}

// tooLarge fails a lone message, and otherwise makes the topic's batches smaller.
func (c *call) tooLarge(q *queue, b *batch, limit int, err error) {
	switch {
	case b.count == 1:
		err = fmt.Errorf("the record takes %d bytes as sent: %w", len(b.wire), err)
		if limit > 0 {
			err = fmt.Errorf("max.message.bytes is %d and %w", limit, err)
		}
		c.results[q.pending[0]] = sinks.Result{Outcome: sinks.Invalid, Err: q.describe(err)}
		c.dropFailedKeys(q)
	case limit > 0 && limit < b.rawBytes:
		q.topic.batchBytes.Store(int64(limit))
	default:
		q.topic.batchBytes.Store(int64(b.rawBytes / 2))
	}
}

// findCulprits fails the records that the broker named. If it named none, the
// batch is halved until one stands alone.
func (c *call) findCulprits(q *queue, b *batch, outcome sinks.Outcome) {
	named := false
	if code, ok := errors.AsType[*kerr.Error](q.reply.err); ok {
		for _, culprit := range q.reply.culprits {
			if place := int(culprit.RelativeOffset); place >= 0 && place < b.count {
				c.results[q.pending[place]] = sinks.Result{Outcome: outcome, Err: q.describe(explain(code, culprit.ErrorMessage))}
				named = true
			}
		}
	}
	switch {
	case named:
	case b.count == 1:
		c.results[q.pending[0]] = sinks.Result{Outcome: outcome, Err: q.describe(q.reply.err)}
	default:
		q.maxCount = b.count / 2
	}
	c.dropFailedKeys(q)
}

// retryOrPushBack readies the failing queues for another round. One that has failed
// for c.patience is pushed back, unless the whole cluster turns out to be down.
func (c *call) retryOrPushBack(ctx context.Context, failing []*queue) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if rerouted, err := c.refresh(ctx, failing); rerouted || err != nil {
		return err
	}
	checkLogin := sync.OnceValue(func() error { return c.sink.checkLogin(ctx) })
	for _, q := range failing {
		// A partition that was pushed back lately gets just two tries: the first may
		// have gone to a former leader, or over a dead connection.
		probeFailed := q.probing && q.failures > 1
		if !probeFailed && time.Since(q.failingSince) < c.patience {
			continue
		}
		if q.reply.silent {
			if err := checkLogin(); err != nil {
				return err
			}
		}
		stall := q.describe(q.reply.err)
		c.sink.stalls.put(q.id, stall, stallRest)
		c.failAll(q, sinks.PushedBack, stall)
	}
	return nil
}

// sizeLimit returns the topic's max.message.bytes, or 0 if the cluster does not
// tell: that takes a permission which a producer need not have.
func (c *call) sizeLimit(ctx context.Context, name string) int {
	const setting = "max.message.bytes"
	if _, asked := c.sizeLimits[name]; !asked {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		c.sizeLimits[name], _ = strconv.Atoi(fetchSettings(ctx, c.producer.client, []string{name}, setting)[name][setting])
	}
	return c.sizeLimits[name]
}

func (c *call) failAll(q *queue, outcome sinks.Outcome, err error) {
	c.discardBatch(q)
	for _, i := range q.pending {
		c.results[i] = sinks.Result{Outcome: outcome, Err: err}
	}
	q.pending = nil
}

// discardBatch is the only way to let go of an unconfirmed batch. If that may have
// been written, its sequence numbers must not be used for other records.
func (c *call) discardBatch(q *queue) {
	if q.batch != nil && q.batch.unsure {
		c.producer.spent = true
	}
	q.batch = nil
}

func (c *call) discardBatches() {
	for _, q := range c.queues {
		c.discardBatch(q)
	}
}

func (q *queue) describe(err error) error {
	return fmt.Errorf("topic %q, partition %d: %w", q.id.topic, q.id.partition, err)
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}
