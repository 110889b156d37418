package kafka

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"iter"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/property"
)

const (
	headerType        = "type"
	headerContentType = "content-type"
)

// Offsets in a record batch: https://kafka.apache.org/documentation/#recordbatch
const (
	batchLengthEnd   = 12
	batchChecksumAt  = 17
	batchChecksumEnd = 21
	batchHeaderBytes = 61
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// unset stands for a partition or a timestamp that the row leaves to the sink.
const unset = -1

// record is a message with its properties applied. The message's own Key still
// says which records must stay in order.
type record struct {
	*sinks.Message
	key       string // as sent
	hasKey    bool
	partition int32
	timestamp int64 // in milliseconds
}

// recordOf fails for a message that is Invalid.
func recordOf(m *sinks.Message) (record, error) {
	r := record{Message: m, key: m.Key, hasKey: m.HasKey, partition: unset, timestamp: unset}
	if len(m.Properties) == 0 {
		return r, nil
	}
	properties := property.Reader{Values: m.Properties}
	if key, given := properties.Base64("key_base64"); given {
		r.key, r.hasKey = string(key), true
	}
	if partition, given := properties.Whole("partition", math.MaxInt32); given {
		r.partition = int32(partition)
	}
	if at := properties.Time("timestamp"); !at.IsZero() {
		r.timestamp = at.UnixMilli()
	}
	return r, properties.Err
}

// checkPartition fails for a record that is Invalid, provided that the count is fresh.
func (r *record) checkPartition(count int) error {
	if int(r.partition) < count {
		return nil
	}
	return fmt.Errorf("the property partition is %d, and topic %q has only partitions 0 to %d", r.partition, r.Topic, count-1)
}

// millis is the record's timestamp if it is sent now.
func (r *record) millis(now time.Time) int64 {
	if r.timestamp == unset {
		return now.UnixMilli()
	}
	return r.timestamp
}

// headers yields the record's headers. The row's own columns replace a
// writer's header of the same name.
func headers(m *sinks.Message) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		if !yield(sinks.HeaderID, m.ID) ||
			m.Type != "" && !yield(headerType, m.Type) ||
			m.ContentType != "" && !yield(headerContentType, m.ContentType) {
			return
		}
		for _, h := range m.Headers {
			replaced := h.Name == sinks.HeaderID || h.Name == headerType && m.Type != "" || h.Name == headerContentType && m.ContentType != ""
			if !replaced && !yield(h.Name, h.Value) {
				return
			}
		}
	}
}

// forClient is the record for franz-go's producer.
func (r *record) forClient(partition int32) *kgo.Record {
	size, count := len(r.key), 0
	for _, value := range headers(r.Message) {
		size, count = size+len(value), count+1
	}
	room := make([]byte, 0, size) // one allocation for the key and all values
	take := func(text string) []byte {
		room = append(room, text...)
		return room[len(room)-len(text):]
	}
	out := &kgo.Record{Topic: r.Topic, Partition: partition, Value: r.Body, Headers: make([]kgo.RecordHeader, 0, count)}
	if r.hasKey {
		out.Key = take(r.key)
	}
	if r.timestamp != unset {
		out.Timestamp = time.UnixMilli(r.timestamp)
	}
	for name, value := range headers(r.Message) {
		out.Headers = append(out.Headers, kgo.RecordHeader{Key: name, Value: take(value)})
	}
	return out
}

// measure returns the length of the record at the given place in a batch, less
// the length prefix itself, and its number of headers. Its timestamp is delta
// milliseconds after that of the batch's first record.
func measure(r *record, place int, delta int64) (length, headerCount int) {
	keyLength := 0
	if r.hasKey {
		keyLength = len(r.key)
	}
	length = 1 + kbin.VarlongLen(delta) + varintBytes(place) + prefixedBytes(keyLength) + prefixedBytes(len(r.Body))
	for name, value := range headers(r.Message) {
		length += prefixedBytes(len(name)) + prefixedBytes(len(value))
		headerCount++
	}
	return length + varintBytes(headerCount), headerCount
}

func recordBytes(r *record, place int, delta int64) int {
	length, _ := measure(r, place, delta)
	return prefixedBytes(length)
}

// appendRecord writes straight from the message: kmsg.Record would need a copy
// of each key and header value.
func appendRecord(dst []byte, r *record, place int, delta int64) []byte {
	length, headerCount := measure(r, place, delta)
	dst = binary.AppendVarint(dst, int64(length))
	dst = append(dst, 0) // no attributes
	dst = binary.AppendVarint(dst, delta)
	dst = binary.AppendVarint(dst, int64(place))
	dst = appendField(dst, r.key, r.hasKey)
	dst = appendField(dst, r.Body, r.Body != nil)
	dst = binary.AppendVarint(dst, int64(headerCount))
	for name, value := range headers(r.Message) {
		dst = appendField(appendField(dst, name, true), value, true)
	}
	return dst
}

func appendField[T string | []byte](dst []byte, field T, present bool) []byte {
	if !present {
		return binary.AppendVarint(dst, -1)
	}
	return append(binary.AppendVarint(dst, int64(len(field))), field...)
}

func prefixedBytes(length int) int { return varintBytes(length) + length }
func varintBytes(n int) int        { return kbin.VarlongLen(int64(n)) }

// sealBatch writes the header into the room that wire has before its records.
func sealBatch(wire []byte, b kmsg.RecordBatch) {
	b.Magic = 2
	b.PartitionLeaderEpoch = -1
	b.Length = int32(len(wire) - batchLengthEnd)
	b.LastOffsetDelta = b.NumRecords - 1
	b.AppendTo(wire[:0])
	binary.BigEndian.PutUint32(wire[batchChecksumAt:], crc32.Checksum(wire[batchChecksumEnd:], castagnoli))
}
