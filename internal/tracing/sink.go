package tracing

import (
	"context"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/outboxrelay/outbox-relay/internal/sinkwrap"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// wrap records a span for each message, and passes the batch on as it is.
func wrap(sink sinks.Sink, tracer trace.Tracer, system, destination string) sinks.Sink {
	if system == "sqs" {
		system = "aws_sqs" // as OpenTelemetry's conventions name it
	}
	common := trace.WithAttributes(
		attribute.String("messaging.system", system),
		attribute.String("messaging.operation.name", "send"),
		attribute.String("messaging.operation.type", "send"),
		attribute.String("outbox.destination", destination))
	return sinkwrap.Around(sink, func(ctx context.Context, batch []sinks.Message, publish sinkwrap.Publish) []sinks.Result {
		spans := make([]trace.Span, len(batch))
		for i := range batch {
			spans[i] = start(tracer, &batch[i], common)
		}
		results := publish(ctx, batch)
		for i, span := range spans {
			// Judging a sink that answers too few is the engine's job.
			if i < len(results) && span.IsRecording() {
				describe(span, results[i])
			}
			span.End()
		}
		return results
	})
}

// start makes the writer's span the parent as well as a link, so that the
// writer's decision to sample holds here too.
func start(tracer trace.Tracer, m *sinks.Message, common trace.SpanStartOption) trace.Span {
	headers := propagation.MapCarrier{}
	for _, h := range m.Headers {
		headers[strings.ToLower(h.Name)] = h.Value
	}
	writer := propagation.TraceContext{}.Extract(context.Background(), headers)
	// A producer span would be the one that the message carries, and this is not.
	_, span := tracer.Start(writer, "send "+m.Topic, common,
		trace.WithSpanKind(trace.SpanKindClient),
		trace.WithLinks(trace.LinkFromContext(writer)),
		trace.WithAttributes(
			attribute.String("messaging.destination.name", m.Topic),
			attribute.String("messaging.message.id", m.ID),
			attribute.Int("messaging.message.body.size", len(m.Body))))
	return span
}

func describe(span trace.Span, result sinks.Result) {
	span.SetAttributes(attribute.String("outbox.outcome", result.Outcome.String()))
	if result.Err != nil {
		span.SetAttributes(attribute.String("error.type", result.Outcome.String()))
		// One string that is not UTF-8 would fail the export of its whole batch.
		span.SetStatus(codes.Error, strings.ToValidUTF8(result.Err.Error(), "\uFFFD"))
	}
}
