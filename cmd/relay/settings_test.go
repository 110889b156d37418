package main

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/engine"
)

func setenv(t *testing.T, entries string) {
	for entry := range strings.FieldsSeq(entries) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv("RELAY_"+name, value)
	}
}

func TestSettingsReachTheEngine(t *testing.T) {
	const database = "host=127.0.0.1"
	load := func(entries string) engine.Config {
		setenv(t, "DATABASE_URL="+database+" SINK=stdout "+entries)
		d, s := &databaseSettings{}, newRunSettings()
		require.NoError(t, config.Load(d, s))
		c, err := s.engineConfig(d)
		require.NoError(t, err)
		c.BeforeConnect, c.BeforeListen = nil, nil
		return c
	}
	assert.Equal(t, engine.Config{
		DatabaseURL: database, Destination: "default", PollInterval: time.Second, Workers: 4, BatchSize: 1000,
		BatchBytes: 4 << 20, MaxAttempts: 20, RetryMin: time.Second, RetryMax: 5 * time.Minute,
		ClaimTimeout: 30 * time.Second, ShutdownTimeout: 8 * time.Second, Retention: 7 * 24 * time.Hour,
	}, load(""))
	assert.Equal(t, engine.Config{
		DatabaseURL: database, ListenDatabaseURL: "port=1", Destination: "EU", PollOnly: true, PollInterval: 2 * time.Second,
		Workers: 3, BatchSize: 4, BatchBytes: 5 << 10, MaxAttempts: 6, RetryMin: 7 * time.Second, RetryMax: 8 * time.Second,
		SkipDead: true, ClaimTimeout: 9 * time.Second, ShutdownTimeout: 10 * time.Second, Retention: engine.RetainForever,
	}, load(`LISTEN_DATABASE_URL=port=1 DESTINATION=EU NOTIFY=no POLL_INTERVAL=2s WORKERS=3 BATCH_SIZE=4 BATCH_BYTES=5KiB
		MAX_ATTEMPTS=6 RETRY_MIN=7s RETRY_MAX=8s ON_DEAD=Skip CLAIM_TIMEOUT=9s SHUTDOWN_TIMEOUT=10s RETENTION=forever`))
	assert.Equal(t, engine.RetainNone, load("RETENTION=None").Retention)
}

func TestSinkMistakesNameTheVariableAndNoSecret(t *testing.T) {
	const badURL, badBroker = "RELAY_RABBITMQ_URL: URL 1 is not valid", "RELAY_KAFKA_BROKERS: address 2 is not valid"
	for _, c := range []struct{ sink, entries, want string }{
		{"rabbitmq", "", "RELAY_RABBITMQ_URL is not set"},
		{"rabbitmq", "RABBITMQ_URL=,", "RELAY_RABBITMQ_"},
		{"rabbitmq", "RABBITMQ_URL=u:hunter2@127.0.0.1", badURL},
		{"rabbitmq", "RABBITMQ_URL=amqp://u:hunter2%zz@127.0.0.1", badURL},
		{"rabbitmq", "RABBITMQ_URL=amqp://u:12/hunter2@127.0.0.1", badURL},
		{"rabbitmq", "RABBITMQ_URL=amqp://u:12#hunter2@127.0.0.1", badURL},
		{"rabbitmq", "RABBITMQ_URL=amqp://u:hunter2,x@127.0.0.1", badURL},
		{"rabbitmq", "RABBITMQ_URL=amqp://u:hunter2@127.0.0.1?heartbeat=x", "RELAY_RABBITMQ_"},
		{"rabbitmq", "RABBITMQ_URL=amqp://u:hunter2@127.0.0.1 RABBITMQ_TLS_CA_FILE=absent", "expected amqps://"},
		{"kafka", "KAFKA_BROKERS=127.0.0.1:1,u:hunter2@127.0.0.1:2", badBroker},
		{"kafka", "KAFKA_BROKERS=127.0.0.1:1,PLAINTEXT://127.0.0.1:2", badBroker},
		{"kafka", "KAFKA_TLS=false KAFKA_TLS_CA_FILE=absent", "RELAY_KAFKA_TLS: expected true or unset"},
		{"kafka", "KAFKA_SASL_PASSWORD_FILE=hunter2", "RELAY_KAFKA_SASL_PASSWORD_FILE: expected the path of a readable file"},
	} {
		t.Run(c.sink, func(t *testing.T) {
			setenv(t, "SINK="+c.sink+" "+c.entries)
			all, _ := loadDestinations()
			_, err := all[0].openSink(slog.Default())
			require.ErrorContains(t, err, c.want, c.entries)
			assert.NotContains(t, err.Error(), "hunter2")
		})
	}
}
