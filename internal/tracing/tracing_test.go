package tracing

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/stdout"
)

// environment leaves only the given OTEL_ variables set.
func environment(t *testing.T, entries string) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
		}
	}
	for entry := range strings.SplitSeq(entries, ";") {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv("OTEL_"+name, value)
	}
}

func TestTheEnvironmentChoosesTheTarget(t *testing.T) {
	const endpoint = "EXPORTER_OTLP_ENDPOINT=http://c:1"
	for entries, want := range map[string]*target{
		"SERVICE_NAME=shop":                       nil,
		endpoint + ";SDK_DISABLED=True":           nil,
		endpoint + ";TRACES_EXPORTER=none":        nil,
		"TRACES_EXPORTER=OTLP":                    {"http/protobuf", ""},
		endpoint:                                  {"http/protobuf", "http://c:1/v1/traces"},
		endpoint + ";EXPORTER_OTLP_PROTOCOL=gRPC": {"grpc", "http://c:1"},

		"EXPORTER_OTLP_ENDPOINT= \"http://c:1/otlp/\"\r":         {"http/protobuf", "http://c:1/otlp/v1/traces"},
		endpoint + ";EXPORTER_OTLP_TRACES_ENDPOINT=https://d/in": {"http/protobuf", "https://d/in"},
	} {
		environment(t, entries)
		got, err := readTarget()
		require.NoError(t, err, entries)
		require.Equal(t, want, got, entries)
	}
}

func TestOffMeansTheSameSink(t *testing.T) {
	for entries, warning := range map[string]string{
		"SERVICE_NAME=shop":                                  "",
		"TRACES_EXPORTER=zipkin":                             "expected otlp or none",
		"TRACES_EXPORTER=otlp;EXPORTER_OTLP_PROTOCOL=thrift": "expected http/protobuf",
		"EXPORTER_OTLP_ENDPOINT=me:hunter2@collector:4318":   "expected a URL",
	} {
		environment(t, entries)
		var log strings.Builder
		sink := stdout.New(io.Discard)
		traced, _ := Start(t.Context(), "", slog.New(slog.NewTextHandler(&log, nil)))
		got := traced(sink, "", "")
		require.Same(t, sink, got, entries)
		require.Contains(t, log.String(), warning)
		require.Equal(t, warning == "", log.Len() == 0)
		require.NotContains(t, log.String(), "hunter2")
	}
}

// refuser has every optional ability of a sink.
type refuser struct{ sinks.Sink }

func (refuser) PipelinesKeys() bool { return true }

func (refuser) Inspect(context.Context, []sinks.Route) []sinks.Finding {
	return []sinks.Finding{{Check: "login"}}
}

func (refuser) Publish(_ context.Context, batch []sinks.Message) (results []sinks.Result) {
	for range batch {
		results = append(results, sinks.Result{Outcome: sinks.Refused, Err: errors.New("no route \xff")})
	}
	return results
}

func TestTheWrapperKeepsWhatTheSinkCanDo(t *testing.T) {
	tracer := sdktrace.NewTracerProvider().Tracer("")
	able := wrap(refuser{}, tracer, "", "")
	require.True(t, able.(sinks.Pipeliner).PipelinesKeys())
	require.Equal(t, "login", able.(sinks.Inspector).Inspect(t.Context(), nil)[0].Check)

	plain := wrap(struct{ sinks.Sink }{}, tracer, "", "")
	require.False(t, plain.(sinks.Pipeliner).PipelinesKeys())
	require.NotImplements(t, (*sinks.Inspector)(nil), plain)
}

func TestSpansFollowTheWritersSampling(t *testing.T) {
	environment(t, "TRACES_SAMPLER=parentbased_always_on")
	recorder := tracetest.NewSpanRecorder()
	sink := wrap(refuser{}, sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer(""), "", "")
	const parent = "00-0102030405060708090a0b0c0d0e0f10-1112131415161718-"
	results := sink.Publish(t.Context(), []sinks.Message{
		{Topic: "sampled", Headers: []sinks.Header{{Name: "Traceparent", Value: parent + "01"}}},
		{Topic: "unsampled", Headers: []sinks.Header{{Name: "traceparent", Value: parent + "00"}}},
		{Topic: "malformed", Headers: []sinks.Header{{Name: "traceparent", Value: "00-zz"}}},
	})
	require.Len(t, results, 3)

	spans := recorder.Ended()
	require.Len(t, spans, 2)
	require.Equal(t, "1112131415161718", spans[0].Links()[0].SpanContext.SpanID().String())
	require.Equal(t, sdktrace.Status{Code: codes.Error, Description: "no route \uFFFD"}, spans[0].Status())
	require.Equal(t, "send malformed", spans[1].Name())
	require.Empty(t, spans[1].Links())
}

func TestSystemsHaveOpenTelemetrysNames(t *testing.T) {
	environment(t, "TRACES_SAMPLER=always_on")
	for sink, want := range map[string]string{"sqs": "aws_sqs", "rabbitmq": "rabbitmq"} {
		recorder := tracetest.NewSpanRecorder()
		tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer("")
		wrap(refuser{}, tracer, sink, "").Publish(t.Context(), []sinks.Message{{}})
		require.Contains(t, recorder.Ended()[0].Attributes(), attribute.String("messaging.system", want))
	}
}
