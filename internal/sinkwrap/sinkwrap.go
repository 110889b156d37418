// Package sinkwrap puts code around a sink's Publish. It is the one place that
// forwards a sink's optional interfaces, so a new one is added here.
package sinkwrap

import (
	"context"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Publish is the method of that name.
type Publish func(context.Context, []sinks.Message) []sinks.Result

// Around returns a sink that calls publish, and in all else is the one given.
func Around(sink sinks.Sink, publish Publish) sinks.Sink {
	if inspector, ok := sink.(sinks.Inspector); ok {
		return &inspectable{wrapper{sink, publish}, inspector}
	}
	return &wrapper{sink, publish}
}

type wrapper struct {
	sinks.Sink
	publish Publish
}

func (w wrapper) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	return w.publish(ctx, batch)
}

func (w wrapper) PipelinesKeys() bool {
	pipeliner, ok := w.Sink.(sinks.Pipeliner)
	return ok && pipeliner.PipelinesKeys()
}

type inspectable struct {
	wrapper
	inspector
}

type inspector interface {
	Inspect(context.Context, []sinks.Route) []sinks.Finding
}
