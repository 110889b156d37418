package inbox

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Any producer can put anything into a delivery.
func FuzzADeliveryGivesAStorableIDOrAnError(f *testing.F) {
	f.Add("1", "2026-01-02T03:04:05.000000Z", []byte(`{"b":1,"a":2}`))
	f.Add(" ", hexDigest(nil), []byte{})
	f.Add("", "yesterday", []byte(`{"a":1e999,"a":"\ud800"}`))
	f.Add("\x00\xff", "\n", []byte(strings.Repeat("[", 20_000)))
	f.Fuzz(func(t *testing.T, id, header string, body []byte) {
		m := Message{ID: id, Body: body, Headers: map[string]string{sinks.HeaderCreatedAt: header, sinks.HeaderSHA256: header}}
		for _, identity := range []Identity{RequireID, BodyDigest, JSONDigest} {
			if got, err := identity.Of(m); err == nil {
				require.True(t, strings.TrimSpace(got) != "" && len(got) <= maxIDBytes && utf8.ValidString(got) && !strings.Contains(got, "\x00"), "%q", got)
				require.True(t, got == id || strings.TrimSpace(id) == "", "an id was replaced")
			}
		}
		_, timeErr := m.Time()
		digestErr := m.Verify()
		require.True(t, timeErr != nil || digestErr != nil, "no text is both a time and a digest")
		for _, err := range []error{timeErr, digestErr} {
			if err != nil {
				require.Less(t, len(err.Error()), 1000)
				require.NotContains(t, err.Error(), "\n")
			}
		}
	})
}
