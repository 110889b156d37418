package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/sinks"
)

var (
	errNoAnswer   = errors.New("no answer from its leader")
	errUnexamined = errors.New("not sent, because there was no time to find all the records that it refuses")
)

// transaction is the state of one Commit. Like an ordinary call it writes in rounds of one batch for each
// partition, so that a refusal has few suspects. After one it goes on only to find the culprits, aborts,
// and sends the rest again. So what is committed is exactly what the receipt lists.
type transaction struct {
	*call
	by      *transactor
	refused bool
}

// Commit implements transactional.Producer.
func (t *transactor) Commit(ctx context.Context, batch []sinks.Message, receipt func([]int) []byte) []sinks.Result {
	defer t.use(ctx)()
	results := make([]sinks.Result, len(batch))
	tx := transaction{call: t.sink.newCall(ctx, t.producer, batch, results), by: t}
	if err := tx.run(ctx, receipt); err != nil {
		if t.fail(ctx); ctx.Err() != nil {
			err = fmt.Errorf("no answer from Kafka: %w", ctx.Err())
		}
		explainUnknown(results, fmt.Errorf("transactional id %q: %w", t.name, err))
	}
	return results
}

func (tx *transaction) run(ctx context.Context, receipt func([]int) []byte) error {
	tx.readRecords()
	if err := tx.lookUpTopics(ctx); err != nil {
		return err
	}
	for name, t := range tx.topics {
		if known, seen := tx.by.partitions[name]; seen && len(t.leaders) > known {
			return fmt.Errorf("topic %q has gained partitions, which takes a new producer", name)
		} else if !seen && t.problem.Err == nil {
			tx.by.partitions[name] = len(t.leaders)
		}
	}
	for sending := tx.plan(); len(sending) > 0; sending = tx.plan() {
		if err := tx.by.client.BeginTransaction(); err != nil {
			return err
		}
		if err := tx.write(ctx, receipt(sending)); err != nil {
			return err
		}
		if !tx.refused {
			return tx.commit(ctx, sending)
		}
		if err := tx.by.abort(ctx); err != nil {
			return err
		}
	}
	return nil
}

// plan queues the messages that have not failed, and are behind none of their key that has, in any topic.
func (tx *transaction) plan() (sending []int) {
	tx.route()
	all := queue{pending: make([]int, len(tx.messages))}
	for i := range all.pending {
		all.pending[i] = i
	}
	tx.dropFailedKeys(&all)
	for _, q := range tx.queues {
		tx.dropFailedKeys(q)
	}
	return all.pending
}

func (tx *transaction) commit(ctx context.Context, sending []int) error {
	if err := tx.by.client.EndTransaction(ctx, kgo.TryCommit); err != nil {
		return fmt.Errorf("commit: %w", err)
	}
	for _, i := range sending {
		tx.results[i].Outcome = sinks.Confirmed
	}
	return nil
}

// abort fails if the client has started anew by itself, which would fence whoever has taken over.
func (t *transactor) abort(ctx context.Context) error {
	id, epoch, err := t.client.ProducerID(ctx)
	if err == nil {
		err = t.client.EndTransaction(ctx, kgo.TryAbort)
	}
	if err != nil {
		return fmt.Errorf("abort: %w", err)
	}
	if idNow, epochNow, err := t.client.ProducerID(ctx); err != nil || idNow != id || epochNow > epoch+1 {
		return errors.Join(errors.New("the producer's id changed in an abort"), err)
	}
	return nil
}

// write returns nil once every queued record has been written or has failed.
func (tx *transaction) write(ctx context.Context, receipt []byte) error {
	state := tx.sink.stateRecord(tx.by.name, receipt)
	examineUntil := time.Now().Add(tx.patience)
	for tx.refused = false; ; state = nil {
		if tx.refused && time.Now().After(examineUntil) {
			for _, q := range tx.queues {
				if q.refusedBefore {
					tx.failAll(q, sinks.PushedBack, q.describe(errUnexamined))
				}
			}
			return nil
		}
		round := slices.DeleteFunc(slices.Clone(tx.queues), func(q *queue) bool { return len(q.pending) == 0 })
		if len(round) == 0 {
			return nil
		}
		// Compression is for the whole client, so an outsize record has a round to itself.
		outsize := slices.IndexFunc(round, func(q *queue) bool { return tx.outsize[q.pending[0]] })
		if tx.by.squeeze.Store(outsize >= 0); outsize >= 0 {
			round = round[outsize : outsize+1]
		}
		stateErr, err := tx.produce(ctx, round, state)
		if err == nil {
			err = tx.judge(ctx, round, stateErr)
		}
		if err != nil {
			return err
		}
	}
}

