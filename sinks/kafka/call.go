package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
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
	records  []record // by the index of messages
	results  []sinks.Result

	patience  time.Duration
	waitUntil time.Time // for a batch in doubt, or a throttle

	topics     map[string]*topic
	sizeLimits map[string]int // asked for only when needed; 0 if the cluster does not tell
	outsize    map[int]bool   // the messages that are too large uncompressed
	queues     []*queue
}

// run settles every message, unless it returns an error that concerns the
// whole cluster. It works in rounds of one batch for each partition.
func (c *call) run(ctx context.Context) error {
	c.readRecords()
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
		// A batch in doubt would be written twice under a new epoch.
		if c.producer.spent && !slices.ContainsFunc(c.queues, (*queue).inDoubt) {
			c.discardBatches()
			if err := c.producer.renew(ctx); err != nil {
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
	sending := make([]*queue, 0, len(c.queues))
	for _, q := range c.queues {
		if q.inDoubt() || !c.producer.spent && c.prepare(ctx, q) {
			sending = append(sending, q)
		}
	}
	c.send(ctx, sending)

	var failing []*queue
	firstFailure, othersWait := false, false
	for _, q := range sending {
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
	if slices.ContainsFunc(q.pending, func(i int) bool { return c.results[i].Err != nil }) {
		c.failAll(q, sinks.PushedBack, q.describe(errOnlyTry))
	}
	for q.batch == nil && len(q.pending) > 0 {
		room := c.sink.room(q.id.topic)
		maxBytes, compressor := min(room, int(q.topic.batchBytes.Load())), c.sink.compressor
		if c.outsize[q.pending[0]] {
			maxBytes, compressor = 0, c.sink.lastResort
		}
		b := c.producer.encode(q, c.records, maxBytes, compressor)
		limit := c.sizeLimits[q.id.topic]
		if len(b.wire) > defaultMaxBytes {
			// Ask first: a broker hangs up on a request that is far too large.
			limit = c.sizeLimit(ctx, q.id.topic)
		}
		switch {
		case limit > 0 && len(b.wire) > limit:
			c.tooLarge(q, b, limit, kerr.MessageTooLarge)
		case len(b.wire) > room:
			c.tooLarge(q, b, 0, fmt.Errorf("the relay's limit for a request is %d", c.sink.maxRequestBytes))
		default:
			q.batch = b
		}
	}
	return q.batch != nil
}

// retryOrPushBack readies the failing queues for another round. One that has failed
// for c.patience is pushed back, unless the whole cluster turns out to be down.
// A batch in doubt gets all the time there is, since giving it up duplicates it:
// when a broker dies, the others write what they cannot yet confirm.
func (c *call) retryOrPushBack(ctx context.Context, failing []*queue) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	for _, q := range failing {
		if !q.reply.silent && isLoginFault(q.reply.err) {
			return q.describe(q.reply.err)
		}
	}
	if rerouted, err := c.refresh(ctx, failing); rerouted || err != nil {
		return err
	}
	checkLogin := sync.OnceValue(func() error { return c.sink.checkLogin(ctx) })
	for _, q := range failing {
		// A partition that was pushed back lately gets just two tries: the first may
		// have gone to a former leader, or over a dead connection.
		probeFailed := q.probing && q.failures > 1
		mayWait := time.Since(q.failingSince) < c.patience || q.inDoubt() && time.Now().Before(c.waitUntil)
		if mayWait && !probeFailed {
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

func (c *call) failAll(q *queue, outcome sinks.Outcome, err error) {
	c.discardBatch(q)
	for _, i := range q.pending {
		c.results[i] = sinks.Result{Outcome: outcome, Err: err}
	}
	q.pending = nil
}

var errOnlyTry = errors.New("not sent again, because an earlier try may have arrived")

// discardBatch is the only way to let go of an unconfirmed batch. If that may have
// been written, its sequence numbers must not be used for other records, and
// its at-most-once messages are marked so that they get no other numbers.
func (c *call) discardBatch(q *queue) {
	if q.inDoubt() {
		c.producer.spent = true
		for _, i := range q.pending[:q.batch.count] {
			if c.messages[i].AtMostOnce {
				c.results[i].Err = errOnlyTry
			}
		}
	}
	q.batch = nil
}

func (c *call) discardBatches() {
	for _, q := range c.queues {
		c.discardBatch(q)
	}
}

func (q *queue) inDoubt() bool { return q.batch != nil && q.batch.unsure }
func (q *queue) leader() int32 { return q.topic.leaders[q.id.partition] }

func (q *queue) describe(err error) error {
	return fmt.Errorf("topic %q, partition %d: %w", q.id.topic, q.id.partition, err)
}
