package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// closedAddress is a server of the test's own that hangs up on everyone.
func closedAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	return listener.Addr().String()
}

// receiving is a database with only an inbox, and a broker with one queue or topic.
type receiving struct {
	t       *testing.T
	url     string
	env     []string
	publish func(id, key, body string, headers ...string)
}

func onlyInbox(t *testing.T, url string) *receiving {
	r := &receiving{t: t, url: url, env: []string{"RELAY_DATABASE_URL=" + url}}
	start(t, "migrate --inbox", r.env...).exits(0)
	return r
}

func (r *receiving) fromRabbitMQ() *receiving {
	vhost := testenv.SharedRabbitMQ(r.t).NewVhost(r.t)
	conn, err := amqp.Dial(vhost)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	channel, err := conn.Channel()
	require.NoError(r.t, err)
	_, err = channel.QueueDeclare("orders", true, false, false, false, amqp.Table{"x-queue-type": "quorum"})
	require.NoError(r.t, err)
	r.env = append(r.env, "RELAY_CONSUMER=billing", "RELAY_SOURCE=rabbitmq", "RELAY_RABBITMQ_URL="+vhost, "RELAY_RABBITMQ_QUEUE=orders")
	r.publish = func(id, key, body string, headers ...string) {
		table := amqp.Table{"outbox-key": key}
		for i := 0; i < len(headers); i += 2 {
			table[headers[i]] = headers[i+1]
		}
		require.NoError(r.t, channel.Publish("", "orders", false, false, amqp.Publishing{MessageId: id, Body: []byte(body), Headers: table}))
	}
	return r
}

func (r *receiving) fromKafka() *receiving {
	server := testenv.SharedKafka(r.t)
	topic := server.CreateTopic(r.t, 4, nil)
	client, err := kgo.NewClient(kgo.SeedBrokers(server.Addr()), kgo.ProducerLinger(0))
	require.NoError(r.t, err)
	r.t.Cleanup(client.Close)
	r.env = append(r.env, "RELAY_CONSUMER=billing", "RELAY_SOURCE=kafka", "RELAY_KAFKA_BROKERS="+server.Addr(), "RELAY_KAFKA_TOPICS="+topic, "RELAY_KAFKA_GROUP="+topic)
	r.publish = func(id, key, body string, headers ...string) {
		record := &kgo.Record{Topic: topic, Key: []byte(key), Value: []byte(body)}
		for headers = append(headers, "id", id); len(headers) > 0; headers = headers[2:] {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: headers[0], Value: []byte(headers[1])})
		}
		require.NoError(r.t, client.ProduceSync(r.t.Context(), record).FirstErr())
	}
	return r
}

func onEachSource(t *testing.T, test func(*testing.T, *receiving)) {
	t.Parallel()
	for name, from := range map[string]func(*receiving) *receiving{"rabbitmq": (*receiving).fromRabbitMQ, "kafka": (*receiving).fromKafka} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, from(onlyInbox(t, testenv.SharedPostgres(t).NewDatabase(t))))
		})
	}
}

func (r *receiving) start(command string, env ...string) *process {
	return start(r.t, command, append(r.env[:len(r.env):len(r.env)], env...)...)
}

func (r *receiving) await(want, sql string) {
	r.t.Helper()
	eventually(r.t, "["+want+"]", func() string {
		value, err := query(r.t, r.url, sql)
		return fmt.Sprint("[", value, "] ", err)
	})
}

func TestReceiveDropsCopiesAndParksWhatIsDamaged(t *testing.T) {
	onEachSource(t, func(t *testing.T, r *receiving) {
		mustQuery(t, r.url, `SELECT inbox.claim('billing', 'done', encode(sha256('1'), 'hex'))`)
		r.publish("a", "k", "1", "binary", "\x00\xff")
		r.publish("a", "k", "1")
		r.publish("done", "k", "1")
		r.publish("done", "k", "another body")
		r.publish("", "k", "no id")
		r.publish("zero\x00", "k", "no id")
		r.publish("altered", "k", "1", "outbox-sha256", strings.Repeat("0", 64))
		r.publish("no time", "k", "1", "outbox-created-at", "yesterday")
		r.publish("old", "k", "1", "outbox-created-at", "2020-01-01T00:00:00Z")
		r.publish("b", "k", "2")
		p := r.start("receive")
		r.await("waiting conflict no_id no_id corrupt corrupt too_old waiting", `SELECT string_agg(reason, ' ' ORDER BY id) FROM inbox.parked`)
		for _, metric := range []string{`received_total{consumer="billing"} 2`, `duplicates_total{consumer="billing"} 2`,
			`parked_total{consumer="billing"} 6`, `state="parked"} 6`, `state="held"} 1`} {
			p.serves("/metrics", metric)
		}
		p.serves("/readyz", "200 OK")
		p.serves("/", "billing has parked messages")
		assert.Equal(t, "a AP8=", mustQuery(t, r.url, `SELECT message_id || ' ' || (headers #>> '{binary,base64}') FROM inbox.take('billing', 10)`))
		assert.Contains(t, r.start("doctor").exits(0).stdout.String(), "6 messages parked; the oldest as conflict")
		p.signal(syscall.SIGTERM).exits(0)
	})
}

