package kafka

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
)

func FuzzRecordsDecodeWithAnotherCodec(f *testing.F) {
	f.Add("key", true, []byte("body"), true, "name", "value", "order.created", uint16(0))
	f.Add("", true, []byte{}, true, "", "", "", uint16(63))
	f.Add("unused", false, []byte{}, false, "type", "writer", "column", uint16(64))
	f.Add(strings.Repeat("k", 64), true, make([]byte, 8192), true, "type", "\xff", "", uint16(8192))
	f.Fuzz(func(t *testing.T, key string, hasKey bool, body []byte, hasBody bool, name, value, kind string, place uint16) {
		m := sinks.Message{ID: "1", Key: key, HasKey: hasKey, Type: kind, Headers: []sinks.Header{{Name: name, Value: value}}}
		delta := int64(place) * -int64(len(body))
		want := kmsg.Record{TimestampDelta: int32(delta), TimestampDelta64: delta, OffsetDelta: int32(place), Headers: []kmsg.Header{{Key: "id", Value: []byte("1")}}}
		if hasKey {
			want.Key = []byte(key)
		}
		if hasBody {
			m.Body = append([]byte{}, body...)
			want.Value = m.Body
		}
		if kind != "" {
			want.Headers = append(want.Headers, kmsg.Header{Key: "type", Value: []byte(kind)})
		}
		if kind == "" || name != "type" {
			want.Headers = append(want.Headers, kmsg.Header{Key: name, Value: []byte(value)})
		}
		want.Length = int32(len(want.AppendTo(nil)) - 1) // a length of zero takes one byte

		r, err := recordOf(&m)
		require.NoError(t, err)
		wire := appendRecord(nil, &r, int(place), delta)
		require.Len(t, wire, recordBytes(&r, int(place), delta))
		var got kmsg.Record
		require.NoError(t, got.ReadFrom(wire))
		require.Equal(t, want, got)
	})
}
