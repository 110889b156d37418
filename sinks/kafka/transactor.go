package kafka

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	// mostTransactors bounds the connections of a relay with many outboxes, since each
	// needs a client of its own. The one that has been idle the longest makes room.
	mostTransactors = 64
	// longestTransaction is a broker's default for transaction.max.timeout.ms.
	longestTransaction = 15 * time.Minute
	// recordRetries, with retryPause between them, take about as long as patience.
	recordRetries = 15
)

var errNeedsTransaction = errors.New("the Kafka sink has a transactional id, so give it to the relay as it is, without a wrapper of your own")

// transactor is franz-go's transactional producer for one destination of one outbox.
// After any failure but a refused record it is closed, and the relay opens another.
type transactor struct {
	*producer  // for its client and partitioner
	sink       *Sink
	name       string         // the transactional id, and the key of its receipts
	partitions map[string]int // of each topic when the client learnt it, which it seldom does again
	squeeze    atomic.Bool
	idleSince  atomic.Pointer[time.Time] // nil while it is in use
}

// Transactions is for the relay's own use.
func (s *Sink) Transactions() transactional.Open {
	if s.transactionalID == "" {
		return nil
	}
	return s.openTransactor
}

func (s *Sink) transactionalIDOf(name string) string { return s.transactionalID + "/" + name }

func (s *Sink) openTransactor(ctx context.Context, name string, timeout time.Duration) (transactional.Producer, []byte, error) {
	t := &transactor{sink: s, name: s.transactionalIDOf(name), partitions: map[string]int{}}
	client, err := kgo.NewClient(slices.Concat(s.patientOptions(), []kgo.Opt{
		kgo.TransactionalID(t.name), kgo.TransactionTimeout(min(timeout, longestTransaction)),
		kgo.ManualFlushing(), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.RecordRetries(recordRetries),
		kgo.BrokerMaxWriteBytes(int32(s.maxRequestBytes)), kgo.ProducerBatchMaxBytes(int32(s.maxRequestBytes)), kgo.WithCompressor(t),
		kgo.MetadataMinAge(retryPause), kgo.ConcurrentTransactionsBackoff(5 * time.Millisecond),
	})...)
	if err != nil {
		return nil, nil, err
	}
	t.producer = producerOf(client)
	if err := s.transactors.add(t); err != nil {
		t.Close()
		return nil, nil, err
	}
	defer t.use(ctx)()
	s.seeds.update(client)
	receipt, err := t.takeOver(ctx)
	if err != nil {
		t.fail(ctx)
		return nil, nil, fmt.Errorf("transactional id %q: %w", t.name, err)
	}
	return t, receipt, nil
}

// patientOptions are for clients that do their own retrying.
func (s *Sink) patientOptions() []kgo.Opt {
	return slices.Concat(s.options, []kgo.Opt{
		kgo.RequestRetries(recordRetries), kgo.RequestTimeoutOverhead(patience), kgo.DialTimeout(patience),
		kgo.RetryBackoffFn(func(tries int) time.Duration { return min(20*time.Millisecond<<min(tries, 5), 500*time.Millisecond) }),
	})
}

func (t *transactor) takeOver(ctx context.Context) ([]byte, error) {
	if err := t.ensureStateTopic(ctx); err != nil {
		return nil, err
	}
	if err := t.fence(ctx); err != nil {
		if ctx.Err() != nil {
			err = fmt.Errorf("%w; its transaction cannot end while one of its partitions has too few replicas in sync, which `relay doctor` shows", ctx.Err())
		}
		return nil, fmt.Errorf("fence the last producer: %w", err)
	}
	end, err := t.findEnd(ctx)
	if err != nil {
		return nil, fmt.Errorf("write to the state topic %q: %w", t.sink.stateTopic, err)
	}
	receipt, err := t.sink.lastReceipt(ctx, t.name, end)
	if err != nil {
		return nil, fmt.Errorf("read the state topic %q: %w", t.sink.stateTopic, err)
	}
	return receipt, nil
}

// fence returns when the last producer's transaction has ended in all its partitions.
// A cluster has no coordinator for some moments after its first request for one.
func (t *transactor) fence(ctx context.Context) error {
	for {
		_, _, err := t.client.ProducerID(ctx)
		if !kerr.IsRetriable(err) || wait.For(ctx, retryPause) != nil {
			return err
		}
	}
}

// use closes the client if the context ends, since some of its waits ignore that.
func (t *transactor) use(ctx context.Context) (done func()) {
	t.idleSince.Store(nil)
	stop := context.AfterFunc(ctx, t.Close)
	return func() {
		stop()
		t.idleSince.Store(new(time.Now()))
	}
}

func (t *transactor) fail(ctx context.Context) {
	if t.Close(); !errors.Is(ctx.Err(), context.Canceled) {
		t.sink.markLost()
	}
}

// Lost also counts as a use, since a commit follows.
func (t *transactor) Lost() bool {
	t.idleSince.Store(new(time.Now()))
	return t.client.Context().Err() != nil
}

func (t *transactor) Close() {
	t.sink.transactors.remove(t)
	t.client.Close()
}

// Compress lets one record that is too large otherwise go with the sink's last resort.
func (t *transactor) Compress(dst *bytes.Buffer, src []byte, flags ...kgo.CompressFlag) ([]byte, kgo.CompressionCodecType) {
	compressor := t.sink.compressor
	if t.squeeze.Load() {
		compressor = t.sink.lastResort
	}
	if compressor == nil {
		return src, kgo.CodecNone
	}
	return compressor.Compress(dst, src, flags...)
}

// transactors are those that are open.
type transactors struct {
	mu     sync.Mutex
	open   map[*transactor]struct{}
	closed bool
}

func (all *transactors) add(t *transactor) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.closed {
		return errClosed
	}
	if len(all.open) >= mostTransactors {
		var idlest *transactor
		earliest := time.Now()
		for other := range all.open {
			if since := other.idleSince.Load(); since != nil && since.Before(earliest) {
				idlest, earliest = other, *since
			}
		}
		if idlest != nil {
			delete(all.open, idlest)
			go idlest.Close()
		}
	}
	all.open[t] = struct{}{}
	return nil
}

func (all *transactors) remove(t *transactor) {
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(all.open, t)
}

func (all *transactors) close() {
	all.mu.Lock()
	open := slices.Collect(maps.Keys(all.open))
	all.closed = true
	all.mu.Unlock()
	for _, t := range open {
		t.Close()
	}
}
