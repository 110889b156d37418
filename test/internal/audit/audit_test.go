package audit

import (
	"crypto/sha256"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// In these tests a row's body is its id, and its key is what precedes the colon.
func keyOf(id string) string {
	key, _, _ := strings.Cut(id, ":")
	return key
}

func arrivals(ids string, more ...Arrival) []Arrival {
	var all []Arrival
	for id := range strings.FieldsSeq(ids) {
		all = append(all, Arrival{ID: id, Key: keyOf(id), Digest: sha256.Sum256([]byte(id))})
	}
	return append(all, more...)
}

func exampleLog() *Log {
	var log Log
	for fate, ids := range map[Fate]string{Committed: "K:1 K:2 L:1 :1 :2", RolledBack: "K:undone", InDoubt: "M:1"} {
		tx := log.Begin()
		for id := range strings.FieldsSeq(ids) {
			tx.Add(id, keyOf(id), []byte(id))
		}
		tx.End(fate)
	}
	return &log
}

func TestJudge(t *testing.T) {
	const all = "K:1 K:2 L:1 :1 :2"
	type statuses = map[string]string
	k1 := arrivals("K:1")[0].Digest
	for name, c := range map[string]struct {
		arrivals []Arrival
		statuses statuses
		kind     Kind
		id       string
	}{
		"all is well":                 {arrivals: arrivals(all)},
		"keys interleave":             {arrivals: arrivals("L:1 K:1 :2 :1 K:2")},
		"a late copy":                 {arrivals: arrivals(all + " K:1")},
		"a row in doubt arrives":      {arrivals: arrivals(all + " M:1")},
		"streams have no order":       {arrivals: arrivals("K:2 L:1 :1 :2", Arrival{"K:1", "K", k1, "other"})},
		"a key is parked":             {arrivals: arrivals("L:1 :1 :2"), statuses: statuses{"K:1": "dead", "K:2": "held"}},
		"an expired row is passed":    {arrivals: arrivals("K:2 L:1 :1 :2"), statuses: statuses{"K:1": "expired"}},
		"a keyless row holds nothing": {arrivals: arrivals("K:1 K:2 L:1 :2"), statuses: statuses{":1": "dead"}},

		"gone":                  {arrivals("K:1 K:2 :1 :2"), nil, Lost, "L:1"},
		"falsely marked sent":   {arrivals("K:1 K:2 :1 :2"), statuses{"L:1": "sent"}, Lost, "L:1"},
		"pending for ever":      {arrivals("K:1 K:2 :1 :2"), statuses{"L:1": "pending"}, Lost, "L:1"},
		"rolled back":           {arrivals(all + " K:undone"), nil, Phantom, "K:undone"},
		"a copy with a new id":  {arrivals(all, Arrival{"new", "K", k1, ""}), nil, Stranger, "new"},
		"a copy's body differs": {arrivals(all, Arrival{"K:2", "K", k1, ""}), nil, Altered, "K:2"},
		"the only body differs": {arrivals("K:1 K:2 :1 :2", Arrival{"L:1", "L", k1, ""}), nil, Altered, "L:1"},
		"a copy's key differs":  {arrivals(all, Arrival{"K:1", "L", k1, ""}), nil, Altered, "K:1"},
		"swapped":               {arrivals("K:2 K:1 L:1 :1 :2"), nil, Reordered, "K:1"},
		"swapped, then resent":  {arrivals("K:2 " + all), nil, Reordered, "K:1"},
		"past a dead row":       {arrivals("K:2 L:1 :1 :2"), statuses{"K:1": "dead"}, Overtook, "K:2"},
	} {
		t.Run(name, func(t *testing.T) {
			verdict := Judge(exampleLog(), c.arrivals, c.statuses)
			if c.kind == "" {
				assert.NoError(t, verdict.Err())
				return
			}
			if assert.Len(t, verdict.Violations, 1) {
				assert.Equal(t, c.kind, verdict.Violations[0].Kind)
			}
			assert.ErrorContains(t, verdict.Err(), `"`+c.id+`"`)
		})
	}
}

func TestJudgeCounts(t *testing.T) {
	verdict := Judge(exampleLog(), arrivals("K:1 K:1 K:2 K:1 :1 :2 :2"), map[string]string{"L:1": "retrying"})
	assert.Equal(t, Verdict{Committed: 5, RolledBack: 1, Arrived: 4, Duplicates: 3, Parked: 1}, verdict)
}
