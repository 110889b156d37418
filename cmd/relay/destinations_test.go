package main

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestADestinationFallsBackExceptForDelivery(t *testing.T) {
	setenv(t, `DESTINATIONS=default,audit-log,sms SINK=stdout WORKERS=2 DELIVERY=at-most-once
		TO_AUDIT_LOG_WORKERS=7 TO_AUDIT_LOG_SINK=kafka TO_SMS_WORKERS= TO_SMS_DELIVERY=at-most-once TO_SMS_DESTINATION=other`)
	all, err := loadDestinations()
	require.NoError(t, err)
	var got [][]any
	for _, d := range all {
		got = append(got, []any{d.Destination.Value, d.Sink.Value, d.Workers.Value, d.atMostOnce()})
	}
	assert.Equal(t, [][]any{{"default", "stdout", 2, false}, {"audit-log", "kafka", 7, false}, {"sms", "stdout", 2, true}}, got)
}

func TestLoginsStayWithTheirAddress(t *testing.T) {
	file := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(file, []byte("hunter2"), 0o600))
	setenv(t, `KAFKA_BROKERS=a:1 KAFKA_SASL_MECHANISM=plain KAFKA_SASL_USERNAME=u KAFKA_SASL_PASSWORD_FILE=`+file+`
		KAFKA_TLS_CERT_FILE=c KAFKA_TLS_KEY_FILE=k KAFKA_TLS_CA_FILE=ca TO_FAR_KAFKA_BROKERS=b:1
		RABBITMQ_URL=amqps://a RABBITMQ_TLS_CERT_FILE=c RABBITMQ_TLS_KEY_FILE=k TO_FAR_RABBITMQ_URL_FILE=`+file+`
		MQTT_URL=mqtt://a MQTT_USERNAME=u MQTT_PASSWORD=p MQTT_TLS_CERT_FILE=c MQTT_TLS_KEY_FILE=k TO_FAR_MQTT_URL=mqtt://b
		NATS_URL=nats://a NATS_USERNAME=u NATS_PASSWORD=p NATS_TOKEN=t NATS_CREDS=c NATS_NKEY=n NATS_TLS_CERT_FILE=c NATS_TLS_KEY_FILE=k TO_FAR_NATS_URL=nats://b
		SQS_ACCESS_KEY_ID=i SQS_SECRET_ACCESS_KEY=s TO_FAR_SQS_ENDPOINT=http://127.0.0.1:1
		SERVICEBUS_CONNECTION_STRING=x TO_FAR_SERVICEBUS_NAMESPACE=b`)
	for name, inherits := range map[string]bool{"near": true, "far": false} {
		k, r, m, s, b := &kafkaSettings{}, &rabbitMQSettings{}, &mqttSettings{}, &sqsSettings{}, &serviceBusSettings{}
		n := &natsSettings{}
		_ = config.To(name).Load(n, k, r, m, s, b) // the certificates do not exist
		for _, login := range []interface {
			Name() string
			IsSet() bool
		}{
			&k.Mechanism, &k.Username, &k.Password, &k.CertFile, &k.KeyFile, &r.CertFile, &r.KeyFile,
			&n.Username, &n.Password, &n.Token, &n.Creds, &n.NKey, &n.CertFile, &n.KeyFile,
			&m.Username, &m.Password, &m.CertFile, &m.KeyFile, &s.KeyID, &s.SecretKey, &b.ConnectionString,
		} {
			assert.Equal(t, inherits, login.IsSet(), "%s for %s", login.Name(), name)
		}
		assert.Equal(t, "ca", k.CAFile.Value, "authorities are no login")
	}
}

func TestMistakesNameTheVariableThatWasRead(t *testing.T) {
	for entries, want := range map[string]string{
		"WORKERS=0":                       `RELAY_WORKERS is "0"`,
		"WORKERS=1 TO_B_WORKERS=0":        `RELAY_TO_B_WORKERS is "0"`,
		"SINK= TO_A_SINK=stdout":          "RELAY_TO_B_SINK is not set, nor is RELAY_SINK",
		"RETRY_MIN=2s TO_A_RETRY_MAX=1s":  "RELAY_TO_A_RETRY_MAX is 1s: expected at least RELAY_RETRY_MIN",
		"DESTINATIONS=a-b,A_b":            `"a-b" and "A_b", which would both read RELAY_TO_A_B_SINK`,
		"DESTINATIONS=a,a":                "would both read",
		"DESTINATIONS=,":                  `RELAY_DESTINATIONS is ","`,
		"TO_A_SINK=mqtt TO_A_MQTT_URL=//": "RELAY_TO_A_MQTT_*: the URL",

		"DESTINATIONS=" + strings.Repeat("x", 256):                         "up to 255 bytes",
		"DESTINATIONS=default TO_DEFAULT_DELIVERY=at-most-once":            "RELAY_TO_DEFAULT_DELIVERY is at-most-once",
		"DESTINATIONS= DELIVERY=at-most-once":                              "expected a RELAY_DESTINATION of its own",
		"TO_A_SINK=rabbitmq RABBITMQ_URL=x TO_A_RABBITMQ_URL_FILE=hunter2": "RELAY_TO_A_RABBITMQ_URL_FILE: expected the path",
	} {
		t.Run("", func(t *testing.T) {
			setenv(t, "DESTINATIONS=a,b SINK=stdout "+entries)
			all, settingsErr := loadDestinations()
			_, closeAll, sinksErr := openSinks(all, slog.Default())
			defer closeAll()
			err := mistakes(settingsErr, sinksErr)
			require.Error(t, err, entries)
			assert.Equal(t, 1, strings.Count(err.Error(), want), "%s gave %v", entries, err)
			assert.NotContains(t, err.Error(), "hunter2")
		})
	}
}

