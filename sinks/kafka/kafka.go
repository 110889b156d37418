// Package kafka publishes outbox messages to Apache Kafka: idempotent, with
// acks=all, and partitioned like the Java client.
//
// It uses franz-go for connections, logins, compression and the protocol, but
// sends its own produce requests. A buffering producer fails whatever it holds
// for a partition and then carries on with later records, which reorders keys.
// Here a call has one batch in flight for each partition, and builds the next
// only when it knows what became of that one.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// concurrentCalls is how many Publish calls run at once; more wait.
	// It is the relay's limit on workers. A producer connects on first use.
	concurrentCalls = 32
	// patience is how long a partition may fail before it is pushed back, unless
	// the call has little time.
	patience = 3 * time.Second
	// readyFor is how long Ready trusts the cluster's last answer.
	readyFor = 2 * time.Second
)

var errClosed = errors.New("the Kafka sink is closed")

// Sink publishes to one Kafka cluster.
type Sink struct {
	options      []kgo.Opt
	compressor   kgo.Compressor // nil for none
	maxBytes     int
	createTopics bool
	log          *slog.Logger

	closed context.Context
	close  context.CancelFunc

	producers []*producer
	turns     chan struct{} // one for each call under way
	idleMu    sync.Mutex
	idle      []*producer // the last was used last, so few ever connect
	topics    expiring[string, *topic]
	stalls    expiring[partitionID, error]

	answered atomic.Pointer[time.Time] // when the cluster last answered; nil once it is lost
	watchMu  sync.Mutex
	watch    *kgo.Client // Ready's own; nil until it logs in, and once the cluster is lost
}

var _ sinks.Pipeliner = (*Sink)(nil)

// New checks the settings and returns a sink that has not yet connected.
func New(cfg Config) (*Sink, error) {
	options, optionsErr := cfg.clientOptions()
	compressor, compressorErr := cfg.compressor()
	if err := errors.Join(optionsErr, compressorErr); err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	s := &Sink{
		options:      options,
		compressor:   compressor,
		maxBytes:     min(cmp.Or(cfg.MaxMessageBytes, defaultMaxBytes), maxRequestBytes-defaultMaxBytes),
		createTopics: cfg.CreateTopics,
		log:          cmp.Or(cfg.Logger, slog.Default()),
		turns:        make(chan struct{}, concurrentCalls),
	}
	s.closed, s.close = context.WithCancel(context.Background())
	for range concurrentCalls {
		client, err := kgo.NewClient(options...)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("kafka: %w", err), s.Close())
		}
		p := newProducer(client)
		s.producers = append(s.producers, p)
		s.idle = append(s.idle, p)
	}
	return s, nil
}

// PipelinesKeys reports true: a batch may hold several messages of one key.
func (s *Sink) PipelinesKeys() bool { return true }

// Ready returns nil if a broker has answered in the last moments, or does now.
func (s *Sink) Ready(ctx context.Context) error {
	if s.closed.Err() != nil {
		return errClosed
	}
	if at := s.answered.Load(); at != nil && time.Since(*at) < readyFor {
		return nil
	}
	client, err := s.watchClient()
	if err != nil {
		return err
	}
	if err := ping(ctx, client); err != nil {
		if !isAny(err, context.Canceled, kgo.ErrClientClosed) {
			s.markLost()
		}
		return err
	}
	s.markAnswered()
	return nil
}

// Publish sends the batch and reports what became of each message.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	results := make([]sinks.Result, len(batch))
	if err := s.publish(ctx, batch, results); err != nil {
		for i := range results {
			if results[i].Outcome == sinks.Unknown {
				results[i].Err = err
			}
		}
	}
	return results
}

func (s *Sink) publish(ctx context.Context, batch []sinks.Message, results []sinks.Result) error {
	if s.closed.Err() != nil {
		return errClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.closed, cancel)()

	select {
	case s.turns <- struct{}{}:
		p := s.takeProducer()
		defer s.putBack(p)
		c := call{sink: s, producer: p, messages: batch, results: results, patience: patience}
		if deadline, ok := ctx.Deadline(); ok {
			c.patience = min(patience, time.Until(deadline)/4)
		}
		err := c.run(ctx)
		if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
			s.markLost()
		}
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Sink) takeProducer() *producer {
	s.idleMu.Lock()
	defer s.idleMu.Unlock()
	p := s.idle[len(s.idle)-1]
	s.idle = s.idle[:len(s.idle)-1]
	return p
}

func (s *Sink) putBack(p *producer) {
	s.idleMu.Lock()
	defer s.idleMu.Unlock()
	s.idle = append(s.idle, p)
	<-s.turns
}

// Close drops the connections. Calls in progress end with Unknown results.
func (s *Sink) Close() error {
	s.close()
	s.markLost()
	for _, p := range s.producers {
		p.client.Close()
	}
	return nil
}

func (s *Sink) watchClient() (*kgo.Client, error) {
	s.watchMu.Lock()
	defer s.watchMu.Unlock()
	if s.closed.Err() != nil {
		return nil, errClosed
	}
	var err error
	if s.watch == nil {
		s.watch, err = kgo.NewClient(s.options...)
	}
	return s.watch, err
}

func (s *Sink) markAnswered() { s.answered.Store(new(time.Now())) }

// markLost makes the next Ready log in afresh, since an open connection
// outlives a revoked password or certificate.
func (s *Sink) markLost() {
	s.answered.Store(nil)
	s.watchMu.Lock()
	watch := s.watch
	s.watch = nil
	s.watchMu.Unlock()
	if watch != nil {
		watch.Close()
	}
}

// checkLogin reports whether some broker accepts a new connection.
func (s *Sink) checkLogin(ctx context.Context) error {
	client, err := kgo.NewClient(s.options...)
	if err != nil {
		return err
	}
	defer client.Close()
	return ping(ctx, client)
}

func ping(ctx context.Context, client *kgo.Client) error {
	_, err := ask(ctx, client, func(ctx context.Context) (*kmsg.MetadataResponse, error) {
		req := kmsg.NewPtrMetadataRequest()
		req.Topics = []kmsg.MetadataRequestTopic{} // nil would ask for every topic
		return req.RequestWith(ctx, client)
	})
	return err
}
