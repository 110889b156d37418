// Package kafka publishes outbox messages to Apache Kafka: idempotent, with
// acks=all, and partitioned like the Java client.
//
// It uses franz-go for connections, logins, compression and the protocol, but
// sends its own produce requests. A buffering producer fails whatever it holds
// for a partition and then carries on with later records, which reorders keys.
// Here a call has one batch in flight for each partition, and builds the next
// only when it knows what became of that one. A transaction is undone as a
// whole, so a sink with a TransactionalID does use franz-go's producer.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/pool"
)

const (
	// concurrentCalls is how many Publish calls run at once; more wait.
	// It is the relay's limit on workers. A producer connects on first use.
	concurrentCalls = 32
	// patience is how long a partition may fail before it is pushed back, unless
	// the call has little time.
	patience = 3 * time.Second
	// longestWait is the most that a call waits for a batch in doubt or a throttle.
	// It outlasts the 30 s for which a silent replica stays in sync by default.
	longestWait = 35 * time.Second
)

var errClosed = errors.New("the Kafka sink is closed")

// Sink publishes to one Kafka cluster.
type Sink struct {
	options         []kgo.Opt
	mechanism       string
	seeds           seeds
	compressor      kgo.Compressor // nil for none
	lastResort      kgo.Compressor // for a record that is too large otherwise; nil for none
	maxBytes        int
	maxRequestBytes int
	createTopics    bool
	transactionalID string
	stateTopic      string
	log             *slog.Logger

	closed context.Context
	close  context.CancelFunc

	turns       chan struct{} // one for each call under way
	idle        pool.Pool[*producer]
	topics      expiring[string, *topic]
	stalls      expiring[partitionID, error]
	throttles   throttles
	transactors transactors

	answered atomic.Pointer[time.Time] // when the cluster last answered; nil once it is lost
	watchMu  sync.Mutex
	watch    *kgo.Client // Ready's own; nil until it logs in, and once the cluster is lost
}

var _ sinks.Pipeliner = (*Sink)(nil)

// New checks the settings and returns a sink that has not yet connected.
func New(cfg Config) (*Sink, error) {
	options, optionsErr := cfg.clientOptions()
	compressor, lastResort, compressorErr := cfg.compressors()
	if err := errors.Join(optionsErr, compressorErr); err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	s := &Sink{
		mechanism:       cfg.SASLMechanism,
		seeds:           seeds{listed: slices.Clone(cfg.Brokers)},
		compressor:      compressor,
		lastResort:      lastResort,
		maxBytes:        min(cmp.Or(cfg.MaxMessageBytes, defaultMaxBytes), maxRequestBytes-defaultMaxBytes),
		maxRequestBytes: min(cmp.Or(cfg.MaxRequestBytes, maxRequestBytes), maxRequestBytes),
		createTopics:    cfg.CreateTopics,
		transactionalID: cfg.TransactionalID,
		stateTopic:      cmp.Or(cfg.StateTopic, defaultStateTopic),
		transactors:     transactors{open: map[*transactor]struct{}{}},
		log:             cmp.Or(cfg.Logger, slog.Default()),
		turns:           make(chan struct{}, concurrentCalls),
	}
	s.throttles = throttles{log: s.log, until: map[int32]time.Time{}}
	s.options = append(options, kgo.WithHooks(&s.throttles))
	first, err := s.newProducer(context.Background()) // the client checks the options
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	s.idle.Put(first)
	s.closed, s.close = context.WithCancel(context.Background())
	return s, nil
}

// PipelinesKeys reports true: a batch may hold several messages of one key.
func (s *Sink) PipelinesKeys() bool { return true }

// Publish sends the batch and reports what became of each message.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	results := make([]sinks.Result, len(batch))
	if err := s.publish(ctx, batch, results); err != nil {
		explainUnknown(results, err)
	}
	return results
}

func explainUnknown(results []sinks.Result, err error) {
	for i := range results {
		if results[i].Outcome == sinks.Unknown {
			results[i].Err = err
		}
	}
}

func (s *Sink) publish(ctx context.Context, batch []sinks.Message, results []sinks.Result) error {
	if s.closed.Err() != nil {
		return errClosed
	}
	if s.transactionalID != "" {
		return errNeedsTransaction
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.closed, cancel)()

	select {
	case s.turns <- struct{}{}:
		defer func() { <-s.turns }()
	case <-ctx.Done():
		return ctx.Err()
	}
	p, err := s.idle.Get(s.closed, s.newProducer)
	if err != nil {
		return err
	}
	defer func() {
		if s.idle.Put(p); s.closed.Err() != nil {
			s.idle.Empty((*producer).Cut)
		}
	}()
	s.seeds.update(p.client)
	if err = s.newCall(ctx, p, batch, results).run(ctx); err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		s.markLost()
	}
	return err
}

func (s *Sink) newCall(ctx context.Context, p *producer, batch []sinks.Message, results []sinks.Result) *call {
	c := &call{
		sink: s, producer: p, messages: batch, results: results,
		patience: patienceWithin(ctx), sizeLimits: map[string]int{}, outsize: map[int]bool{},
	}
	waiting := longestWait
	if deadline, ok := ctx.Deadline(); ok {
		// Leave time to find out whether the whole cluster is down.
		waiting = min(waiting, time.Until(deadline)-patience)
	}
	c.waitUntil = time.Now().Add(max(waiting, c.patience))
	return c
}

func patienceWithin(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(patience, time.Until(deadline)/4)
	}
	return patience
}

// Close drops the connections. Calls in progress end with Unknown results.
func (s *Sink) Close() error {
	s.close()
	s.markLost()
	s.transactors.close()
	s.idle.Empty((*producer).Cut)
	return nil
}
