package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// settle acts on the reply to the queue's batch. It reports false if the
// batch has yet to get a verdict.
func (c *call) settle(ctx context.Context, q *queue) bool {
	b, err := q.batch, q.reply.err
	switch {
	case err == nil, errors.Is(err, kerr.DuplicateSequenceNumber):
		c.confirm(q)
	case q.reply.throttled:
		c.failAll(q, sinks.PushedBack, q.describe(err))
	case q.reply.unsent, errors.Is(err, kerr.NotEnoughReplicas): // which is checked before writing
		return false
	case isAny(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		c.discardBatch(q)
		c.tooLarge(q, b, c.sizeLimit(ctx, q.id.topic), err)
	case errors.Is(err, kerr.InvalidRecord):
		c.findCulprits(q, sinks.Invalid)
	case errors.Is(err, kerr.CorruptMessage), len(q.reply.culprits) > 0:
		c.findCulprits(q, sinks.Refused)
	case errors.Is(err, kerr.TopicAuthorizationFailed):
		c.failAll(q, sinks.Refused, noRoute{q.describe(err)})
	case errors.Is(err, kerr.InvalidTopicException):
		c.failAll(q, sinks.Invalid, q.describe(err))
	case errors.Is(err, kerr.OutOfOrderSequenceNumber):
		c.sink.log.Error("Kafka may have lost messages that it confirmed; check for an unclean leader election",
			"topic", q.id.topic, "partition", q.id.partition, "error", err)
		c.discardBatch(q)
		c.producer.spent = true
		return false
	case isAny(err, kerr.UnknownProducerID, kerr.InvalidProducerEpoch, kerr.InvalidProducerIDMapping, kerr.ProducerFenced):
		c.discardBatch(q)
		c.producer.id, c.producer.spent = noProducerID, true
		return false
	case q.reply.silent, isDestinationFault(err):
		b.unsure = true
		return false
	case !q.refusedBefore:
		// Kafka calls the code final. But it may stand for any exception in the
		// broker, even after the write, so one more try is worth it.
		b.unsure, q.refusedBefore = true, true
		return false
	default:
		b.unsure = true
		c.findCulprits(q, sinks.Refused)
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

// tooLarge makes the topic's batches smaller. A lone message is compressed, if
// that is still to try, and otherwise fails.
func (c *call) tooLarge(q *queue, b *batch, limit int, err error) {
	switch first := q.pending[0]; {
	case b.count == 1 && c.sink.lastResort != nil && !c.outsize[first]:
		c.outsize[first] = true
	case b.count == 1:
		err = fmt.Errorf("the record takes %d bytes as sent: %w", cmp.Or(len(b.wire), b.rawBytes), err)
		if limit > 0 {
			err = fmt.Errorf("max.message.bytes is %d and %w", limit, err)
		}
		c.results[first] = sinks.Result{Outcome: sinks.Invalid, Err: q.describe(err)}
		c.dropFailedKeys(q)
	case limit > 0 && limit < b.rawBytes:
		q.topic.batchBytes.Store(int64(limit))
	default:
		q.topic.batchBytes.Store(int64(b.rawBytes / 2))
	}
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

// findCulprits discards the batch, and fails the records that the broker named.
// If it named none, the batch is halved until one stands alone.
func (c *call) findCulprits(q *queue, outcome sinks.Outcome) {
	count, named := q.batch.count, false
	c.discardBatch(q)
	fail := func(i int, err error) {
		c.results[i] = sinks.Result{Outcome: outcome, Err: q.describe(err)}
		if errors.Is(err, kerr.InvalidTimestamp) && c.records[i].timestamp != unset {
			c.results[i] = sinks.Result{Outcome: sinks.Invalid, Err: fmt.Errorf("the property timestamp is out of range for %w", q.describe(err))}
		}
	}
	if code, ok := errors.AsType[*kerr.Error](q.reply.err); ok {
		for _, culprit := range q.reply.culprits {
			if place := int(culprit.RelativeOffset); place >= 0 && place < count {
				fail(q.pending[place], explain(code, culprit.ErrorMessage))
				named = true
			}
		}
	}
	switch {
	case named:
	case count == 1:
		fail(q.pending[0], q.reply.err)
	default:
		q.maxCount = count / 2
	}
	c.dropFailedKeys(q)
}
