package outbox

import (
	"context"
	"maps"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// withTrace adds the W3C headers of the context's span, if it has one, to each
// message that names no trace of its own. The caller's values stay as they are.
func withTrace(ctx context.Context, messages []Message) []Message {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return messages
	}
	traced := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, traced)
	isParent := func(name string) bool { return strings.EqualFold(name, "traceparent") }
	messages = slices.Clone(messages)
	for i, m := range messages {
		if !slices.ContainsFunc(slices.Collect(maps.Keys(m.Headers)), isParent) {
			messages[i].Headers = maps.Clone(traced)
			maps.Copy(messages[i].Headers, m.Headers)
		}
	}
	return messages
}
