package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// topic is the order service's topic. On RabbitMQ, a queue of that name keeps a
// copy of every message for the tally.
const topic = "orders"

// broker is a running broker that is ready for the topic.
type broker struct {
	env     []string                                    // points the relay and billing at it
	readAll func(context.Context) ([][]byte, error)     // every payload it holds, as a consumer gets them
	drained func(context.Context, string) (bool, error) // whether a consumer has acknowledged everything
	close   func()
	standIn bool
}

var brokers = map[string]func(context.Context) (*broker, error){"rabbitmq": startRabbitMQ, "kafka": startKafka}

func startRabbitMQ(ctx context.Context) (*broker, error) {
	server, err := testenv.StartRabbitMQ(ctx)
	if err != nil {
		return nil, err
	}
	channel, err := bindQueues(server.URL())
	if err != nil {
		server.Close()
		return nil, err
	}
	return &broker{
		env: []string{"RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL=" + server.URL(), "RABBITMQ_URL=" + server.URL(),
			"RELAY_SOURCE=rabbitmq", "RELAY_RABBITMQ_QUEUE=" + inboxName},
		readAll: func(ctx context.Context) ([][]byte, error) { return readQueue(ctx, channel) },
		drained: func(ctx context.Context, queue string) (bool, error) {
			if state, err := channel.QueueDeclarePassive(queue, true, false, false, false, nil); err != nil || state.Messages > 0 {
				return false, err
			}
			// That count is cheap, but leaves out the messages that the consumer holds.
			counts, err := server.Ctl(ctx, "list_queues", "--silent", "name", "messages")
			return slices.Contains(strings.Split(counts, "\n"), queue+"\t0"), err
		},
		close: server.Close,
	}, nil
}

func bindQueues(url string) (*amqp.Channel, error) {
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
	for _, queue := range []string{topic, naiveName, inboxName} {
		if _, err := channel.QueueDeclare(queue, true, false, false, false, nil); err != nil {
			return nil, err
		}
		if err := channel.QueueBind(queue, topic, "outbox", false, nil); err != nil {
			return nil, err
		}
	}
	return channel, nil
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
		env: []string{"RELAY_SINK=kafka", "RELAY_KAFKA_BROKERS=" + server.Addr(), "KAFKA_BROKERS=" + server.Addr(),
			"RELAY_SOURCE=kafka", "RELAY_KAFKA_TOPICS=" + topic},
		readAll: func(ctx context.Context) ([][]byte, error) { return readTopic(ctx, server.Addr()) },
		drained: func(ctx context.Context, group string) (bool, error) { return hasNoLag(ctx, server.Addr(), group) },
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

func hasNoLag(ctx context.Context, addr, group string) (bool, error) {
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(addr))
	if err != nil {
		return false, err
	}
	defer admin.Close()
	lags, err := admin.Lag(ctx, group)
	lag := lags[group].Lag
	return !lag.IsEmpty() && lag.Total() == 0, errors.Join(err, lags.Error())
}
