package rules

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"
)

// Brokers keep receipts across an upgrade.
func TestAReceiptKeepsItsFormat(t *testing.T) {
	const stored = "6f727201" + "0000000000000007" + "00000001" +
		"ab000000000000000000000000000000" + "0000000000000002" + "0000000000000003" + "00000004"
	receipt := Receipt{7, []ReceiptRow{{ID: [16]byte{0xab}, Seq: 2, CreatedMicros: 3, Replays: 4}}}
	require.Equal(t, stored, hex.EncodeToString(receipt.Encode()))
	require.Equal(t, Takeover{Receipt: receipt}, Reconcile(receipt.Encode(), 6))
}

func TestOnlyANewerReceiptMarksRows(t *testing.T) {
	seventh := Receipt{7, make([]ReceiptRow, 2)}.Encode()
	for name, c := range map[string]struct {
		last           []byte
		marked, number int64
		rows           int
		missing        bool
		gap            string
	}{
		"a new outbox":           {nil, 0, 1, 0, true, ""},
		"under an old name":      {seventh, 0, 7, 2, false, ""},
		"all is marked":          {seventh, 7, 7, 0, false, ""},
		"the last is unmarked":   {seventh, 6, 7, 2, false, ""},
		"the database went back": {seventh, 5, 7, 2, false, "failover"},
		"the broker went back":   {seventh, 8, 8, 0, true, "has lost records"},
		"no receipt":             {nil, 1, 1, 0, true, "no record"},
		"cut short":              {seventh[:len(seventh)-1], 6, 6, 0, true, "unreadable"},
		"empty":                  {[]byte{}, 6, 6, 0, true, "unreadable"},
	} {
		t.Run(name, func(t *testing.T) {
			plan := Reconcile(c.last, c.marked)
			require.Equal(t, []any{c.number, c.rows, c.missing}, []any{plan.Number, len(plan.Rows), plan.Missing})
			if c.gap == "" {
				require.NoError(t, plan.Gap)
			} else {
				require.ErrorContains(t, plan.Gap, c.gap)
			}
		})
	}
}
