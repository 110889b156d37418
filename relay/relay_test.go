package relay

import (
	"context"
	"database/sql"
	"io"
	"log/slog"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
	"github.com/outboxrelay/outbox-relay/outbox"
	"github.com/outboxrelay/outbox-relay/sinks/stdout"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEachSettingReachesTheEngine(t *testing.T) {
	hook := func(context.Context, *pgx.ConnConfig) error { return nil }
	config := Config{
		DatabaseURL: "a", ListenDatabaseURL: "b", BeforeConnect: hook, BeforeListen: hook, Sink: stdout.New(io.Discard), Destination: "c",
		PollOnly: true, PollInterval: 1, Workers: 2, BatchSize: 3, BatchBytes: 4, RateLimit: 5, AtMostOnce: true, MaxAttempts: 6,
		RetryMin: 7, RetryMax: 8, Schema: "d", SkipDead: true, ClaimTimeout: 9, ShutdownTimeout: 10, Retention: 11, Logger: slog.Default(),
	}
	passed := reflect.ValueOf(config.forEngine())
	for field, value := range reflect.ValueOf(config).Fields() {
		if field.Name == "Metrics" {
			continue
		}
		require.False(t, passed.FieldByName(field.Name).IsZero(), field.Name)
		if value.Kind() != reflect.Func {
			assert.Equal(t, value.Interface(), passed.FieldByName(field.Name).Interface(), field.Name)
		}
	}
}

func TestARelayServesTheSchemaThatAProducerNames(t *testing.T) {
	t.Parallel()
	ctx, url := t.Context(), schematest.Add(t, testenv.SharedPostgres(t).NewOutbox(t), schematest.Odd)
	config := Config{DatabaseURL: url, Schema: "pg_x", Sink: stdout.New(io.Discard), Logger: slog.New(slog.DiscardHandler)}
	_, err := New(config)
	require.ErrorContains(t, err, "Config.Schema")
	config.Schema = schematest.Odd
	relay, err := New(config)
	require.NoError(t, err)
	defer relay.Close()
	go func() { _ = relay.Run(ctx) }()

	db, err := sql.Open("pgx", url+"&default_query_exec_mode=simple_protocol")
	require.NoError(t, err)
	defer db.Close()
	tx, err := db.BeginTx(ctx, nil)
	require.NoError(t, err)
	_, err = outbox.Schema(strings.Repeat("x", 64)).EnqueueSQL(ctx, tx, outbox.Message{Topic: "t"})
	require.ErrorContains(t, err, "1 to 63 bytes")
	_, err = outbox.Schema(schematest.Odd).EnqueueSQL(ctx, tx, outbox.Message{Topic: "t"})
	require.NoError(t, err)
	require.NoError(t, tx.Commit())
	require.Eventually(t, func() bool {
		return db.QueryRowContext(ctx, `SELECT 1 FROM `+pgx.Identifier{schematest.Odd, "messages"}.Sanitize()+` WHERE status = 'sent'`).Scan(new(int)) == nil
	}, time.Minute, 10*time.Millisecond)
}

func TestCloseFreesARelayWhetherOrNotItRan(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	config := Config{DatabaseURL: url, Sink: stdout.New(io.Discard), Metrics: prometheus.NewRegistry(), Logger: slog.New(slog.DiscardHandler)}
	unused, err := New(config)
	require.NoError(t, err)
	_, err = New(config)
	require.ErrorContains(t, err, "Config.Metrics")
	require.NoError(t, unused.Close())
	assert.ErrorContains(t, unused.Run(t.Context()), "Close")

	relay, err := New(config)
	require.NoError(t, err, "the first relay's metrics are still registered")
	done := make(chan error, 1)
	go func() { done <- relay.Run(context.Background()) }()
	require.Eventually(t, func() bool { return relay.Ready() == nil }, time.Minute, 10*time.Millisecond)
	require.NoError(t, unused.Close())
	_, err = New(config)
	require.Error(t, err, "a second Close took another relay's metrics")

	require.NoError(t, relay.Close())
	assert.ErrorContains(t, relay.Ready(), "stopped")
	assert.NoError(t, <-done)
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer func() { _ = conn.Close(context.Background()) }()
	require.Eventually(t, func() bool {
		var others int
		return conn.QueryRow(t.Context(), `SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database() AND usename IS NOT NULL`).Scan(&others) == nil && others == 0
	}, time.Minute, 10*time.Millisecond)
}
