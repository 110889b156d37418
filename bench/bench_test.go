package main

import (
	"context"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestLedgerRejectsBadDeliveries(t *testing.T) {
	w := messages(4).keyed(2)
	for name, c := range map[string]struct {
		numbers []int
		body    []byte
		want    string
	}{
		"keys interleaved": {numbers: []int{1, 0, 3, 2}},
		"lost":             {numbers: []int{0, 1, 2}, want: "1 messages have not arrived"},
		"repeated":         {numbers: []int{0, 1, 2, 2, 3}, want: "arrived twice"},
		"reordered":        {numbers: []int{2, 0, 1, 3}, want: "after a later message"},
		"unknown":          {numbers: []int{0, 1, 2, 3, 4}, want: "never committed"},
		"altered":          {numbers: []int{0, 1, 2, 3}, body: w.body(0), want: "another key or body"},
	} {
		t.Run(name, func(t *testing.T) {
			var l ledger
			l.expect(w)
			for _, n := range c.numbers {
				body := c.body
				if body == nil {
					body = w.body(n)
				}
				l.record(idOf(n), w.key(n), body)
			}
			over, cancel := context.WithCancel(t.Context())
			cancel()
			if err := l.await(over); c.want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.want)
			}
		})
	}
}

func TestStopwatchIgnoresHeadStartAndFalseZero(t *testing.T) {
	start := time.Now()
	watch := stopwatch{total: 1000}
	for second, count := range []int{0, 0, 200, 300, 0, 500, 600, 700, 800, 900} {
		watch.look(count, start.Add(time.Duration(second)*time.Second))
	}
	require.InDelta(t, 100, watch.rate(start.Add(10*time.Second)), 1e-9)
}

func TestVerdicts(t *testing.T) {
	r := result{rounds: []map[string]sample{
		{"a": {rate: 70}, "slow": {rate: 10}, "fast": {rate: 100}},
		{"a": {rate: 45}, "slow": {rate: 10}, "fast": {rate: 50}},
		{"a": {rate: 150}, "slow": {rate: 10}, "fast": {rate: 200}},
	}}
	judge := func(least float64, reduced string, references ...string) string {
		measured, verdict := target{metric: rate, contender: "a", references: references, bound: atLeast(least), reduced: reduced}.judge(r)
		return measured.String() + "|" + verdict
	}
	require.Equal(t, "0.75 (0.70–0.90)|met", judge(0.75, "", "slow", "fast"))
	require.Equal(t, "0.75 (0.70–0.90)|**missed**", judge(0.8, "", "slow", "fast"))
	require.Equal(t, "7 (4.50–15)|met in part: small", judge(2, "small", "slow"))
	require.Equal(t, "|not run", judge(2, "", "slow", "absent"))
	r.failures = []string{"lost a message"}
	require.Equal(t, "7 (4.50–15)|**failed**", judge(2, "", "slow"))
}

func TestRunsCoverTheirTargets(t *testing.T) {
	for _, flag := range []string{"-quick", "-main", "-tenants"} {
		o, err := parseOptions([]string{flag})
		require.NoError(t, err)
		var names []string
		for _, s := range o.selected() {
			for _, c := range s.contenders {
				names = append(names, s.name+"/"+c.name)
			}
		}
		require.Equal(t, !o.tenants.run, slices.Contains(names, "kafka-postgres-cpu/"+nameNoOutbox))
		require.Equal(t, o.tenants.run, slices.Contains(names, "kafka-tenants-drain/"+nameSchemas))
		for _, target := range o.targets() {
			for _, name := range append(slices.Clone(target.references), target.contender) {
				require.Contains(t, names, target.scenario+"/"+name, flag)
			}
		}
	}
}

func TestAddedCPUNeedsTheSameRoundsBaseline(t *testing.T) {
	round := map[string]sample{nameRelay: {corePoints: 40}}
	subtractNoOutbox(round)
	require.NotContains(t, round[nameRelay], addedPoints)

	round[nameNoOutbox] = sample{corePoints: 15}
	subtractNoOutbox(round)
	require.Equal(t, sample{corePoints: 40, addedPoints: 25}, round[nameRelay])
}

func TestSlowdownsCompareEachKeyWithItself(t *testing.T) {
	require.Equal(t, []float64{1, 5}, slowdowns([]float64{1, 2, 4, 1}, []float64{4, 3, 1, 10}, 2))
}

func TestCPUOfLessThanATickCounts(t *testing.T) {
	waiting := exec.CommandContext(t.Context(), "cat")
	input, err := waiting.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, waiting.Start())
	// The kernel books the time of its start once it blocks.
	require.Eventually(t, func() bool { return cpuSeconds(waiting.Process.Pid) > 0 }, 10*time.Second, time.Millisecond)

	require.NoError(t, input.Close())
	require.NoError(t, waiting.Wait())
	require.Zero(t, cpuSeconds(waiting.Process.Pid))
}
