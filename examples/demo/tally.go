package main

import (
	"encoding/json"
	"fmt"
)

// change names one step in the life of one order.
type change struct {
	Order   int64 `json:"id"`
	Version int   `json:"version"`
}

type tally struct {
	committed, arrived, duplicated int
	lost, reordered, uncommitted   int
}

// count compares the committed changes with the payloads, given in order of arrival.
func count(committed []change, payloads [][]byte) (tally, error) {
	t := tally{committed: len(committed)}
	copies := map[change]int{}
	for _, c := range committed {
		copies[c] = 0
	}
	newest := map[int64]int{}
	for _, payload := range payloads {
		var c change
		if err := json.Unmarshal(payload, &c); err != nil {
			return tally{}, fmt.Errorf("read the payload %q: %w", payload, err)
		}
		earlier, wasCommitted := copies[c]
		switch {
		case !wasCommitted:
			t.uncommitted++
			continue
		case earlier > 0:
			t.duplicated++
		case c.Version < newest[c.Order]:
			t.arrived++
			t.reordered++
		default:
			t.arrived++
			newest[c.Order] = c.Version
		}
		copies[c]++
	}
	t.lost = t.committed - t.arrived
	return t, nil
}

// passed allows duplicates: delivery is at least once.
func (t tally) passed() bool {
	return t.committed > 0 && t.lost == 0 && t.reordered == 0 && t.uncommitted == 0
}

func (t tally) String() string {
	return fmt.Sprintf(`  committed    %6d
  arrived      %6d
  duplicated   %6d  (published but not yet marked at the kill, so sent again)
  lost         %6d
  out of order %6d
  uncommitted  %6d  (arrived although rolled back)
`, t.committed, t.arrived, t.duplicated, t.lost, t.reordered, t.uncommitted)
}
