package outbox

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzAMessageIsRefusedOrEncodedUnchanged(f *testing.F) {
	f.Add("orders", "kunde-ü", "name", `"\`, []byte(`{"a":1}`))
	f.Add("t", "\xff", "", "\u2028<", []byte("\xff\x00"))
	f.Add("t", "", "\x00", "", []byte("é"))
	f.Fuzz(func(t *testing.T, topic, key, name, value string, payload []byte) {
		m := Message{Topic: topic, Key: key, Headers: map[string]string{name: value}, Payload: payload}
		if m.checkText() != nil {
			return
		}
		encoded, count, err := encodeChunk([]Message{m, m})
		require.NoError(t, err)
		var rows []row
		require.NoError(t, json.Unmarshal(encoded, &rows))
		require.Len(t, rows, count)
		got := rows[count-1]
		require.Equal(t, m, Message{Topic: got.Topic, Key: got.Key, Headers: got.Headers, Payload: got.Payload})
		for _, b := range payload {
			require.False(t, got.IsText && (b == 0 || got.IsASCII && b > 127), "the database would refuse this as text")
		}
	})
}
