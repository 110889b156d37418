package adopt

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzPlacedHeadersAreDistinctAndNotTheRelays(f *testing.F) {
	for _, seed := range []string{"type:header:eventType, tenant", `"a""b":HEADER:"c"`, "a,b:header:a", `x:header:"id"`, "x:header:Outbox-Seq", ":::,"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, placement string) {
		connector, err := json.Marshal(map[string]string{
			"transforms": "outbox", "transforms.outbox.type": routerClass,
			"transforms.outbox.table.fields.additional.placement": placement,
		})
		require.NoError(t, err)
		router, _, err := ReadConnector(bytes.NewReader(connector))
		if err != nil {
			return
		}
		headers, err := router.headers()
		if err != nil {
			return
		}
		taken := []string{"", "id"}
		for _, h := range headers {
			require.NotContains(t, taken, h.name)
			require.False(t, strings.HasPrefix(strings.ToLower(h.name), "outbox-"), h.name)
			taken = append(taken, h.name)
		}
	})
}