func TestDoubtfulDestinationsAreWarnedOf(t *testing.T) {
	for entries, want := range map[string]string{
		"DESTINATION=a,b":                      `the one destination "a,b"`,
		"DESTINATIONS=a;b":                     `the one destination "a;b"`,
		"DESTINATIONS=a DESTINATION=b":         `"b", which is not served`,
		"DESTINATIONS=a DELIVERY=at-most-once": "set RELAY_TO_A_DELIVERY",
		"DESTINATION=a DELIVERY=at-most-once":  "",
		"DESTINATIONS=a,b DESTINATION=b":       "",
	} {
		t.Run("", func(t *testing.T) {
			setenv(t, "SINK=stdout "+entries)
			all, err := loadDestinations()
			require.NoError(t, err)
			doubts := strings.Join(destinationDoubts(all), "\n")
			assert.Contains(t, doubts, want, entries)
			assert.Equal(t, want == "", doubts == "", doubts)
		})
	}
}

func TestUnknownVariablesOfADestinationGetTheNearestName(t *testing.T) {
	setenv(t, `DESTINATIONS=audit TO_AUDIT_SINK=stdout TO_AUDIT_MQTT_URL_FILE=x
		TO_AUDT_SINK=x TO_AUDIT_WORKER=1 TO_AUDIT_LISTEN_DATABASE_URL=x`)
	assert.Equal(t, []config.Stranger{
		{Name: "RELAY_TO_AUDIT_LISTEN_DATABASE_URL", Nearest: "RELAY_LISTEN_DATABASE_URL"},
		{Name: "RELAY_TO_AUDIT_WORKER", Nearest: "RELAY_TO_AUDIT_WORKERS"},
		{Name: "RELAY_TO_AUDT_SINK", Nearest: "RELAY_TO_AUDIT_SINK"},
	}, slices.DeleteFunc(strangers(), func(s config.Stranger) bool { return !strings.HasPrefix(s.Name, "RELAY_TO_") }))
}

func TestDestinationsThatPrintShareOneSink(t *testing.T) {
	setenv(t, "DESTINATIONS=a,b SINK=stdout")
	all, err := loadDestinations()
	require.NoError(t, err)
	opened, closeAll, err := openSinks(all, slog.Default())
	defer closeAll()
	require.NoError(t, err)
	assert.Same(t, opened[0], opened[1])
}

func TestMetricsFollowOutboxesThatComeAndGo(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewDatabase(t)
	database, name := "RELAY_DATABASE_URL="+url, mustQuery(t, url, "SELECT current_database()")
	start(t, "migrate", database, "RELAY_SCHEMA=t_a,t_b").exits(0)
	mustQuery(t, url, `INSERT INTO t_a.messages (destination, topic, payload) VALUES ('mail', 't', 'plain'), ('audit', 't', 'event')`)
	relay := start(t, "run", database, "RELAY_SCHEMA=t_*,absent", "RELAY_SINK=stdout", "RELAY_DESTINATIONS=mail,audit", "RELAY_TO_AUDIT_FORMAT=cloudevents")
	for _, d := range []string{"mail", "audit"} {
		labels := `{destination="` + d + `",outbox="` + name
		relay.serves("/metrics", "publishes_total"+labels+`/t_a",outcome="confirmed"} 1`)
		relay.serves("/metrics", "publishes_total"+labels+`/t_b",outcome="confirmed"} 0`)
		relay.serves("/metrics", "backlog_up"+labels+`/t_b"} 1`)
		relay.serves("/metrics", "database_up"+labels+`/absent"} 0`)
		relay.serves("/metrics", "backlog_up"+labels+`/absent"} 0`)
	}
	relay.serves("/metrics", "outbox_relay_build_info{")
	relay.serves("/healthz", "200 OK")
	relay.serves("/", "t_b")
	for line := range strings.Lines(relay.stdout.String()) {
		assert.Equal(t, strings.Contains(line, `"event"`), strings.Contains(line, "specversion"), "each destination has its own format: %s", line)
	}

	mustQuery(t, url, "DROP SCHEMA t_b CASCADE")
	require.Eventually(t, func() bool {
		scrape := relay.get("/metrics")
		return strings.Contains(scrape, "/t_a") && !strings.Contains(scrape, "/t_b")
	}, time.Minute, 50*time.Millisecond)
	relay.signal(syscall.SIGTERM).exits(0)
}

func TestOneNamedOutboxHasNoLabel(t *testing.T) {
	t.Parallel()
	postgres := testenv.SharedPostgres(t)
	url := postgres.NewDatabase(t)
	const schema = `RELAY_SCHEMA=My "Shop"`
	start(t, "migrate", "RELAY_DATABASE_URL="+url, schema).exits(0)
	for _, env := range [][]string{
		{"RELAY_DATABASE_URL=" + url},
		{"RELAY_DATABASE_URL=" + postgres.URL("postgres"), "RELAY_DATABASES=" + mustQuery(t, url, "SELECT current_database()")},
	} {
		mustQuery(t, url, `INSERT INTO "My ""Shop""".messages (topic, payload) VALUES ('t', 'hello')`)
		relay := start(t, "run", append(env, schema, "RELAY_SINK=stdout")...)
		relay.serves("/metrics", `publishes_total{destination="default",outcome="confirmed"} 1`)
		relay.serves("/readyz", "200 OK")
		relay.serves("/", "200 OK")
		relay.signal(syscall.SIGTERM).exits(0)
	}
}
