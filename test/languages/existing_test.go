//go:build examples

package languages

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// These consumers know nothing of the relay, and have their clients' default settings.

// newRelayRig is a database and its relay.
func newRelayRig(t *testing.T, settings ...string) *rig {
	databaseURL := testenv.SharedPostgres(t).NewOutbox(t)
	workspace, err := testenv.NewWorkspace("existing")
	require.NoError(t, err)
	t.Cleanup(workspace.Close)
	r := &rig{T: t, db: connect(t, databaseURL), workspace: workspace}
	port, err := testenv.FreePort()
	require.NoError(t, err)
	r.spawn("relay", []string{testenv.RelayBinary(t), "run"},
		append(settings, "RELAY_DATABASE_URL="+databaseURL, fmt.Sprint("RELAY_HTTP_ADDR=127.0.0.1:", port)))
	return r
}

func (r *rig) path(name string) string {
	path, err := filepath.Abs(name)
	require.NoError(r, err)
	return path
}

func (r *rig) awaitLog(p *testenv.Process, pattern string) {
	r.await(pattern, func(c *assert.CollectT) { assert.Regexp(c, pattern, p.Log()) })
}

const python = "../../clients/python/.venv/bin/python"

func TestACeleryWorkerRunsTheTaskOfTheManual(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../../docs/producing.md")
	require.NoError(t, err)
	sql := regexp.MustCompile("(?s)```sql\n(SELECT outbox.enqueue\\('celery'.*?)```").FindSubmatch(page)
	require.NotNil(t, sql)

	vhost := testenv.SharedRabbitMQ(t).NewVhost(t)
	r := newRelayRig(t, "RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL="+vhost)
	worker := r.spawn("celery", []string{r.path(python), "-m", "celery", "--app", "tasks", "worker", "--loglevel", "INFO"},
		[]string{"CELERY_BROKER_URL=" + vhost, "PYTHONPATH=" + r.path("testdata")})
	r.awaitLog(worker, " ready.")
	var id string
	require.NoError(t, r.db.QueryRow(t.Context(), string(sql[1])).Scan(&id))
	r.awaitLog(worker, "task "+id+" got 5 on try 0")
	r.awaitLog(worker, "task "+id+" got 5 on try 1")
}

func TestAnRPCServerReplies(t *testing.T) {
	t.Parallel()
	vhost := testenv.SharedRabbitMQ(t).NewVhost(t)
	conn, err := amqp.Dial(vhost)
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	channel, err := conn.Channel()
	require.NoError(t, err)
	for _, queue := range []string{"requests", "replies"} {
		_, err = channel.QueueDeclare(queue, true, false, false, false, nil)
		require.NoError(t, err)
	}

	r := newRelayRig(t, "RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL="+vhost)
	r.spawn("server", []string{r.path(python), r.path("testdata/rpc_server.py"), vhost}, nil)
	r.exec(`SELECT outbox.enqueue('requests', '21', exchange => 'amq.default',
		properties => '{"reply_to": "replies", "correlation_id": "call-1", "app_id": "shop", "headers": {"factor": -2}}')`)
	r.await("the reply", func(c *assert.CollectT) {
		reply, _, err := channel.Get("replies", true)
		require.NoError(c, err)
		assert.Equal(c, "call-1: -42 for shop", reply.CorrelationId+": "+string(reply.Body))
	})
}

func TestKafkaJSReadsTheRecords(t *testing.T) {
	t.Parallel()
	kafka := testenv.SharedKafka(t)
	name := kafka.CreateTopic(t, 3, map[string]string{"retention.ms": "-1"})
	r := newRelayRig(t, "RELAY_SINK=kafka", "RELAY_KAFKA_BROKERS="+kafka.Addr())
	// KafkaJS has no snappy, which would shrink the large one.
	r.exec(`INSERT INTO outbox.messages (topic, type, key, payload, properties) VALUES
		($1, 'large', 'k', repeat('x', 900000), NULL),
		($1, 'tombstone', 'k', NULL, NULL),
		($1, 'placed', 'p', 'abc', '{"partition": 2, "key_base64": "AP8=", "timestamp": "2020-01-01T00:00:00Z"}'),
		($1, 'earlier', 'p', 'abc', '{"partition": 2, "key_base64": "AP8=", "timestamp": 1000}')`, name)
	consumer := r.spawn("kafkajs", []string{"node", r.path("testdata/kafkajs.cjs"), kafka.Addr(), name},
		[]string{"NODE_PATH=" + r.path("../../clients/node/node_modules")})
	r.awaitLog(consumer, `large: key 6b, 900000 bytes`)
	r.awaitLog(consumer, `tombstone: key 6b, undefined bytes`)
	r.awaitLog(consumer, `placed: key 00ff, 3 bytes, partition 2, at 1577836800000\.`)
	r.awaitLog(consumer, `earlier: key 00ff, 3 bytes, partition 2, at 1000\.`)
}
