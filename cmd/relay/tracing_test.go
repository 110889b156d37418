package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	collectorpb "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/outbox"
)

// otlpReceiver takes spans over HTTP and gRPC, on loopback.
type otlpReceiver struct {
	collectorpb.UnimplementedTraceServiceServer
	httpURL, grpcURL string

	mu       sync.Mutex
	spans    map[string][]*tracepb.Span // by name
	resource map[string]string          // by the name of a span
}

func newOTLPReceiver(t *testing.T) *otlpReceiver {
	r := &otlpReceiver{spans: map[string][]*tracepb.Span{}, resource: map[string]string{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/traces", func(_ http.ResponseWriter, request *http.Request) {
		var export collectorpb.ExportTraceServiceRequest
		body, err := io.ReadAll(request.Body)
		assert.NoError(t, errors.Join(err, proto.Unmarshal(body, &export)))
		_, _ = r.Export(request.Context(), &export)
	})
	httpServer := httptest.NewServer(mux)
	t.Cleanup(httpServer.Close)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	grpcServer := grpc.NewServer()
	collectorpb.RegisterTraceServiceServer(grpcServer, r)
	go func() { _ = grpcServer.Serve(listener) }()
	t.Cleanup(grpcServer.Stop)
	r.httpURL, r.grpcURL = httpServer.URL, "http://"+listener.Addr().String()
	return r
}

func (r *otlpReceiver) Export(_ context.Context, export *collectorpb.ExportTraceServiceRequest) (*collectorpb.ExportTraceServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, batch := range export.ResourceSpans {
		for _, scope := range batch.ScopeSpans {
			for _, span := range scope.Spans {
				r.spans[span.Name], r.resource[span.Name] = append(r.spans[span.Name], span), batch.Resource.String()
			}
		}
	}
	return &collectorpb.ExportTraceServiceResponse{}, nil
}

func (r *otlpReceiver) await(t *testing.T, name string, count int) (spans []*tracepb.Span, resource string) {
	t.Helper()
	require.Eventually(t, func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		spans, resource = r.spans[name], r.resource[name]
		return len(spans) == count
	}, time.Minute, 20*time.Millisecond, name)
	return spans, resource
}

func TestOneTraceRunsFromWriterToConsumer(t *testing.T) {
	receiver, url := newOTLPReceiver(t), testenv.SharedPostgres(t).NewOutbox(t)
	exporter, err := otlptracehttp.New(t.Context(), otlptracehttp.WithEndpointURL(receiver.httpURL+"/v1/traces"))
	require.NoError(t, err)
	provider := sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter))
	defer func() { _ = provider.Shutdown(context.Background()) }()
	otel.SetTracerProvider(provider)
	pool, err := pgxpool.New(t.Context(), url)
	require.NoError(t, err)
	defer pool.Close()

	ctx, checkout := otel.Tracer("shop").Start(t.Context(), "checkout")
	require.NoError(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := outbox.Enqueue(ctx, tx, outbox.Message{Topic: "orders", Payload: []byte("{}")})
		return err
	}))
	checkout.End()
	relay := start(t, "run", "RELAY_DATABASE_URL="+url, "RELAY_SINK=stdout",
		"OTEL_EXPORTER_OTLP_ENDPOINT="+receiver.httpURL, "OTEL_BSP_SCHEDULE_DELAY=20")
	eventually(t, "\n", relay.stdout.String)
	var sent struct {
		ID, Topic, Payload string
		Headers            map[string]string
	}
	require.NoError(t, json.Unmarshal([]byte(relay.stdout.String()), &sent))
	writers, _ := receiver.await(t, "checkout", 1)
	writer := writers[0]
	require.Equal(t, fmt.Sprintf("00-%x-%x-01", writer.TraceId, writer.SpanId), sent.Headers["traceparent"])

	// The handler panics once, then enqueues a follow-up; then a copy arrives.
	calls := 0
	consumer, err := inbox.New(pool, inbox.Config{Consumer: "billing", RetryMin: time.Millisecond},
		func(ctx context.Context, tx pgx.Tx, _ inbox.Message) error {
			if calls++; calls == 1 {
				panic("not yet")
			}
			_, err := outbox.Enqueue(ctx, tx, outbox.Message{Topic: "invoices"})
			return err
		})
	require.NoError(t, err)
	for range 2 {
		require.NoError(t, consumer.Process(t.Context(), inbox.Message{ID: sent.ID, Topic: sent.Topic, Headers: sent.Headers, Body: []byte(sent.Payload)}))
	}

	sends, resource := receiver.await(t, "send orders", 1)
	attempts, _ := receiver.await(t, "process orders", 3)
	followUps, _ := receiver.await(t, "send invoices", 1)
	assert.Contains(t, resource, "outbox-relay")
	require.Len(t, sends[0].Links, 1)
	assert.Equal(t, writer.SpanId, sends[0].Links[0].SpanId)
	assert.Contains(t, sends[0].String(), "confirmed")
	for _, span := range append(sends, attempts...) {
		assert.Equal(t, writer.TraceId, span.TraceId)
		assert.Equal(t, writer.SpanId, span.ParentSpanId)
		assert.Contains(t, span.String(), sent.ID)
	}
	assert.Contains(t, attempts[0].Status.GetMessage(), "not yet")
	assert.Empty(t, attempts[1].Status.GetMessage())
	assert.Regexp(t, `error.type\W+value\W+string_value\W+panic`, attempts[0].String())
	assert.NotContains(t, attempts[1].String(), "error.type")
	assert.Regexp(t, `messaging.system\W+value\W+string_value\W+outbox`, attempts[1].String())
	assert.Regexp(t, `outbox.duplicate\W+value\W+bool_value\W+true`, attempts[2].String())
	assert.Equal(t, attempts[1].SpanId, followUps[0].ParentSpanId)
}

