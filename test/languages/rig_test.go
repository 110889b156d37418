//go:build examples

package languages

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
)

const (
	patience = 2 * time.Minute
	topic    = "deposits"
)

// language is one build of the bank program.
type language struct {
	name    string
	command []string
	onKafka bool
}

func languages(t *testing.T) []language {
	examples, err := filepath.Abs(".released")
	require.NoError(t, err)
	return []language{
		{name: "python", command: []string{examples + "/python/.venv/bin/python", examples + "/python/bank.py"}},
		{name: "typescript", command: []string{"node", examples + "/typescript/dist/bank.js"}},
		{name: "java", command: []string{"java", "-XX:TieredStopAtLevel=1", "-jar", examples + "/java/target/example.jar"}, onKafka: true},
	}
}

// rig is a database, a relay, a broker and one language's consumer.
type rig struct {
	*testing.T
	db        *pgx.Conn
	workspace *testenv.Workspace
	language  language
	consumer  *testenv.Process
	env       []string
	// The programs reach the servers through these; the relay goes directly.
	toDatabase, toRabbitMQ *testenv.Proxy
	// witness sees every copy that the consumer is sent.
	witness broker.Broker
	// publish passes by the relay. An empty id is left out.
	publish func(id, body string, headers map[string]string)
}

func newRig(t *testing.T, consumer language) *rig {
	postgres := testenv.SharedPostgres(t)
	databaseURL := postgres.NewOutbox(t)
	workspace, err := testenv.NewWorkspace(consumer.name)
	require.NoError(t, err)
	t.Cleanup(workspace.Close)
	r := &rig{T: t, db: connect(t, databaseURL), workspace: workspace, language: consumer}
	tables, err := os.ReadFile(".released/bank.sql")
	require.NoError(t, err)
	r.exec(string(tables))

	var proxied *url.URL
	r.toDatabase, proxied = r.proxy(databaseURL)
	r.env = []string{"DATABASE_URL=" + proxied.String(), "JDBC_URL=jdbc:postgresql://" + proxied.Host + proxied.Path + "?user=postgres"}
	if consumer.onKafka {
		r.consumeFromKafka()
	} else {
		r.consumeFromRabbitMQ()
	}
	t.Cleanup(r.witness.Close)

	port, err := testenv.FreePort()
	require.NoError(t, err)
	r.spawn("relay", []string{testenv.RelayBinary(t), "run"},
		append(r.witness.Env(), "RELAY_DATABASE_URL="+databaseURL, fmt.Sprint("RELAY_HTTP_ADDR=127.0.0.1:", port)))
	return r
}

func (r *rig) proxy(serverURL string) (*testenv.Proxy, *url.URL) {
	u, err := url.Parse(serverURL)
	require.NoError(r, err)
	proxy := testenv.NewProxy(r, u.Host)
	u.Host = proxy.Addr()
	return proxy, u
}

func (r *rig) consumeFromKafka() {
	kafka := testenv.SharedKafka(r)
	r.witness = broker.NewKafka(kafka, nil)
	require.NoError(r, r.witness.AddTopic(r.Context(), topic))
	r.env = append(r.env, "KAFKA_BROKERS="+kafka.Addr())
	r.startConsumer()

	client, err := kgo.NewClient(kgo.SeedBrokers(kafka.Addr()), kgo.RecordDeliveryTimeout(patience))
	require.NoError(r, err)
	r.Cleanup(client.Close)
	r.publish = func(id, body string, headers map[string]string) {
		record := &kgo.Record{Topic: topic, Value: []byte(body)}
		if id != "" {
			record.Headers = []kgo.RecordHeader{{Key: "id", Value: []byte(id)}}
		}
		for name, value := range headers {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
		}
		require.NoError(r, client.ProduceSync(r.Context(), record).FirstErr())
	}
}

