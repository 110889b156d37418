package receiver

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

const dialTimeout = 10 * time.Second

// InspectQueue describes a RabbitMQ queue, as the first node that answers sees it. It reads no message.
func InspectQueue(ctx context.Context, urls []string, tlsConfig *tls.Config, name string) (string, error) {
	var failures error
	for _, url := range urls {
		conn, err := amqp.DialConfig(url, amqp.Config{TLSClientConfig: tlsConfig.Clone(), Dial: amqp.DefaultDial(dialTimeout)})
		if err == nil {
			return describeQueue(ctx, conn, name)
		}
		failures = errors.Join(failures, err)
	}
	return "", failures
}

func describeQueue(ctx context.Context, conn *amqp.Connection, name string) (string, error) {
	hangUp := func() { _ = conn.CloseDeadline(time.Now().Add(time.Second)) }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	channel, err := conn.Channel()
	if err != nil {
		return "", err
	}
	queue, err := channel.QueueDeclarePassive(name, false, false, false, false, nil)
	return fmt.Sprintf("the queue %q has %d messages ready and %d consumers", name, queue.Messages, queue.Consumers), err
}

// InspectTopics describes Kafka topics. It joins no group.
func InspectTopics(ctx context.Context, brokers []string, options []kgo.Opt, topics []string) (string, error) {
	admin, err := kadm.NewOptClient(append(options, kgo.SeedBrokers(brokers...))...)
	if err != nil {
		return "", err
	}
	defer admin.Close()
	found, err := admin.ListTopics(ctx, topics...)
	partitions := 0
	for _, topic := range found.Sorted() {
		if partitions += len(topic.Partitions); topic.Err != nil {
			err = errors.Join(err, fmt.Errorf("the topic %q: %w", topic.Topic, topic.Err))
		}
	}
	return fmt.Sprintf("every topic exists, with %d partitions in all", partitions), err
}
