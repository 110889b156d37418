package main

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheDemoPassesOnlyWhenTheGuaranteesHeld(t *testing.T) {
	a1, a2, b1, b2 := change{1, 1}, change{1, 2}, change{2, 1}, change{2, 2}
	for name, test := range map[string]struct {
		arrivals []change
		want     tally
		passed   bool
	}{
		"orders interleave":   {[]change{a1, b1, a2}, tally{arrived: 3}, true},
		"a late copy":         {[]change{a1, a2, a1, b1}, tally{arrived: 3, duplicated: 1}, true},
		"a copy hides a loss": {[]change{a1, a1, a2}, tally{arrived: 2, duplicated: 1, lost: 1}, false},
		"a swap":              {[]change{a2, a1, b1}, tally{arrived: 3, reordered: 1}, false},
		"a rolled-back one":   {[]change{a1, a2, b1, b2}, tally{arrived: 3, uncommitted: 1}, false},
	} {
		t.Run(name, func(t *testing.T) {
			var payloads [][]byte
			for _, arrival := range test.arrivals {
				payload, err := json.Marshal(arrival)
				require.NoError(t, err)
				payloads = append(payloads, payload)
			}
			got, err := count([]change{a1, a2, b1}, payloads)
			require.NoError(t, err)
			test.want.committed = 3
			assert.Equal(t, test.want, got)
			assert.Equal(t, test.passed, got.passed())
		})
	}
}
