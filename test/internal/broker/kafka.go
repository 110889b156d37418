package broker

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const partitions = 3

type kafka struct {
	server  *testenv.Kafka
	configs map[string]string
	next    map[string]*[partitions]int64 // by topic, the first unread offsets
}

// NewKafka gives each of its topics several partitions and the given configs.
func NewKafka(server *testenv.Kafka, topicConfigs map[string]string) Broker {
	return &kafka{server: server, configs: topicConfigs, next: map[string]*[partitions]int64{}}
}

func (k *kafka) Env() []string {
	return []string{"RELAY_SINK=kafka", "RELAY_KAFKA_BROKERS=" + strings.Join(k.server.Brokers(), ",")}
}

func (k *kafka) AddTopic(ctx context.Context, name string) error {
	k.next[name] = new([partitions]int64)
	return k.server.AddTopic(ctx, name, partitions, k.configs)
}

func (k *kafka) Read(ctx context.Context, each func(Message)) error {
	for topic, next := range k.next {
		if err := k.readTopic(ctx, topic, next, each); err != nil {
			return fmt.Errorf("read topic %s: %w", topic, err)
		}
	}
	return nil
}

func (k *kafka) readTopic(ctx context.Context, topic string, next *[partitions]int64, each func(Message)) error {
	from := map[int32]kgo.Offset{}
	for partition, offset := range next {
		from[int32(partition)] = kgo.NewOffset().At(offset)
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(k.server.Brokers()...), kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords(),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: from}))
	if err != nil {
		return err
	}
	defer client.Close()
	ends, err := kadm.NewClient(client).ListEndOffsets(ctx, topic)
	if err := errors.Join(err, ends.Error()); err != nil {
		return err
	}
	for partition, end := range ends[topic] {
		for next[partition] < end.Offset {
			fetches := client.PollFetches(ctx)
			if err := fetches.Err(); err != nil {
				return err
			}
			fetches.EachRecord(func(record *kgo.Record) {
				if next[record.Partition] = record.Offset + 1; !record.Attrs.IsControl() {
					each(kafkaMessage(record))
				}
			})
		}
	}
	return nil
}

func kafkaMessage(record *kgo.Record) Message {
	m := Message{Topic: record.Topic, Body: record.Value, Headers: map[string]string{}, Stream: record.Topic, Raw: record}
	for _, header := range record.Headers {
		m.Headers[header.Key] = string(header.Value)
	}
	m.ID, m.Type, m.ContentType = m.Headers["id"], m.Headers["type"], m.Headers["content-type"]
	if record.Key != nil {
		m.Key = new(string(record.Key))
	}
	return m
}

func (k *kafka) Close() {}
