package inbox

import (
	"context"
	"errors"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/outboxrelay/outbox-relay/inbox/internal/source"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

const traceScope = "github.com/outboxrelay/outbox-relay/inbox"

// startSpan continues the writer's trace for one attempt, with the program's
// global tracer provider. Without one, it only hands the writer's context on.
func startSpan(ctx context.Context, consumer string, m *Message, duplicate bool) (context.Context, trace.Span) {
	ctx = propagation.TraceContext{}.Extract(ctx, anyCase{m.Headers})
	ctx, span := otel.Tracer(traceScope).Start(ctx, "process", trace.WithSpanKind(trace.SpanKindConsumer))
	if span.IsRecording() {
		topic := strings.ToValidUTF8(m.Topic, "\uFFFD")
		span.SetName("process " + topic)
		span.SetAttributes(
			attribute.String("messaging.system", source.Of(ctx)),
			attribute.String("messaging.operation.name", "process"),
			attribute.String("messaging.operation.type", "process"),
			attribute.String("messaging.destination.name", topic),
			attribute.String("messaging.consumer.group.name", consumer),
			attribute.String("messaging.message.id", m.ID),
			attribute.Bool("outbox.duplicate", duplicate))
	}
	return ctx, span
}

func failSpan(span trace.Span, err error) {
	span.SetStatus(codes.Error, inboxdb.ErrorText(err))
	span.SetAttributes(attribute.String("error.type", errorType(err)))
}

// errorType has few values, so that a dashboard can group by it.
func errorType(err error) string {
	switch code := inboxdb.SQLState(err); {
	case code != "":
		return code
	case errors.Is(err, errPanic):
		return "panic"
	case errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	case errors.Is(err, ErrPermanent):
		return "permanent"
	}
	return "_OTHER"
}

// anyCase finds a header that was copied from HTTP as "Traceparent" too.
type anyCase struct{ propagation.MapCarrier }

func (c anyCase) Get(name string) string {
	for candidate, value := range c.MapCarrier {
		if strings.EqualFold(candidate, name) {
			return value
		}
	}
	return ""
}