func TestReceiversKeepEachKeysOrderThroughAKillAndStopAtTheLimit(t *testing.T) {
	onEachSource(t, func(t *testing.T, r *receiving) {
		for i := range 600 {
			r.publish(fmt.Sprint(i), fmt.Sprint("key", i%7), "")
		}
		first := r.start("receive", "RELAY_MAX_WAITING=100")
		first.serves("/readyz", "the inbox is full")
		assert.Equal(t, "100", mustQuery(t, r.url, `SELECT count(*) FROM inbox.parked`))
		assert.Contains(t, r.start("doctor", "RELAY_MAX_WAITING=100").exits(3).stdout.String(), "so its receivers read no more")
		mustQuery(t, r.url, `SELECT inbox.finish(receipt) FROM inbox.take('billing')`)
		first.serves("/metrics", `received_total{consumer="billing"} 101`)

		second, third := r.start("receive"), r.start("receive")
		second.serves("/readyz", "200 OK")
		third.serves("/readyz", "200 OK")
		first.signal(syscall.SIGKILL)
		r.await("599", `SELECT count(*) FROM inbox.parked WHERE reason = 'waiting'`)
		assert.Equal(t, "0", mustQuery(t, r.url, `SELECT count(*) FILTER (WHERE step <> 7)
			FROM (SELECT message_id::int - lag(message_id::int) OVER (PARTITION BY key ORDER BY id) AS step FROM inbox.parked) steps`))
	})
}

func TestReceiveAcknowledgesNothingThatIsNotCommitted(t *testing.T) {
	onEachSource(t, func(t *testing.T, r *receiving) {
		mustQuery(t, r.url, `CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''the disk is full''; END';
			CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON inbox.parked INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse()`)
		r.publish("a", "k", "1")
		p := r.start("receive")
		p.serves("/readyz", "the disk is full")
		p.serves("/healthz", "200 OK")
		p.signal(syscall.SIGTERM).exits(0)
		mustQuery(t, r.url, `DROP FUNCTION refuse CASCADE`)
		r.start("receive")
		r.await("a", `SELECT message_id FROM inbox.parked`)
	})
}

func TestReceiveWakesWorkersExpiresClaimsAndParksWhatTheEncodingLacks(t *testing.T) {
	t.Parallel()
	postgres := testenv.SharedPostgres(t)
	mustQuery(t, postgres.URL("postgres"), `DROP DATABASE IF EXISTS latin_inbox WITH (FORCE)`)
	mustQuery(t, postgres.URL("postgres"), `CREATE DATABASE latin_inbox TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'`)
	r := onlyInbox(t, postgres.URL("latin_inbox")).fromRabbitMQ()
	mustQuery(t, r.url, `INSERT INTO inbox.claims VALUES ('billing', 'ancient', now() - interval '15 days')`)
	listener, err := pgx.Connect(t.Context(), r.url)
	require.NoError(t, err)
	defer func() { _ = listener.Close(t.Context()) }()
	_, err = listener.Exec(t.Context(), "LISTEN inbox")
	require.NoError(t, err)
	for i, note := range []string{"größe", "注文", "plain"} {
		r.publish(fmt.Sprint(i), fmt.Sprint(i), "注文", "note", note)
	}
	r.start("receive")
	r.await("waiting corrupt waiting", `SELECT string_agg(reason, ' ' ORDER BY message_id) FROM inbox.parked WHERE length(body) = 6`)
	r.await("0", `SELECT count(*) FROM inbox.claims`)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	woken, err := listener.WaitForNotification(ctx)
	require.NoError(t, err)
	assert.Equal(t, "billing", woken.Payload)
}

