package consumers

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestASpanNamesItsBroker(t *testing.T) {
	otel.SetTracerProvider(sdktrace.NewTracerProvider())
	onBothBrokers(t, func(t *testing.T, s source) {
		pool, err := pgxpool.New(t.Context(), testenv.SharedPostgres(t).NewOutbox(t))
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		seen := make(chan []attribute.KeyValue, 1)
		in, err := inbox.New(pool, inbox.Config{Consumer: "billing"}, func(ctx context.Context, _ pgx.Tx, _ inbox.Message) error {
			seen <- trace.SpanFromContext(ctx).(sdktrace.ReadOnlySpan).Attributes()
			return nil
		})
		require.NoError(t, err)
		s.publish(keyed("a1")...)
		inBackground(t, func(ctx context.Context) error { return s.spec().consume(ctx, in) })
		await(t, "the handler to run", func() bool { return len(seen) > 0 })
		want := "kafka"
		if s.spec().Queue != "" {
			want = "rabbitmq"
		}
		require.Contains(t, <-seen, attribute.String("messaging.system", want))
	})
}
