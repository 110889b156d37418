package engine

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzWriterHeaders(f *testing.F) {
	for _, seed := range []string{
		`{}`, `null`, `[]`, `{"a": "b"`, `{"": ""}`, `{"a": "\"\\\u00e9\ud83e\uddfe", "b": "null", "c": null}`,
		`{"n": 12345678901234567890, "f": 1.10, "t": true, "o": {"k": [1, null]}}`, `{"id": "x", "ID": "y", "Outbox-Seq": "1", "outbox": "z"}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		headers, err := writerHeaders(raw)
		decode := func(text string, into any) error {
			decoder := json.NewDecoder(strings.NewReader(text))
			decoder.UseNumber()
			return decoder.Decode(into)
		}
		var want map[string]any
		if !json.Valid(raw) || decode(string(raw), &want) != nil {
			require.True(t, err != nil || raw == nil)
			return
		}
		require.NoError(t, err)
		for i, h := range headers {
			require.True(t, i == 0 || headers[i-1].Name < h.Name, "every copy must list them in one order")
			require.False(t, strings.HasPrefix(strings.ToLower(h.Name), "outbox-"), h.Name)
			var got any = h.Value
			if _, isText := want[h.Name].(string); !isText {
				require.NoError(t, decode(h.Value, &got))
			}
			require.NotNil(t, got)
			require.Equal(t, want[h.Name], got)
			delete(want, h.Name)
		}
		for name, value := range want {
			require.True(t, value == nil || strings.HasPrefix(strings.ToLower(name), "outbox-"), "%q was dropped", name)
		}
	})
}
