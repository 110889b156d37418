// Package tracing exports a span for each message that the relay sends, as the
// standard OTEL_ variables say. Only the relay command links the SDK.
package tracing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	scope = "github.com/outboxrelay/outbox-relay/relay"
	// With the default RELAY_SHUTDOWN_TIMEOUT, this fits in Docker's 10 s.
	flushTimeout = 1500 * time.Millisecond
)

// Wrapper returns the sink to use for a destination, which is the same one while
// tracing is off. The system is the kind of sink.
type Wrapper func(sink sinks.Sink, system, destination string) sinks.Sink

// Start returns the wrapper for all of a process's sinks,
// and a function that sends the last spans. As the OpenTelemetry specification
// asks, a bad setting is a warning: it must not stop messages.
func Start(ctx context.Context, version string, log *slog.Logger) (_ Wrapper, flush func()) {
	target, err := readTarget()
	var exporter sdktrace.SpanExporter
	if target != nil {
		otel.SetLogger(logr.FromSlogHandler(log.Handler()).V(4))
		otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { log.Warn("tracing failed", "error", err) }))
		exporter, err = target.exporter(ctx)
	}
	if err != nil {
		log.Warn("tracing is off", "error", err)
	}
	if target == nil || err != nil {
		return func(sink sinks.Sink, _, _ string) sinks.Sink { return sink }, func() {}
	}

	// On an error, this still holds what could be read.
	about, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "outbox-relay"), attribute.String("service.version", version)),
		resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		otel.Handle(err)
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter), sdktrace.WithResource(about))
	log.Info("tracing is on", "protocol", target.protocol)
	traced := func(sink sinks.Sink, system, destination string) sinks.Sink {
		return wrap(sink, provider.Tracer(scope), system, destination)
	}
	return traced, func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			otel.Handle(err)
		}
	}
}

// target is where spans go. An empty endpoint is the exporter's default.
type target struct {
	protocol, endpoint string
}

// readTarget returns nil unless the environment asks for traces.
func readTarget() (*target, error) {
	own, shared := setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), setting("OTEL_EXPORTER_OTLP_ENDPOINT")
	exporter := strings.ToLower(setting("OTEL_TRACES_EXPORTER"))
	t := &target{
		protocol: strings.ToLower(cmp.Or(setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), setting("OTEL_EXPORTER_OTLP_PROTOCOL"), "http/protobuf")),
		endpoint: cmp.Or(own, shared),
	}
	switch {
	case strings.EqualFold(setting("OTEL_SDK_DISABLED"), "true"), exporter == "none", exporter == "" && t.endpoint == "":
		return nil, nil
	case exporter != "" && exporter != "otlp":
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER is %q: expected otlp or none", exporter)
	case t.protocol != "grpc" && t.protocol != "http/protobuf" && t.protocol != "http/json":
		return nil, fmt.Errorf("the OTLP protocol is %q: expected http/protobuf, http/json or grpc", t.protocol)
	case t.endpoint == "":
		return t, nil
	}
	// The exporter would fall back on its default address. A URL may hold a password.
	u, err := url.Parse(t.endpoint)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("the OTLP endpoint is not valid: expected a URL such as http://collector:4318")
	}
	if own == "" && t.protocol != "grpc" {
		t.endpoint = u.JoinPath("v1/traces").String()
	}
	return t, nil
}

func setting(name string) string { return strings.Trim(os.Getenv(name), " \t\r\n\"'") }

// exporter reads headers, certificates and timeouts from the environment itself.
func (t *target) exporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	var grpcOptions []otlptracegrpc.Option
	var httpOptions []otlptracehttp.Option
	if t.endpoint != "" {
		grpcOptions = append(grpcOptions, otlptracegrpc.WithEndpointURL(t.endpoint))
		httpOptions = append(httpOptions, otlptracehttp.WithEndpointURL(t.endpoint))
	}
	if t.protocol == "grpc" {
		return otlptracegrpc.New(ctx, grpcOptions...)
	}
	return otlptracehttp.New(ctx, httpOptions...)
}
