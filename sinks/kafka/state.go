package kafka

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	defaultStateTopic = "outbox-relay-state"
	// statePartition takes every receipt, so that adding partitions hides none.
	statePartition = 0

	settingCleanup = "cleanup.policy"
)

// stateSettings keep the part that is not yet compacted small, since a takeover may read it all.
var stateSettings = map[string]string{
	settingCleanup: "compact", "segment.bytes": strconv.Itoa(8 << 20), "max.message.bytes": strconv.Itoa(defaultMaxBytes),
}

func stateTopicCommand(name string) string {
	return fmt.Sprintf("`kafka-topics.sh --create --topic %s --partitions 1 --config cleanup.policy=compact --config segment.bytes=%s`",
		name, stateSettings["segment.bytes"])
}

// ensureStateTopic never has the broker create it by itself, which would leave it uncompacted.
func (t *transactor) ensureStateTopic(ctx context.Context) error {
	name := t.sink.stateTopic
	for created := false; ; created = true {
		meta, err := fetchMetadata(ctx, t.client, []string{name}, func(req *kmsg.MetadataRequest) { req.AllowAutoTopicCreation = false })
		if err != nil {
			return err
		}
		if len(meta.Topics) != 1 {
			return fmt.Errorf("the cluster's answer left out the state topic %q", name)
		}
		problem := newTopic(name, meta.Topics[0]).problem.Err
		if problem == nil {
			return nil
		}
		if !created && errors.Is(problem, kerr.UnknownTopicOrPartition) {
			if err := t.createStateTopic(ctx); err != nil {
				return fmt.Errorf("the state topic is missing, and the relay cannot create it: %w; create it with %s", err, stateTopicCommand(name))
			}
		}
		if !kerr.IsRetriable(problem) || wait.For(ctx, retryPause/4) != nil {
			return fmt.Errorf("the state %w", problem)
		}
	}
}

// createStateTopic falls back on compaction alone, since managed clusters refuse some settings.
func (t *transactor) createStateTopic(ctx context.Context) error {
	err := t.createTopic(ctx, stateSettings)
	if isAny(err, kerr.PolicyViolation, kerr.InvalidConfig) {
		err = t.createTopic(ctx, map[string]string{settingCleanup: "compact"})
	}
	if errors.Is(err, kerr.TopicAlreadyExists) {
		return nil
	}
	return err
}

func (t *transactor) createTopic(ctx context.Context, settings map[string]string) error {
	const brokersDefault = -1
	topic := kmsg.CreateTopicsRequestTopic{Topic: t.sink.stateTopic, NumPartitions: 1, ReplicationFactor: brokersDefault}
	for name, value := range settings {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: &value})
	}
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Topics, req.TimeoutMillis = append(req.Topics, topic), int32(askTimeout.Milliseconds())
	resp, err := req.RequestWith(ctx, t.client)
	if err != nil {
		return err
	}
	for _, answer := range resp.Topics {
		err = explain(errorFor(answer.ErrorCode), answer.ErrorMessage)
	}
	return err
}

// findEnd writes a record, which it aborts, and returns its offset. Asking for the
// end instead could reach a deposed leader that has not seen the last receipt.
func (t *transactor) findEnd(ctx context.Context) (int64, error) {
	offset, err := t.beginWith(ctx, t.sink.stateRecord("takeover", []byte{}))
	if err != nil {
		return 0, err
	}
	return offset, t.abort(ctx)
}

// Record implements transactional.Producer.
func (t *transactor) Record(ctx context.Context, receipt []byte) error {
	defer t.use(ctx)()
	_, err := t.beginWith(ctx, t.sink.stateRecord(t.name, receipt))
	if err == nil {
		err = t.client.EndTransaction(ctx, kgo.TryCommit)
	}
	if err != nil {
		t.fail(ctx)
		return fmt.Errorf("write to the state topic %q: %w", t.sink.stateTopic, err)
	}
	return nil
}

func (s *Sink) stateRecord(key string, value []byte) *kgo.Record {
	return &kgo.Record{Topic: s.stateTopic, Partition: statePartition, Key: []byte(key), Value: value}
}

func (t *transactor) beginWith(ctx context.Context, r *kgo.Record) (offset int64, err error) {
	if err := t.client.BeginTransaction(); err != nil {
		return 0, err
	}
	written := make(chan error, 1)
	t.client.Produce(ctx, r, func(_ *kgo.Record, err error) { written <- err })
	if err := t.client.Flush(ctx); err != nil {
		return 0, err
	}
	err = <-written
	return r.Offset, err
}

// lastReceipt returns the last value that was committed under the key before the end.
// It is usually close to the end, unless its outbox has long been quiet among busy ones.
func (s *Sink) lastReceipt(ctx context.Context, key string, end int64) ([]byte, error) {
	for back := int64(64); ; back *= 64 {
		receipt, found, err := s.scanState(ctx, []byte(key), max(0, end-back), end)
		if found || err != nil || back >= end {
			return receipt, err
		}
	}
}

// scanState reads uncommitted records and judges them by their markers. With
// read_committed, another outbox's open transaction would hide what follows it.
func (s *Sink) scanState(ctx context.Context, key []byte, from, end int64) (receipt []byte, found bool, err error) {
	reader, err := kgo.NewClient(append(s.patientOptions(),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{s.stateTopic: {statePartition: kgo.NewOffset().At(from)}}),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()), kgo.FetchIsolationLevel(kgo.ReadUncommitted()),
		kgo.KeepControlRecords(), kgo.DisableFetchSessions(), kgo.FetchMaxWait(retryPause))...)
	if err != nil {
		return nil, false, err
	}
	defer reader.Close()
	s.seeds.update(reader)
	var open *kgo.Record // the key's record whose transaction has yet to end
	for {
		fetches := reader.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, false, err
		}
		for r := range fetches.RecordsAll() {
			switch {
			case r.Offset >= end:
				return receipt, found, nil
			case r.Attrs.IsControl() && open != nil && r.ProducerID == open.ProducerID:
				if commits(r) {
					receipt, found = open.Value, true
				}
				open = nil
			case r.Attrs.IsControl() || !bytes.Equal(r.Key, key):
			case r.Attrs.IsTransactional():
				open = r
			default: // written by hand
				receipt, found = r.Value, true
			}
		}
	}
}

// commits reads a marker's key: https://kafka.apache.org/documentation/#controlbatch
func commits(marker *kgo.Record) bool {
	return len(marker.Key) >= 4 && binary.BigEndian.Uint16(marker.Key[2:]) == uint16(kmsg.ControlRecordKeyTypeCommit)
}
