package outbox_test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/propagation"

	"github.com/outboxrelay/outbox-relay/outbox"
)

func TestTheTraceContextIsStored(t *testing.T) {
	const parent = "00-0102030405060708090a0b0c0d0e0f10-1112131415161718-01"
	ctx := propagation.TraceContext{}.Extract(t.Context(), propagation.MapCarrier{"traceparent": parent, "tracestate": "shop=1"})
	conn := newOutbox(t)
	messages := []outbox.Message{
		{Topic: "bare"},
		{Topic: "with headers", Headers: map[string]string{"tenant": "7"}},
		{Topic: "with its own", Headers: map[string]string{"Traceparent": "mine"}},
	}
	require.NoError(t, pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
		_, err := outbox.Enqueue(ctx, tx, messages...)
		return err
	}))
	_, err := commit(t, conn, outbox.Message{Topic: "untraced"})
	require.NoError(t, err)

	require.Equal(t, []map[string]string{
		{"traceparent": parent, "tracestate": "shop=1"},
		{"traceparent": parent, "tracestate": "shop=1", "tenant": "7"},
		{"Traceparent": "mine"},
		nil,
	}, column[map[string]string](t, conn, "headers"))
	require.Nil(t, messages[0].Headers, "the caller's messages must not change")
	require.Len(t, messages[1].Headers, 1, "nor its maps")
}
