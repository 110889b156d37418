package main

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASeedFixesTheSchedule(t *testing.T) {
	assert.Equal(t, schedule(7, time.Minute), schedule(7, time.Minute))
	assert.NotEqual(t, schedule(7, time.Minute), schedule(8, time.Minute))
}

func TestScheduleDealsEveryKindAndLastsTheRun(t *testing.T) {
	for seed := range uint64(20) {
		tracks := schedule(seed, 30*time.Minute)
		assert.Equal(t, kind{kill, leader}, tracks[1][0].kind)
		for i, kinds := range [][]kind{clientKinds, serverKinds, operatorKinds, receivingKinds} {
			var dealt []kind
			var total time.Duration
			for _, f := range tracks[i] {
				dealt, total = append(dealt, f.kind), total+f.pause+f.length
			}
			assert.ElementsMatch(t, kinds, dealt[:len(kinds)])
			assert.GreaterOrEqual(t, total, 30*time.Minute)
		}
	}
}

func TestPlantsStillFitTheSource(t *testing.T) {
	for _, p := range plants {
		_, err := p.edit.apply("../..")
		assert.NoError(t, err, p.name)
	}
	for _, old := range []string{"no such line", "err"} {
		_, err := (&edit{file: "internal/engine/worker.go", old: old}).apply("../..")
		assert.ErrorContains(t, err, "instead of once")
	}
}

func TestOptions(t *testing.T) {
	o, err := parse([]string{"-seed", " 7", "-sink", "Kafka "})
	require.NoError(t, err)
	assert.Equal(t, options{duration: 2 * time.Minute, seed: 7, rate: 330, sinks: []string{"kafka"}}, o)

	o, err = parse([]string{"-seed=", "-sink="})
	require.NoError(t, err)
	assert.Equal(t, []string{"rabbitmq", "kafka"}, o.sinks)

	for arg, want := range map[string]string{
		"-seed=x": "whole number", "-sink=sqs": "rabbitmq or kafka", "-duration=1s": "from 10s", "-duration=5h": "from 10s",
		"-tenants=1": "from 2 to", "-rate=0": "at least 1", "-rate=1000000": "at most", "kafka": "unexpected argument",
	} {
		_, err := parse([]string{arg})
		assert.ErrorContains(t, err, want, arg)
	}
}

func TestADamagedJournalIsAnError(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	require.NoError(t, os.WriteFile(path, []byte("1 true \"a\" \"\" \"\" 0f\n2 false \"b"), 0o600))
	_, err := readJournal(path)
	assert.ErrorContains(t, err, "line 2")
}
