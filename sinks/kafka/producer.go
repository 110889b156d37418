package kafka

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	noProducerID = -1
	retryPause   = 200 * time.Millisecond
)

// producer is one idempotent producer with its own connections. It serves one
// call at a time.
//
// A broker confirms, without writing it, any batch whose sequence numbers it
// has seen. So numbers that may have been written are only ever sent again
// with the very same bytes. When such a batch is given up, the producer is
// spent, and starts a new epoch before it sends anything else.
type producer struct {
	client *kgo.Client

	id        int64
	epoch     int16
	spent     bool
	sequences map[partitionID]int32

	partitioner kgo.TopicPartitioner
	keyHolder   kgo.Record
	compressed  bytes.Buffer
}

func (s *Sink) newProducer(context.Context) (*producer, error) {
	client, err := kgo.NewClient(s.options...)
	return producerOf(client), err
}

func producerOf(client *kgo.Client) *producer {
	return &producer{
		client:      client,
		id:          noProducerID,
		spent:       true,
		sequences:   map[partitionID]int32{},
		partitioner: kgo.StickyKeyPartitioner(nil).ForTopic(""),
		keyHolder:   kgo.Record{Key: []byte{}}, // an empty key is hashed; a nil key is not
	}
}

// Lost is never true, since the client reconnects by itself.
func (p *producer) Lost() bool { return false }
func (p *producer) Cut()       { p.client.Close() }

// partitionOf hashes a key as the Java client does.
func (p *producer) partitionOf(key string, partitions int) int32 {
	p.keyHolder.Key = append(p.keyHolder.Key[:0], key...)
	return int32(p.partitioner.Partition(&p.keyHolder, partitions))
}

// renew starts a new epoch, which also makes brokers turn down stragglers from
// the old one. It takes a new id when it has none or the epochs have run out.
func (p *producer) renew(ctx context.Context) error {
	if p.id != noProducerID && p.epoch < math.MaxInt16-1 {
		p.epoch++
	} else if err := p.fetchID(ctx); err != nil {
		return err
	}
	p.spent = false
	clear(p.sequences)
	return nil
}

func (p *producer) fetchID(ctx context.Context) error {
	for start := time.Now(); ; {
		resp, err := ask(ctx, p.client, func(ctx context.Context) (*kmsg.InitProducerIDResponse, error) {
			return kmsg.NewPtrInitProducerIDRequest().RequestWith(ctx, p.client)
		})
		if err != nil {
			return err
		}
		err = errorFor(resp.ErrorCode)
		if err == nil {
			p.id, p.epoch = resp.ProducerID, resp.ProducerEpoch
			return nil
		}
		if !kerr.IsRetriable(err) || time.Since(start) > askTimeout {
			return fmt.Errorf("cannot get a producer id: %w", err)
		}
		if err := wait.For(ctx, retryPause); err != nil {
			return err
		}
	}
}

// batch is the front of a queue, encoded.
type batch struct {
	wire     []byte
	count    int
	rawBytes int  // the size before compression
	unsure   bool // an earlier try may have been written
}

// spareBatches are confirmed batches, kept for their buffers.
var spareBatches = sync.Pool{New: func() any { return new(batch) }}

// encode takes as many messages from the front of the queue as fit in
// maxBytes, and at least one.
func (p *producer) encode(q *queue, records []record, maxBytes int, compressor kgo.Compressor) *batch {
	b := spareBatches.Get().(*batch)
	*b = batch{wire: b.wire[:0], rawBytes: batchHeaderBytes}
	now := time.Now()
	first := records[q.pending[0]].millis(now)
	for _, i := range q.pending[:min(len(q.pending), q.maxCount)] {
		size := recordBytes(&records[i], b.count, records[i].millis(now)-first)
		if b.count > 0 && b.rawBytes+size > maxBytes {
			break
		}
		b.rawBytes += size
		b.count++
	}
	b.wire = slices.Grow(b.wire, b.rawBytes)[:batchHeaderBytes]
	header := kmsg.RecordBatch{
		ProducerID: p.id, ProducerEpoch: p.epoch, FirstSequence: p.sequences[q.id], NumRecords: int32(b.count), FirstTimestamp: first,
	}
	for place, i := range q.pending[:b.count] {
		at := records[i].millis(now)
		b.wire, header.MaxTimestamp = appendRecord(b.wire, &records[i], place, at-first), max(header.MaxTimestamp, at)
	}
	if plain := b.wire[batchHeaderBytes:]; compressor != nil {
		p.compressed.Reset()
		if small, codec := compressor.Compress(&p.compressed, plain); codec > kgo.CodecNone && len(small) < len(plain) {
			b.wire, header.Attributes = append(b.wire[:batchHeaderBytes], small...), int16(codec)
		}
		if b.rawBytes > defaultMaxBytes {
			p.compressed = bytes.Buffer{} // keep no buffer of an outsize message
		}
	}
	sealBatch(b.wire, header)
	return b
}

// advance moves past a confirmed batch, which must not be used again.
// Sequence numbers wrap to zero.
func (p *producer) advance(id partitionID, b *batch) {
	p.sequences[id] = (p.sequences[id] + int32(b.count)) & math.MaxInt32
	// The client may still be reading a batch for a try that timed out.
	if !b.unsure && b.rawBytes <= defaultMaxBytes {
		spareBatches.Put(b)
	}
}
