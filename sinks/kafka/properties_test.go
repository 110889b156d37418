package kafka_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/kafka"
)

func setProperties(t *testing.T, m *sinks.Message, object string) {
	require.NoError(t, json.Unmarshal([]byte(object), &m.Properties))
}

func TestPropertiesPlaceAndStampRecords(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 7, map[string]string{"retention.ms": "-1"})
	objects := []string{
		`{"partition": 6, "timestamp": 1577836800123, "priority": "RabbitMQ's"}`,
		`{"partition": 6.0, "timestamp": 0, "key_base64": "AP\n8="}`,
		`{"partition": "6", "key_base64": ""}`,
		`{"timestamp": "2020-01-01T01:00:00.123456+01:00", "key_base64": "a2V5LTY"}`,
		`{"timestamp": "2020-01-01 05:30:00.123+05:30", "key_base64": " a2V5LTY= "}`,
		`{"timestamp": "2020-01-01 00:00:00.123+00"}`,
		`{"timestamp": 1577836800123.456}`,
	}
	batch := messages(topic, len(objects), len(objects))
	for i, object := range objects {
		setProperties(t, &batch[i], object)
	}
	batch[4].HasKey = false
	before := time.Now().Truncate(time.Millisecond)
	requireAll(t, sinks.Confirmed, "", publish(t, newSink(t, kafka.Config{}), batch))

	byID := map[string]*kgo.Record{}
	for _, r := range stored(t, broker.Brokers(), topic) {
		byID[decode(r).ID] = r
	}
	got := func(i int) *kgo.Record { return byID[batch[i].ID] }
	for i, key := range []string{"key-0", "\x00\xff", ""} {
		assert.Equal(t, []any{int32(6), []byte(key)}, []any{got(i).Partition, got(i).Key})
	}
	for _, i := range []int{3, 4} {
		assert.Equal(t, []any{got(6).Partition, got(6).Key}, []any{got(i).Partition, got(i).Key}, "a binary key is hashed like any other")
	}
	for _, i := range []int{0, 3, 4, 5, 6} {
		assert.EqualValues(t, 1577836800123, got(i).Timestamp.UnixMilli(), objects[i])
	}
	assert.Zero(t, got(1).Timestamp.UnixMilli())
	assert.WithinRange(t, got(2).Timestamp, before, time.Now())
}

func TestABadPropertyIsNamedAndHoldsOnlyItsKey(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic := broker.CreateTopic(t, 1, map[string]string{"message.timestamp.after.max.ms": "3600000"})
	sink := newSink(t, kafka.Config{})
	var arrived []sinks.Message
	for name, values := range map[string][]string{
		"partition":  {`1`, `-1`, `0.5`, `4294967296`, `"first"`, `[0]`},
		"timestamp":  {`-1`, `"2020-01-01T00:00:00"`, `"1969-12-31T00:00:00Z"`, `1577836800123456`, `true`, fmt.Sprint(time.Now().Add(48 * time.Hour).UnixMilli())},
		"key_base64": {`"not base64"`, `"A"`, `1234`, `{}`},
	} {
		for _, value := range values {
			batch := messages(topic, 4, 2)
			setProperties(t, &batch[1], `{"`+name+`": `+value+`}`)
			if name != "timestamp" {
				batch[3].Properties = batch[1].Properties // as a Pipeliner is promised
			}
			results := publish(t, sink, batch)
			requireAll(t, sinks.Invalid, "the property "+name, results[1:2])
			arrived = append(arrived, batch[0], batch[2])
		}
	}
	requireStored(t, topic, arrived)
}

func TestAPartitionThatWasJustAddedIsFound(t *testing.T) {
	t.Parallel()
	needBroker(t)
	topic, sink := broker.CreateTopic(t, 1, nil), newSink(t, kafka.Config{})
	requireAll(t, sinks.Confirmed, "", publish(t, sink, messages(topic, 1, 1)))
	cluster := admin(t)
	_, err := cluster.UpdatePartitions(t.Context(), 2, topic)
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		ends, err := admin(t).ListEndOffsets(t.Context(), topic)
		return err == nil && ends.Error() == nil && len(ends[topic]) == 2
	}, deadline, 20*time.Millisecond)

	batch := messages(topic, 1, 1)
	setProperties(t, &batch[0], `{"partition": 1}`)
	requireAll(t, sinks.Confirmed, "", publish(t, sink, batch))
}
