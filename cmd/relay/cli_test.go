package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func closedAddr(t *testing.T) string {
	port, err := testenv.FreePort()
	require.NoError(t, err)
	return fmt.Sprint("127.0.0.1:", port)
}

func TestCommandsThatNeedNoSettings(t *testing.T) {
	var b map[string]string
	require.NoError(t, json.Unmarshal([]byte(start(t, "version --json").exits(0).stdout.String()), &b))
	assert.Equal(t, runtime.Version(), b["go_version"])
	assert.Contains(t, start(t, "version").exits(0).stdout.String(), "relay "+b["version"]+" (revision "+b["revision"])
	assert.Contains(t, start(t, "migrate --print").exits(0).stdout.String(), "CREATE TABLE outbox.messages")
	assert.Contains(t, start(t, "migrat").exits(1).stderr.String(), "Did you mean this?\n\tmigrate")
	assert.Contains(t, start(t, "run --sink x").exits(1).stderr.String(), "see `relay run --help`")
}

func TestMigrateThenRun(t *testing.T) {
	url := testenv.SharedPostgres(t).NewDatabase(t)
	env := []string{"RELAY_DATABASE_URL=\"" + url + "\"\r", "RELAY_SINK=Stdout\r", "RELAY_LOG_FORMAT=json"}
	assert.Contains(t, start(t, "run", env...).exits(1).stderr.String(), "run `relay migrate`")
	assert.Contains(t, start(t, "migrate", env...).exits(0).stdout.String(), "Applied outbox/0001_outbox.sql")
	assert.Equal(t, "The outbox schema is up to date.\n", start(t, "migrate", env...).exits(0).stdout.String())

	for _, signal := range []os.Signal{syscall.SIGTERM, os.Interrupt} {
		relay := start(t, "run", env...)
		id := mustQuery(t, url, `SELECT outbox.enqueue('t', 'hello')`)
		eventually(t, id, relay.stdout.String)
		relay.serves("/readyz", "200 OK")
		relay.serves("/healthz", "200 OK")
		relay.serves("/metrics", "outbox_relay_build_info{")
		relay.serves("/metrics", "go_goroutines")
		relay.signal(signal).exits(0)

		assert.True(t, json.Valid([]byte(relay.stdout.String())), "one message and no log")
		for line := range strings.Lines(relay.stderr.String()) {
			assert.True(t, json.Valid([]byte(line)), line)
		}
	}
}

func TestAllMistakesAreReportedTogether(t *testing.T) {
	relay := start(t, "run", "RELAY_DATABSE_URL=x", "RELAY_SINK=kafka", "RELAY_WORKERS=many", "RELAY_RETENTION=0",
		"RELAY_RETRY_MIN=1h", "RELAY_LOG_LEVEL=loud", "RELAY_KAFKA_SASL_MECHANISM=plain", "RELAY_SERVICE_HOST=x").exits(1)
	for _, want := range []string{
		"name=RELAY_DATABSE_URL did_you_mean=RELAY_DATABASE_URL",
		"RELAY_DATABASE_URL is not set: expected a PostgreSQL URL",
		`RELAY_WORKERS is "many": expected a whole number from 1 to 32`,
		`RELAY_RETENTION is "0": expected a duration from 1ms to 36500d, or forever, or none`,
		"RELAY_RETRY_MAX is 5m0s: expected at least RELAY_RETRY_MIN",
		`RELAY_LOG_LEVEL is "loud"`,
		"RELAY_KAFKA_BROKERS is not set",
		"RELAY_KAFKA_SASL_PASSWORD: expected all three or none",
	} {
		assert.Contains(t, relay.stderr.String(), want)
	}
	assert.NotContains(t, relay.stderr.String(), "RELAY_SERVICE_HOST")
	assert.Contains(t, start(t, "run").exits(1).stderr.String(), "RELAY_SINK is not set: expected one of rabbitmq, kafka, stdout")
}

func TestAPortInUse(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	env := []string{"RELAY_DATABASE_URL=" + url, "RELAY_SINK=stdout"}
	assert.Contains(t, start(t, "run", append(env, "RELAY_HTTP_ADDR="+taken.Addr().String())...).exits(1).stderr.String(),
		"address already in use; set RELAY_HTTP_ADDR")

	relay := start(t, "run", append(env, "RELAY_HTTP_ADDR=off")...)
	eventually(t, mustQuery(t, url, `SELECT outbox.enqueue('t')`), relay.stdout.String)
	assert.NotContains(t, relay.signal(syscall.SIGTERM).exits(0).stderr.String(), "serving")
}

