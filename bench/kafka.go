package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const partitions = 8

type kafka struct {
	server  *testenv.Kafka
	farAddr string
	topic   string
	admin   *kadm.Client
	start   kadm.ListedOffsets // where the trial's messages begin
}

func (b *bench) startKafka(ctx context.Context) (broker, error) {
	// Clients go where the broker sends them, so the delay needs a listener of its own.
	port, err := testenv.FreePort()
	if err != nil {
		return nil, err
	}
	k, behindDelay := &kafka{topic: topic}, fmt.Sprint("127.0.0.1:", port)
	if k.farAddr, err = b.delay(behindDelay); err != nil {
		return nil, err
	}
	k.server, err = testenv.StartKafka(ctx, "listeners=FAR://"+behindDelay,
		"advertised.listeners=FAR://"+k.farAddr, "listener.security.protocol.map=FAR:PLAINTEXT")
	if err != nil {
		return nil, err
	}
	b.onClose(k.server.Close)
	if k.server.StandIn() {
		return nil, errors.New("the benchmark needs Apache Kafka, which could not be installed")
	}
	if k.admin, err = kadm.NewOptClient(kgo.SeedBrokers(k.server.Addr())); err != nil {
		return nil, err
	}
	b.onClose(k.admin.Close)
	return k, errors.Join(k.server.AddTopic(ctx, topic, partitions, nil), k.server.AddTopic(ctx, asideTopic, partitions, nil))
}

func (k *kafka) aside(ctx context.Context) (broker, error) {
	other := *k
	other.topic = asideTopic
	return &other, other.empty(ctx)
}

func (k *kafka) addr(far bool) string {
	if far {
		return k.farAddr
	}
	return k.server.Addr()
}

func (k *kafka) version() string {
	return "Kafka " + strings.TrimPrefix(filepath.Base(filepath.Dir(k.server.ClassPath())), "kafka-")
}

func (k *kafka) relaySettings(far bool) []string {
	return []string{"RELAY_KAFKA_BROKERS=" + k.addr(far)}
}

func (k *kafka) ends(ctx context.Context) (kadm.ListedOffsets, error) {
	ends, err := k.admin.ListEndOffsets(ctx, k.topic)
	return ends, errors.Join(err, ends.Error())
}

// empty only moves the start: Debezium outlives a trial, and its topic must too.
func (k *kafka) empty(ctx context.Context) (err error) {
	k.start, err = k.ends(ctx)
	return err
}

func (k *kafka) count(ctx context.Context) (count int, err error) {
	ends, err := k.ends(ctx)
	for partition, end := range ends[k.topic] {
		count += int(end.Offset - k.start[k.topic][partition].Offset)
	}
	return count, err
}

func (k *kafka) consume(ctx context.Context, far bool, l *ledger) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(k.addr(far)), kgo.ConsumePartitions(k.start.KOffsets()), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		for record := range fetches.RecordsAll() {
			var id string
			for _, h := range record.Headers {
				if h.Key == sinks.HeaderID {
					id = string(h.Value)
				}
			}
			l.record(id, string(record.Key), record.Value)
		}
	}
}

type kafkaPublisher struct {
	client   *kgo.Client
	promises *kgo.FirstErrPromise
}

// dial is idempotent with acks=all, and like the relay does not compress. With no
// linger it sends at once, and still batches behind the requests in flight.
func (k *kafka) dial(ctx context.Context, far bool) (publisher, error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(k.addr(far)), kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.MaxBufferedRecords(50_000), kgo.RecordDeliveryTimeout(time.Minute))
	if err != nil {
		return nil, err
	}
	_, _, err = client.ProducerID(ctx)
	return &kafkaPublisher{client, kgo.AbortingFirstErrPromise(client)}, err
}

func (p *kafkaPublisher) prepare(w workload, numbers []int, _ int) func(context.Context) error {
	records := make([]kgo.Record, len(numbers))
	for i, n := range numbers {
		headers := []kgo.RecordHeader{{Key: sinks.HeaderID, Value: []byte(idOf(n))}}
		for _, h := range w.headers(n) {
			headers = append(headers, kgo.RecordHeader{Key: h.Name, Value: []byte(h.Value)})
		}
		records[i] = kgo.Record{Topic: topic, Key: []byte(w.key(n)), Value: w.body(n), Headers: headers}
	}
	return func(ctx context.Context) error {
		// A record fails when its context ends, and these outlive the call.
		ctx = context.WithoutCancel(ctx)
		for i := range records {
			p.client.Produce(ctx, &records[i], p.promises.Promise())
		}
		return nil
	}
}

func (p *kafkaPublisher) flush(context.Context) error { return p.promises.Err() }

func (p *kafkaPublisher) close() { p.client.Close() }