// produce writes a batch from each queue, and the state record unless nil. It leaves each queue its reply.
func (tx *transaction) produce(ctx context.Context, round []*queue, state *kgo.Record) (stateErr, err error) {
	type answer struct {
		q   *queue // nil for the state record
		err error
	}
	client, answers, awaited, until := tx.by.client, make(chan answer, len(round)+1), len(round), tx.waitUntil
	if state != nil {
		awaited++
		client.Produce(ctx, state, func(_ *kgo.Record, err error) { answers <- answer{nil, err} })
	}
	for _, q := range round {
		q.batch, q.reply = tx.cut(q), reply{err: errNoAnswer}
		left, first := q.batch.count, error(nil)
		promise := func(_ *kgo.Record, err error) { // they run one at a time
			if left--; first == nil {
				first = err
			}
			if left == 0 {
				answers <- answer{q, first}
			}
		}
		for _, i := range q.pending[:q.batch.count] {
			client.Produce(ctx, tx.records[i].forClient(q.id.partition), promise)
		}
		if q.probing {
			until = time.Now().Add(tx.patience)
		}
	}
	go func() { _ = client.Flush(ctx) }() // the promises tell more

	// Silent partitions are given up only while the cluster is seen to work, by the state record.
	for giveUp := time.After(time.Until(until)); awaited > 0; {
		giveUpNow := giveUp
		if state != nil {
			giveUpNow = nil
		}
		select {
		case a := <-answers:
			if awaited--; a.q == nil {
				state, stateErr = nil, a.err
			} else {
				a.q.reply.err = a.err
			}
		case <-giveUpNow:
			return stateErr, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return stateErr, nil
}

// cut measures the queue's next batch, which has at least one record.
func (tx *transaction) cut(q *queue) *batch {
	b, now := &batch{rawBytes: batchHeaderBytes}, time.Now()
	first, maxBytes := tx.records[q.pending[0]].millis(now), min(tx.sink.room(q.id.topic), int(q.topic.batchBytes.Load()))
	for _, i := range q.pending[:min(len(q.pending), q.maxCount)] {
		size := recordBytes(&tx.records[i], b.count, tx.records[i].millis(now)-first)
		if b.count > 0 && (b.rawBytes+size > maxBytes || tx.outsize[i] || tx.outsize[q.pending[0]]) {
			break
		}
		b.rawBytes, b.count = b.rawBytes+size, b.count+1
	}
	return b
}

// judge acts on a round's replies. It fails if the producer cannot go on.
func (tx *transaction) judge(ctx context.Context, round []*queue, stateErr error) (err error) {
	if slices.ContainsFunc(round, func(q *queue) bool { return errors.Is(q.reply.err, kerr.TopicAuthorizationFailed) }) {
		if forbidden, err := tx.refuseForbidden(ctx, round); err != nil || forbidden {
			return err
		}
	}
	if isAny(stateErr, kerr.MessageTooLarge, kerr.RecordListTooLarge) {
		stateErr = fmt.Errorf("%w; see its max.message.bytes and RELAY_KAFKA_MAX_REQUEST_BYTES: %w", transactional.ErrReceiptTooLarge, stateErr)
	}
	if stateErr != nil {
		return fmt.Errorf("write to the state topic %q: %w", tx.sink.stateTopic, stateErr)
	}
	for _, q := range round {
		if q.reply.err != nil && isProducerFault(q.reply.err) {
			return q.describe(q.reply.err)
		}
	}
	for _, q := range round {
		b, failure := q.batch, q.reply.err
		switch _, isCode := errors.AsType[*kerr.Error](failure); {
		case failure == nil:
			if q.batch, q.pending, q.maxCount = nil, q.pending[b.count:], min(2*q.maxCount, len(tx.messages)); q.probing {
				tx.sink.stalls.delete(q.id)
			}
			continue
		case isAny(failure, kerr.MessageTooLarge, kerr.RecordListTooLarge):
			tx.discardBatch(q)
			tx.tooLarge(q, b, tx.sizeLimit(ctx, q.id.topic), failure)
		case errors.Is(failure, kerr.InvalidRecord):
			tx.findCulprits(q, sinks.Invalid)
		case errors.Is(failure, kerr.InvalidTopicException):
			tx.failAll(q, sinks.Invalid, q.describe(failure))
		case errors.Is(failure, kerr.TopicAuthorizationFailed):
			tx.failAll(q, sinks.Refused, noRoute{q.describe(failure)})
		case errors.Is(failure, kerr.CorruptMessage), isCode && !isDestinationFault(failure):
			tx.findCulprits(q, sinks.Refused)
		default:
			// The client may still be trying, or remember a topic that is gone, so it has to go.
			err = q.describe(failure)
			tx.sink.stalls.put(q.id, err, stallRest)
			tx.sink.topics.delete(q.id.topic)
			tx.failAll(q, sinks.PushedBack, err)
		}
		tx.refused, q.refusedBefore = true, true
	}
	return err
}

// refuseForbidden asks which topics may not be written, because a broker before Kafka 4 fails
// all of a transaction's records for one such. It reports whether it has dealt with the round.
func (tx *transaction) refuseForbidden(ctx context.Context, round []*queue) (bool, error) {
	names := []string{tx.sink.stateTopic}
	for _, q := range round {
		names = append(names, q.id.topic)
	}
	slices.Sort(names)
	meta, err := fetchPermissions(ctx, tx.by.client, slices.Compact(names))
	if err != nil {
		return false, err
	}
	found := false
	for _, t := range meta.Topics {
		for _, q := range tx.queues {
			if t.Topic != nil && *t.Topic == q.id.topic && forbids(t, kmsg.ACLOperationWrite) {
				tx.failAll(q, sinks.Refused, noRoute{q.describe(kerr.TopicAuthorizationFailed)})
				found = true
			}
		}
	}
	if found {
		tx.refused = true
		for _, q := range tx.queues {
			q.batch, q.pending = nil, nil // those without a result are planned again
		}
	}
	return found, nil
}
