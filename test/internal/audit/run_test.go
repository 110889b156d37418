package audit

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func second(n int) time.Time { return time.Unix(int64(n), 0) }

// deliveries come one a second, from second 1. A star marks a redelivery,
// and what follows a plus is the replay header.
func deliveries(ids string) []Delivery {
	var all []Delivery
	for i, id := range strings.Fields(ids) {
		id, again := strings.CutSuffix(id, "*")
		id, replay, _ := strings.Cut(id, "+")
		all = append(all, Delivery{Arrival: arrivals(id)[0], At: second(i + 1), Redelivered: again, Replay: replay})
	}
	return all
}

func TestJudgeRun(t *testing.T) {
	const all, rest = "K:1 K:2 L:1 :1 :2", "L:1 :1 :2 K:2"
	discardedAt := func(at int) func(*Run) {
		return func(r *Run) {
			r.Statuses, r.Discards = map[string]string{"K:1": "discarded"}, map[string]time.Time{"K:1": second(at)}
		}
	}
	status := func(status string) func(*Run) {
		return func(r *Run) { r.Statuses = map[string]string{"L:1": status} }
	}
	dropped := func(id string) func(*Run) {
		return func(r *Run) { r.Statuses = map[string]string{id: Dropped} }
	}
	faultAt := func(at int) func(*Run) {
		return func(r *Run) { r.Faults = []time.Time{second(at).Add(time.Millisecond)} }
	}
	attempted := func(id string) func(*Run) {
		return func(r *Run) { r.Attempted, r.Unsendable = []string{id}, map[string]bool{"L:1": true} }
	}
	replayed := func(worked bool) func(*Run) {
		return func(r *Run) { r.Replays = map[string]bool{"L:1": worked} }
	}
	// L:1 alone is written during the pause, and arrives at second 3.
	pausedUntil := func(at int) func(*Run) {
		return func(r *Run) {
			place := slices.IndexFunc(r.Log.snapshot(), func(w write) bool { return w.id == "L:1" })
			r.Pauses = []Pause{{From: place, To: place + 1, Until: second(at)}}
		}
	}
	for name, c := range map[string]struct {
		deliveries, effects string
		change              func(*Run)
		want                string // the id
		kind                Kind
	}{
		"all is well":                    {deliveries: all, effects: all},
		"keys run in parallel":           {deliveries: all, effects: ":2 L:1 K:1 :1 K:2"},
		"a key goes on after a discard":  {deliveries: rest, effects: rest, change: discardedAt(3)},
		"an unsendable row is charged":   {deliveries: all, effects: all, change: attempted("L:1")},
		"duplicates up to the bound":     {deliveries: all + " K:1 K:2", effects: all},
		"each fault has a bound":         {deliveries: all + " K:1 K:2 K:1 K:2", effects: all, change: faultAt(7)},
		"redeliveries are not the relay": {deliveries: all + " K:1* K:2* K:1* K:2*", effects: all},
		"a replay is no duplicate":       {deliveries: all + " K:1 K:2 L:1+1", effects: all, change: replayed(true)},
		"a replay in doubt may be none":  {deliveries: all, effects: all, change: replayed(false)},
		"older rows arrive in a pause":   {deliveries: all, effects: all, change: pausedUntil(3)},
		"a dropped row may arrive":       {deliveries: all, effects: all, change: dropped("K:2")},
		"a dropped row need not":         {deliveries: "K:1 L:1 :1 :2", effects: "K:1 L:1 :1 :2", change: dropped("K:2")},

		"sent in a pause":             {all, all, pausedUntil(4), "L:1", SentInPause},
		"a replay without its header": {all + " L:1", all, replayed(true), "L:1", NotReplayed},
		"a replay from nowhere":       {all + " K:1+1", all, nil, "K:1", StrayReplay},
		"replayed twice":              {all + " L:1+1 L:1+2", all, replayed(true), "L:1", StrayReplay},
		"a replay has an effect":      {all + " L:1+1", all + " L:1", replayed(true), "L:1", DoubleEffect},
		"a replay hides a loss":       {"K:1 K:2 :1 :2 L:1+1", all, replayed(true), "L:1", Lost},
		"lost":                        {"K:1 K:2 :1 :2", "K:1 K:2 :1 :2", nil, "L:1", Lost},
		"a drop excuses no other row": {"K:1 :1 :2", "K:1 :1 :2", dropped("K:2"), "L:1", Lost},
		"on past a dropped row":       {rest, rest, dropped("K:1"), "K:2", Overtook},
		"a phantom":                   {all + " K:undone", "K:1 K:2 K:undone L:1 :1 :2", nil, "K:undone", Phantom},
		"arrivals swapped":            {"K:2 K:1 L:1 :1 :2", all, nil, "K:1", Reordered},
		"on before the discard":       {rest, rest, discardedAt(5), "K:2", Overtook},
		"held for ever":               {"K:1 K:2 :1 :2", "K:1 K:2 :1 :2", status("held"), "L:1", Stuck},
		"arrived, but never marked":   {all, all, status("pending"), "L:1", Stuck},
		"discarded by nobody":         {"K:1 K:2 :1 :2", "K:1 K:2 :1 :2", status("discarded"), "L:1", Stuck},
		"a sound row is charged":      {all, all, attempted("K:1"), "K:1", Charged},
		"no effect":                   {all, "K:1 K:2 :1 :2", nil, "L:1", NoEffect},
		"two effects":                 {all + " L:1", all + " L:1", nil, "L:1", DoubleEffect},
		"an effect from nowhere":      {all, all + " M:1", nil, "M:1", StrayEffect},
		"effects swapped":             {all, "K:2 K:1 L:1 :1 :2", nil, "K:1", EffectReordered},
		"too many duplicates":         {all + " K:1 K:2 L:1", all, nil, "L:1", Flood},
		"a later fault is no excuse":  {all + " K:1 K:2 L:1", all, faultAt(8), "L:1", Flood},
	} {
		t.Run(name, func(t *testing.T) {
			run := Run{Log: exampleLog(), Deliveries: deliveries(c.deliveries), Effects: strings.Fields(c.effects), DuplicatesPerFault: 2}
			if c.change != nil {
				c.change(&run)
			}
			verdict := JudgeRun(run)
			if c.kind == "" {
				assert.NoError(t, verdict.Err())
				return
			}
			require.Len(t, verdict.Violations, 1)
			assert.Equal(t, c.kind, verdict.Violations[0].Kind)
			assert.Equal(t, c.want, verdict.Violations[0].ID)
		})
	}
}

