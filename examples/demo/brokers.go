package main

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// topic is the order service's topic, and the name of its queue on RabbitMQ.
const topic = "orders"

// broker is a running broker that is ready for the topic.
type broker struct {
	env     []string                                // points the relay at it
	readAll func(context.Context) ([][]byte, error) // every payload it holds, as a consumer gets them
	close   func()
	standIn bool
}

var brokers = map[string]func(context.Context) (*broker, error){"rabbitmq": startRabbitMQ, "kafka": startKafka}

func startRabbitMQ(ctx context.Context) (*broker, error) {
	server, err := testenv.StartRabbitMQ(ctx)
	if err != nil {
		return nil, err
	}
	channel, err := bindQueue(server.URL())
	if err != nil {
		server.Close()
		return nil, err
	}
	return &broker{
		env:     []string{"RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL=" + server.URL()},
		readAll: func(ctx context.Context) ([][]byte, error) { return readQueue(ctx, channel) },
		close:   server.Close,
	}, nil
}

func bindQueue(url string) (*amqp.Channel, error) {
	conn, err := amqp.Dial(url)
	if err != nil {
		return nil, err
	}
	channel, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	if err := channel.ExchangeDeclare("outbox", "topic", true, false, false, false, nil); err != nil {
		return nil, err
	}
	if _, err := channel.QueueDeclare(topic, true, false, false, false, nil); err != nil {
		return nil, err
	}
	return channel, channel.QueueBind(topic, topic, "outbox", false, nil)
}

func readQueue(ctx context.Context, channel *amqp.Channel) ([][]byte, error) {
	var payloads [][]byte
	for ctx.Err() == nil {
		delivery, found, err := channel.Get(topic, true)
		if err != nil || !found {
			return payloads, err
		}
		payloads = append(payloads, delivery.Body)
	}
	return nil, ctx.Err()
}

func startKafka(ctx context.Context) (*broker, error) {
	server, err := testenv.StartKafka(ctx)
	if err != nil {
		return nil, err
	}
	if err := server.AddTopic(ctx, topic, 6, nil); err != nil {
		server.Close()
		return nil, err
	}
	return &broker{
		env:     []string{"RELAY_SINK=kafka", "RELAY_KAFKA_BROKERS=" + server.Addr()},
		readAll: func(ctx context.Context) ([][]byte, error) { return readTopic(ctx, server.Addr()) },
		close:   server.Close,
		standIn: server.StandIn(),
	}, nil
}

func readTopic(ctx context.Context, addr string) ([][]byte, error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(addr), kgo.ConsumeTopics(topic))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	ends, err := kadm.NewClient(client).ListEndOffsets(ctx, topic)
	if err := errors.Join(err, ends.Error()); err != nil {
		return nil, fmt.Errorf("find the end of the topic: %w", err)
	}
	total := 0
	ends.Each(func(end kadm.ListedOffset) { total += int(end.Offset) })

	var payloads [][]byte
	for len(payloads) < total {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, err
		}
		fetches.EachRecord(func(record *kgo.Record) { payloads = append(payloads, record.Value) })
	}
	return payloads, nil
}
