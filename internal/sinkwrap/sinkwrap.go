// Package sinkwrap puts code around a sink's Publish. It is the one place that
// forwards a sink's optional interfaces, so a new one is added here.
package sinkwrap

import (
	"context"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// Publish is the method of that name.
type Publish func(context.Context, []sinks.Message) []sinks.Result

// Step takes the place of a publish. It keeps each message at its index.
type Step func(ctx context.Context, batch []sinks.Message, publish Publish) []sinks.Result

// Around returns a sink that publishes through the step, and in all else is the one given.
func Around(sink sinks.Sink, step Step) sinks.Sink {
	w := wrapper{forwarder{sink}, step}
	if inspector, ok := sink.(sinks.Inspector); ok {
		return &inspectable{w, inspector}
	}
	return &w
}

type forwarder struct{ sinks.Sink }

func (f forwarder) PipelinesKeys() bool {
	pipeliner, ok := f.Sink.(sinks.Pipeliner)
	return ok && pipeliner.PipelinesKeys()
}

func (f forwarder) Transactions() transactional.Open { return transactional.Of(f.Sink) }

type wrapper struct {
	forwarder
	step Step
}

func (w wrapper) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	return w.step(ctx, batch, w.Sink.Publish)
}

func (w wrapper) Transactions() transactional.Open {
	open := transactional.Of(w.Sink)
	if open == nil {
		return nil
	}
	return func(ctx context.Context, name string, timeout time.Duration) (transactional.Producer, []byte, error) {
		p, receipt, err := open(ctx, name, timeout)
		if err != nil {
			return nil, nil, err
		}
		return producer{p, w.step}, receipt, nil
	}
}

type producer struct {
	transactional.Producer
	step Step
}

func (p producer) Commit(ctx context.Context, batch []sinks.Message, receipt func([]int) []byte) []sinks.Result {
	return p.step(ctx, batch, func(ctx context.Context, batch []sinks.Message) []sinks.Result {
		return p.Producer.Commit(ctx, batch, receipt)
	})
}

type inspectable struct {
	wrapper
	inspector
}

type inspector interface {
	Inspect(context.Context, []sinks.Route) []sinks.Finding
}