func TestJudgeRunCounts(t *testing.T) {
	const all = "K:1 K:2 L:1 :1 :2"
	verdict := JudgeRun(Run{
		Log: exampleLog(), Deliveries: deliveries(all + " K:1 K:1* K:2 L:1"), Effects: strings.Fields(all),
		Faults: []time.Time{second(7)}, DuplicatesPerFault: 2,
	})
	assert.Equal(t, RunVerdict{
		Verdict: Verdict{Committed: 5, RolledBack: 1, Arrived: 5, Duplicates: 3},
		Effects: 5, Redeliveries: 1, MostDuplicates: 2, ByFault: []int{1, 2},
	}, verdict)
}

func TestADroppedRowMayReachOneConsumerOnly(t *testing.T) {
	judge := func(arrived, effects string) []Violation {
		run := Run{Log: exampleLog(), Deliveries: deliveries(arrived), Statuses: map[string]string{"K:2": Dropped}}
		return JudgeEffects(run, strings.Fields(effects))
	}
	assert.Empty(t, judge("K:1 K:2", "K:1"))
	assert.Empty(t, judge("K:1", "K:1 K:2"))
	assert.Equal(t, []Violation{{DoubleEffect, "K:2", ""}}, judge("K:1", "K:1 K:2 K:2"))
	assert.Equal(t, []Violation{{NoEffect, "K:1", "K"}}, judge("K:1 K:2", ""))
}

func TestJudgeOnceAllowsNoCopyButAReplay(t *testing.T) {
	const all = "K:1 K:2 L:1 :1 :2"
	assert.Empty(t, JudgeOnce(Run{Log: exampleLog(), Deliveries: deliveries(all)}).Violations)
	assert.Equal(t, []Violation{{Repeated, "K:1", "K"}}, JudgeOnce(Run{Log: exampleLog(), Deliveries: deliveries(all + " K:1")}).Violations)

	replayed := Run{Log: exampleLog(), Deliveries: deliveries(all + " L:1"), Replays: map[string]bool{"L:1": true}}
	replayed.Deliveries[5].Replay = "1"
	assert.Empty(t, JudgeOnce(replayed).Violations)
}
