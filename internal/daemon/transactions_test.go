package daemon

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// crampedSink takes longer than a tenant's turn to open a producer, and drops all others when it begins one.
type crampedSink struct {
	memorySink
	begun    atomic.Int64
	receipts sync.Map
}

type crampedProducer struct {
	*crampedSink
	name string
	last int64
}

func (s *crampedSink) Transactions() transactional.Open {
	return func(ctx context.Context, name string, _ time.Duration) (transactional.Producer, []byte, error) {
		s.begun.Add(1)
		err := wait.For(ctx, 1100*time.Millisecond)
		stored, _ := s.receipts.Load(name)
		receipt, _ := stored.([]byte)
		return &crampedProducer{s, name, s.begun.Load()}, receipt, err
	}
}

func (p *crampedProducer) Lost() bool { return p.begun.Load() != p.last }
func (p *crampedProducer) Close()     {}

func (p *crampedProducer) Record(_ context.Context, receipt []byte) error {
	p.receipts.Store(p.name, receipt)
	return nil
}

func (p *crampedProducer) Commit(ctx context.Context, batch []sinks.Message, receipt func([]int) []byte) []sinks.Result {
	indexes := make([]int, len(batch))
	for i := range indexes {
		indexes[i] = i
	}
	p.receipts.Store(p.name, receipt(indexes))
	return p.Publish(ctx, batch)
}

func TestATenantUsesItsProducerBeforeOthersCrowdItOut(t *testing.T) {
	t.Parallel()
	schemas := []string{"a", "b", "c"}
	url, db := withSchemas(t, schemas...)
	for _, schema := range schemas {
		db.write(schema, "default", schema, 60)
	}
	sink := &crampedSink{}
	r := start(t, Config{Outboxes: selecting(url, "*"), MaxConnections: 3, Destinations: []engine.Config{{Sink: sink, BatchSize: 10}}})
	for _, schema := range schemas {
		sink.await(t, schema, 60)
		assert.Len(t, sink.of(schema), 60)
	}
	assert.NotContains(t, r.logged(), "twice")
}
