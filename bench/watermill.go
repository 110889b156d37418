package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// forwarderCommand makes this program a Forwarder, so that it has CPU and memory of its own.
const forwarderCommand = "watermill-forwarder"

// watermillRows are the envelopes that forwarder.Publisher writes.
const watermillRows = `
	INSERT INTO watermill_outbox (uuid, payload, metadata, transaction_id)
	SELECT id, json_build_object(
		'destination_topic', '` + topic + `', 'uuid', id,
		'payload', replace(encode(body, 'base64'), E'\n', ''),
		'metadata', json_build_object('` + sinks.HeaderKey + `', key)
	), '{}', pg_current_xact_id() FROM m`

func watermillDrain(w workload) contender {
	return contender{nameWatermill, func(ctx context.Context, t *trial) error {
		self, err := os.Executable()
		if err := errors.Join(err, t.copyDatabase(ctx, t.build.empty)); err != nil {
			return err
		}
		subscriber, closeSubscriber, err := watermillSubscriber(ctx, t.db.url())
		if err != nil {
			return err
		}
		err = subscriber.SubscribeInitialize("outbox")
		closeSubscriber()
		if err := errors.Join(err,
			t.db.load(ctx, watermillRows, t.expect(w).workload, rowsPerCommit),
			t.db.exec(ctx, "VACUUM ANALYZE watermill_outbox"),
		); err != nil {
			return err
		}
		// Before the database is dropped under it.
		t.onClose(t.workspace.Close)
		err = t.drain(ctx, w.count, func(context.Context) error {
			_, err := t.spawn("watermill", exec.Command(self, forwarderCommand, t.databaseURL(), t.broker.(*rabbitMQ).url(t.scenario.far)))
			return err
		})
		if err != nil {
			return err
		}
		return t.addCleaning(ctx, w.count, func(ctx context.Context) (float64, error) { return t.cleanByHand(ctx, "watermill_outbox") })
	}}
}

func watermillSubscriber(ctx context.Context, databaseURL string) (_ *wsql.Subscriber, closePool func(), err error) {
	connections, err := pgxpool.New(ctx, databaseURL)
	if err != nil {
		return nil, nil, err
	}
	subscriber, err := wsql.NewSubscriber(wsql.BeginnerFromPgx(connections), wsql.SubscriberConfig{
		SchemaAdapter:  wsql.DefaultPostgreSQLSchema{SubscribeBatchSize: 1000},
		OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval:   10 * time.Millisecond,
	}, watermill.NopLogger{})
	return subscriber, connections.Close, err
}

func runForwarder(ctx context.Context, databaseURL, brokerURL string) error {
	subscriber, closeSubscriber, err := watermillSubscriber(ctx, databaseURL)
	if err != nil {
		return err
	}
	defer closeSubscriber()
	config := wamqp.NewDurablePubSubConfig(brokerURL, nil)
	config.Exchange.GenerateName = wamqp.GenerateExchangeNameConstant(exchange)
	config.Exchange.Type = amqp.ExchangeTopic
	config.Publish = wamqp.PublishConfig{
		GenerateRoutingKey: func(topic string) string { return topic },
		ConfirmDelivery:    true,
		ChannelPoolSize:    1, // without a pool, each message opens a channel
	}
	config.Marshaler = wamqp.DefaultMarshaler{PostprocessPublishing: func(p amqp.Publishing) amqp.Publishing {
		p.MessageId, _ = p.Headers[wamqp.DefaultMessageUUIDHeaderKey].(string)
		return p
	}}
	logger := watermill.NewStdLogger(false, false)
	publisher, err := wamqp.NewPublisher(config, logger)
	if err != nil {
		return err
	}
	f, err := forwarder.NewForwarder(subscriber, publisher, logger, forwarder.Config{ForwarderTopic: "outbox"})
	if err != nil {
		return err
	}
	return f.Run(ctx)
}
