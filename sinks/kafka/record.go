package kafka

import (
	"encoding/binary"
	"hash/crc32"
	"iter"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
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

// measure returns the length of the record at the given place in a batch, less
// the length prefix itself, and its number of headers.
func measure(m *sinks.Message, place int) (length, headerCount int) {
	keyLength := 0
	if m.HasKey {
		keyLength = len(m.Key)
	}
	length = 2 + varintBytes(place) + prefixedBytes(keyLength) + prefixedBytes(len(m.Body))
	for name, value := range headers(m) {
		length += prefixedBytes(len(name)) + prefixedBytes(len(value))
		headerCount++
	}
	return length + varintBytes(headerCount), headerCount
}

func recordBytes(m *sinks.Message, place int) int {
	length, _ := measure(m, place)
	return prefixedBytes(length)
}

// appendRecord writes straight from the message: kmsg.Record would need a copy
// of each key and header value.
func appendRecord(dst []byte, m *sinks.Message, place int) []byte {
	length, headerCount := measure(m, place)
	dst = binary.AppendVarint(dst, int64(length))
	dst = append(dst, 0, 0) // no attributes, and the batch's timestamp
	dst = binary.AppendVarint(dst, int64(place))
	dst = appendField(dst, m.Key, m.HasKey)
	dst = appendField(dst, m.Body, m.Body != nil)
	dst = binary.AppendVarint(dst, int64(headerCount))
	for name, value := range headers(m) {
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

// sealBatch writes the header, stamped with the present time, into the room
// that wire has before its records.
func sealBatch(wire []byte, b kmsg.RecordBatch) {
	b.Magic = 2
	b.PartitionLeaderEpoch = -1
	b.Length = int32(len(wire) - batchLengthEnd)
	b.LastOffsetDelta = b.NumRecords - 1
	b.FirstTimestamp = time.Now().UnixMilli()
	b.MaxTimestamp = b.FirstTimestamp
	b.AppendTo(wire[:0])
	binary.BigEndian.PutUint32(wire[batchChecksumAt:], crc32.Checksum(wire[batchChecksumEnd:], castagnoli))
}
