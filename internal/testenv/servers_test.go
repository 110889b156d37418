package testenv

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

func TestMain(m *testing.M) { Main(m) }

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func connect(t *testing.T, url string) *pgx.Conn {
	conn, err := pgx.Connect(deadline(t), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func TestPostgresKeepsItsDataThroughFaults(t *testing.T) {
	t.Parallel()
	ctx := deadline(t)
	pg, err := StartPostgres(ctx, "work_mem=5MB", "fsync=off")
	require.NoError(t, err)
	defer pg.Close()
	url, other := pg.NewOutbox(t), pg.NewOutbox(t)
	conn := connect(t, url)
	_, err = conn.Exec(ctx, "INSERT INTO outbox.messages (topic) VALUES (current_setting('work_mem'))")
	require.NoError(t, err)

	require.NoError(t, pg.Freeze())
	brief, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, conn.Ping(brief), context.DeadlineExceeded, "an open connection is frozen too")
	require.NoError(t, pg.Thaw())

	for _, end := range []func() error{pg.Kill, pg.Stop} {
		conn = connect(t, url)
		require.NoError(t, end())
		require.Error(t, conn.Ping(ctx))
		require.NoError(t, pg.Start(ctx))
		var topic string
		require.NoError(t, connect(t, url).QueryRow(ctx, "SELECT topic FROM outbox.messages").Scan(&topic))
		assert.Equal(t, "5MB", topic)
	}
	assert.Contains(t, pg.Log(), "automatic recovery in progress")
	assert.ErrorIs(t, connect(t, other).QueryRow(ctx, "SELECT FROM outbox.messages").Scan(), pgx.ErrNoRows)

	pg.Close()
	assert.NoDirExists(t, pg.Dir())
}

func TestAFailedStartQuotesTheServer(t *testing.T) {
	t.Parallel()
	_, err := StartPostgres(deadline(t), "no_such_setting=1")
	require.ErrorContains(t, err, `unrecognized configuration parameter "no_such_setting"`)
}

func TestRabbitMQKeepsItsQueuesThroughAKill(t *testing.T) {
	t.Parallel()
	ctx := deadline(t)
	rabbit, err := StartRabbitMQ(ctx)
	require.NoError(t, err)
	defer rabbit.Close()
	url := rabbit.NewVhost(t)
	channel := func() *amqp.Channel {
		conn, err := amqp.Dial(url)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		ch, err := conn.Channel()
		require.NoError(t, err)
		return ch
	}
	_, err = channel().QueueDeclare("kept", true, false, false, false, nil)
	require.NoError(t, err)
	vhosts, err := rabbit.Ctl(ctx, "list_vhosts")
	require.NoError(t, err)
	assert.Contains(t, vhosts, url[len(rabbit.URL()):])

	require.NoError(t, rabbit.SyncTopology(ctx))
	require.NoError(t, rabbit.Kill())
	_, err = amqp.Dial(url)
	require.Error(t, err)
	require.NoError(t, rabbit.Start(ctx))
	_, err = channel().QueueDeclarePassive("kept", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, rabbit.Stop())
}

func TestKafkaKeepsItsRecordsThroughAKill(t *testing.T) {
	t.Parallel()
	kafka, err := StartKafka(deadline(t))
	require.NoError(t, err)
	checkKafkaRestart(t, kafka)
}

func TestTheStandInKeepsItsRecordsThroughARestart(t *testing.T) {
	t.Parallel()
	kafka, err := startStandIn(deadline(t), assert.AnError, nil)
	require.NoError(t, err)
	assert.True(t, kafka.StandIn())
	checkKafkaRestart(t, kafka)
}

func checkKafkaRestart(t *testing.T, kafka *Kafka) {
	defer kafka.Close()
	ctx := deadline(t)
	topic := kafka.CreateTopic(t, 3, map[string]string{"retention.ms": "-1"})
	client := func(opts ...kgo.Opt) *kgo.Client {
		client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(kafka.Brokers()...))...)
		require.NoError(t, err)
		t.Cleanup(client.Close)
		return client
	}
	require.NoError(t, client().ProduceSync(ctx, &kgo.Record{Topic: topic, Value: []byte("kept")}).FirstErr())

	require.NoError(t, kafka.Kill())
	require.Error(t, client().Ping(ctx))
	require.NoError(t, kafka.Start(ctx))
	records := client(kgo.ConsumeTopics(topic)).PollRecords(ctx, 1).Records()
	require.Len(t, records, 1)
	assert.Equal(t, "kept", string(records[0].Value))
}