func TestTheLastSpansLeaveOverGRPCAtShutdown(t *testing.T) {
	receiver, url := newOTLPReceiver(t), testenv.SharedPostgres(t).NewOutbox(t)
	mustQuery(t, url, `SELECT outbox.enqueue('orders')`)
	relay := start(t, "run", "RELAY_DATABASE_URL="+url, "RELAY_SINK=stdout", "OTEL_EXPORTER_OTLP_ENDPOINT="+receiver.grpcURL,
		"OTEL_EXPORTER_OTLP_PROTOCOL=grpc", "OTEL_SERVICE_NAME=shop-relay", "OTEL_BSP_SCHEDULE_DELAY=3600000")
	eventually(t, "orders", relay.stdout.String)
	assert.NotContains(t, relay.signal(syscall.SIGTERM).exits(0).stdout.String(), "traceparent")
	_, resource := receiver.await(t, "send orders", 1)
	assert.Contains(t, resource, "shop-relay")
}

func TestASilentCollectorStopsNothingAndLeaksNothing(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	silent := testenv.NewProxy(t, strings.TrimPrefix(newOTLPReceiver(t).httpURL, "http://"))
	silent.Freeze()
	mustQuery(t, url, `INSERT INTO outbox.messages (topic) SELECT 'orders' FROM generate_series(1, 500)`)
	relay := start(t, "run", "RELAY_DATABASE_URL="+url, "RELAY_SINK=stdout", "RELAY_LOG_LEVEL=debug", "OTEL_BSP_MAX_QUEUE_SIZE=10",
		"OTEL_EXPORTER_OTLP_ENDPOINT=http://me:hunter2@"+silent.Addr(), "OTEL_EXPORTER_OTLP_HEADERS=a=hunter2%zz,Bearer hunter2")
	eventually(t, "500", func() string { return mustQuery(t, url, `SELECT count(*) FROM outbox.messages WHERE status = 'sent'`) })
	log := relay.signal(syscall.SIGTERM).exits(0).stderr.String()
	assert.Contains(t, log, "tracing failed")
	assert.NotContains(t, log, "hunter2")
}

func TestLibrariesImportOnlyTheOpenTelemetryAPI(t *testing.T) {
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "./outbox", "./inbox", "./relay")
	list.Dir = "../.."
	out, err := list.Output()
	require.NoError(t, err)
	assert.Contains(t, string(out), "go.opentelemetry.io/otel/trace")
	assert.NotRegexp(t, `otel/sdk|otel/exporters|google.golang.org/grpc`, string(out))
}