func TestASecondSignalStopsAtOnce(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	mustQuery(t, url, `SELECT outbox.enqueue('t');
		CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(100); RETURN NEW; END';
		CREATE TRIGGER stall BEFORE UPDATE ON outbox.messages FOR EACH ROW EXECUTE FUNCTION stall()`)
	relay := start(t, "run", "RELAY_DATABASE_URL="+url, "RELAY_SINK=stdout", "RELAY_SHUTDOWN_TIMEOUT=1h", "RELAY_CLAIM_TIMEOUT=1h")
	const stalled = ` FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()`
	eventually(t, "1", func() string { count, _ := query(t, url, `SELECT count(*)`+stalled); return count })

	eventually(t, "stopping", relay.signal(syscall.SIGTERM).stderr.String)
	relay.signal(syscall.SIGTERM).exits(128 + int(syscall.SIGTERM))
	mustQuery(t, url, `SELECT pg_terminate_backend(pid)`+stalled)
}

func TestSecretsStayOutOfOutputWhileServersAreDown(t *testing.T) {
	down := closedAddr(t)
	database := "RELAY_DATABASE_URL=postgres://u:hunter2@" + down + "/db"
	assert.NotContains(t, start(t, "migrate", database).exits(1).stderr.String(), "hunter2")

	for _, sink := range [][]string{
		{"RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL=amqp://u:hunter2@" + down + ", amqp://u:hunter2@" + down},
		{"RELAY_SINK=kafka", "RELAY_KAFKA_BROKERS=" + down, "RELAY_KAFKA_SASL_MECHANISM=PLAIN",
			"RELAY_KAFKA_SASL_USERNAME=u", "RELAY_KAFKA_SASL_PASSWORD=hunter2"},
	} {
		for _, database := range []string{database, "RELAY_DATABASE_URL=" + testenv.SharedPostgres(t).NewOutbox(t)} {
			relay := start(t, "run", append(sink, database, "RELAY_LOG_LEVEL=debug")...)
			relay.serves("/readyz", "503 Service Unavailable")
			relay.serves("/readyz", "connection refused")
			relay.serves("/healthz", "200 OK")
			assert.NotContains(t, relay.signal(syscall.SIGTERM).exits(0).stderr.String(), "hunter2")
		}
	}
}

func TestARotatedPasswordServesTheNextConnection(t *testing.T) {
	server, err := testenv.StartPostgres(t.Context())
	require.NoError(t, err)
	t.Cleanup(server.Close)
	admin := server.NewOutbox(t)
	require.NoError(t, os.WriteFile(mustQuery(t, admin, `SHOW hba_file`),
		[]byte("host all rotating 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n"), 0o600))
	mustQuery(t, admin, `CREATE ROLE rotating LOGIN SUPERUSER; SELECT pg_reload_conf()`)
	login := func(password string) string {
		return "postgres://rotating:" + password + "@" + strings.SplitN(admin, "@", 2)[1]
	}
	eventually(t, "password authentication failed", func() string { return fmt.Sprint(query(t, login("wrong"), `SELECT 1`)) })

	path := filepath.Join(t.TempDir(), "url")
	require.NoError(t, os.WriteFile(path, []byte(login("hunter1")+"\n"), 0o600))
	mustQuery(t, admin, `ALTER ROLE rotating PASSWORD 'hunter1'`)
	relay := start(t, "run", "RELAY_DATABASE_URL_FILE="+path, "RELAY_SINK=stdout", "RELAY_LOG_LEVEL=debug")
	relay.serves("/readyz", "200 OK")

	mustQuery(t, admin, `ALTER ROLE rotating PASSWORD 'hunter2'`)
	eventually(t, "password authentication failed", func() string {
		_, _ = query(t, admin, `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'rotating'`)
		return relay.get("/readyz")
	})
	require.NoError(t, os.WriteFile(path, []byte(login("hunter2")+"\n"), 0o600))
	eventually(t, mustQuery(t, admin, `SELECT outbox.enqueue('t')`), relay.stdout.String)
	assert.NotContains(t, relay.signal(syscall.SIGTERM).exits(0).stderr.String(), "hunter")
}