func (r *rig) consumeFromRabbitMQ() {
	vhost := testenv.SharedRabbitMQ(r).NewVhost(r)
	var proxied *url.URL
	r.toRabbitMQ, proxied = r.proxy(vhost)
	r.env = append(r.env, "RABBITMQ_URL="+proxied.String())
	r.startConsumer()

	conn, err := amqp.Dial(vhost)
	require.NoError(r, err)
	r.Cleanup(func() { _ = conn.Close() })
	var channel *amqp.Channel
	// With only the witness's queue bound, the consumer would miss what is sent.
	r.await("the consumer to bind its queue", func(c *assert.CollectT) {
		channel, err = conn.Channel()
		require.NoError(c, err)
		queue, err := channel.QueueDeclarePassive("ledger", true, false, false, false, nil)
		require.NoError(c, err)
		if !assert.Positive(c, queue.Consumers) {
			_ = channel.Close()
		}
	})
	r.witness = broker.NewRabbitMQ(vhost)
	require.NoError(r, r.witness.AddTopic(r.Context(), topic))
	r.publish = func(id, body string, headers map[string]string) {
		table := amqp.Table{"number": 1.5, "time": time.Now(), "void": nil, "nested": amqp.Table{"list": []any{true, []byte{0xff}}}}
		for name, value := range headers {
			table[name] = []byte(value)
		}
		require.NoError(r, channel.Publish("outbox", topic, false, false, amqp.Publishing{MessageId: id, Body: []byte(body), Headers: table}))
	}
}

func (r *rig) spawn(name string, command, env []string) *testenv.Process {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = append(os.Environ(), env...)
	process, err := r.workspace.Spawn(name, cmd)
	require.NoError(r, err, "`make -C examples released` builds the programs")
	r.Cleanup(func() {
		if r.Failed() {
			r.Logf("%s printed:\n%s", name, process.Log())
		}
	})
	return process
}

// run returns the output of all runs under this name.
func (r *rig) run(name string, command, env []string) string {
	process := r.spawn(name, command, env)
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	require.NoError(r, process.Wait(ctx))
	return process.Log()
}

func (r *rig) startConsumer() {
	r.consumer = r.spawn("consumer", slices.Concat(r.language.command, []string{"consume"}), r.env)
}

// send runs a language's producer, and returns the id that it printed.
func (r *rig) send(from language, account, reference string, cents int) string {
	command := slices.Concat(from.command, []string{"send", account, reference, fmt.Sprint(cents)})
	words := strings.Fields(r.run(from.name, command, r.env))
	require.NotEmpty(r, words)
	return words[len(words)-1]
}

// deposit enqueues in SQL, and returns the id.
func (r *rig) deposit(account string, cents int) (id string) {
	require.NoError(r, r.db.QueryRow(r.Context(),
		"SELECT outbox.enqueue($1, json_build_object('account', $2::text, 'cents', $3::int), key => $2)::text",
		topic, account, cents).Scan(&id))
	return id
}

// resend makes the relay send every message again, with its id and its bytes.
func (r *rig) resend() {
	r.awaitSent()
	r.exec(`WITH sent AS (DELETE FROM outbox.messages RETURNING *)
		INSERT INTO outbox.messages (id, topic, key, payload, created_at)
		SELECT id, topic, key, payload, created_at FROM sent ORDER BY seq`)
	r.awaitSent()
}

func (r *rig) exec(sql string, args ...any) {
	r.Helper()
	_, err := r.db.Exec(r.Context(), sql, args...)
	require.NoError(r, err)
}

func (r *rig) await(what string, check func(*assert.CollectT)) {
	r.Helper()
	require.EventuallyWithT(r, check, patience, 50*time.Millisecond, "waiting for %s", what)
}

// awaitRows waits until a query's one column has these values, in order.
func (r *rig) awaitRows(want []string, sql string, args ...any) {
	r.Helper()
	r.await(sql, func(c *assert.CollectT) {
		rows, _ := r.db.Query(r.Context(), sql, args...)
		got, err := pgx.AppendRows([]string(nil), rows, pgx.RowTo[string])
		require.NoError(c, err)
		assert.Equal(c, want, got)
	})
}

func (r *rig) awaitSent() {
	r.Helper()
	r.awaitRows(nil, "SELECT status FROM outbox.messages WHERE status <> 'sent'")
}

func (r *rig) awaitLedger(account string, cents ...string) {
	r.Helper()
	r.awaitRows(cents, "SELECT cents::text FROM ledger WHERE account = $1 ORDER BY seq", account)
}

func (r *rig) awaitParked(reasons ...string) {
	r.Helper()
	r.awaitRows(reasons, "SELECT reason FROM inbox.parked ORDER BY reason")
}