func TestReceiveWorksThroughAPoolerWithAConsumersGrants(t *testing.T) {
	t.Parallel()
	postgres := testenv.SharedPostgres(t)
	r := onlyInbox(t, postgres.NewDatabase(t)).fromRabbitMQ()
	role := "consumer" + strings.ToLower(rand.Text())
	mustQuery(t, r.url, "CREATE ROLE "+role+" LOGIN")
	asConsumer := "RELAY_DATABASE_URL=" + strings.Replace(r.url, "postgres@", role+"@", 1)
	assert.Contains(t, r.start("doctor", asConsumer).exits(3).stdout.String(), "GRANT USAGE ON SCHEMA inbox TO "+role)
	grants := regexp.MustCompile(`(?m)^GRANT .*`).FindAllString(repositoryFile(t, "docs/inbox.md"), -1)
	mustQuery(t, r.url, strings.ReplaceAll(strings.Join(grants, ""), "TO consumer", "TO "+role))
	r.start("doctor", asConsumer).exits(0)

	for i, env := range []string{asConsumer, "RELAY_DATABASE_URL=" + testenv.NewPgBouncer(t, postgres).Through(r.url)} {
		p := r.start("receive", env)
		r.publish(fmt.Sprint(i), "k", "")
		p.serves("/metrics", fmt.Sprint(`backlog_messages{consumer="billing",state="waiting"} `, i+1))
		assert.NotContains(t, p.signal(syscall.SIGTERM).exits(0).stderr.String(), "WARN")
	}
}

func TestReceiveNamesWhatIsMissing(t *testing.T) {
	onEachSource(t, func(t *testing.T, r *receiving) {
		missing := []string{"RELAY_RABBITMQ_QUEUE=misspelt", "RELAY_KAFKA_TOPICS=misspelt"}
		r.start("receive", missing...).serves("/readyz", "misspelt")
		assert.Contains(t, r.start("doctor", missing...).exits(3).stdout.String(), "misspelt")
		assert.Contains(t, r.start("doctor", append(missing, "RELAY_SINK=stdout")...).exits(3).stdout.String(), "misspelt", "beside a sink")
		assert.Regexp(t, "RELAY_(RABBITMQ_QUEUE|KAFKA_TOPICS) is not set", r.start("receive", "RELAY_RABBITMQ_QUEUE=", "RELAY_KAFKA_TOPICS= ,").exits(1).stderr.String())
		assert.Contains(t, r.start("receive", "RELAY_DATABASE_URL="+testenv.SharedPostgres(t).NewDatabase(t)).exits(1).stderr.String(), "relay migrate --inbox")
	})
}

func TestTheCommandsWorkWithOnlyAnInbox(t *testing.T) {
	t.Parallel()
	r := onlyInbox(t, testenv.SharedPostgres(t).NewDatabase(t))
	assert.Contains(t, r.start("status").exits(0).stdout.String(), "No message is waiting or parked")
	assert.Contains(t, r.start("doctor").exits(0).stdout.String(), "no message needs attention")
	mustQuery(t, r.url, `
		SELECT inbox.receive('billing', n::text, key => (n % 3)::text::bytea) FROM generate_series(1, 7) n;
		SELECT inbox.configure('billing', retry_min => '1 hour');
		SELECT inbox.fail(receipt, 'card ' || message_id || E'\x1b[31m', message_id = '1') FROM inbox.take('billing', 2);
		UPDATE inbox.parked SET parked_at = now() - interval '1 hour'`)

	text := r.start("status").exits(3).stdout.String()
	assert.Regexp(t, `billing +2 +1 +3 +1 `, text)
	assert.Contains(t, text, `1 message parked; the oldest as failed: card 1\x1b`)
	var status struct {
		Inbox []struct{ Problems []struct{ Kind string } }
	}
	require.NoError(t, json.Unmarshal([]byte(r.start("status --json").exits(3).stdout.String()), &status))
	assert.Equal(t, "[{[{parked} {retrying} {stalled}]}]", fmt.Sprint(status.Inbox))
	assert.Contains(t, r.start("doctor --strict").exits(3).stdout.String(), "card 2")
	listed := r.start("inbox list --state Retrying").exits(0).stdout.String()
	assert.True(t, strings.Contains(listed, "card 2") && !strings.Contains(listed, "card 1"), listed)
	r.start("inbox dashboard").serves("/", "billing has parked messages")

	start(t, "migrate", r.env...).exits(0)
	assert.Contains(t, r.start("status").exits(3).stdout.String(), "1 message parked", "beside an outbox")
}

func TestReceivesHelpAsksForASourceAndNoSink(t *testing.T) {
	help := receiveCommand().Long
	assert.Contains(t, help, "RELAY_SOURCE (required)")
	assert.NotContains(t, help, "RELAY_SINK")
}
