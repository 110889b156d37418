package rules

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestBackoffDoublesAndStaysAtItsCap(t *testing.T) {
	for n, want := range map[int]time.Duration{
		1: time.Second, 2: 2 * time.Second, 5: 16 * time.Second,
		10: 5 * time.Minute, 31: 5 * time.Minute, 64: 5 * time.Minute, 40_000: 5 * time.Minute,
	} {
		assert.Equal(t, want, Backoff(n, time.Second, 5*time.Minute, 0), "failure %d", n)
	}
	assert.Equal(t, time.Duration(math.MaxInt64), Backoff(100, time.Second, math.MaxInt64, 0))
	assert.Equal(t, 14*time.Second, Backoff(5, time.Second, time.Minute, 0.5))
	assert.Equal(t, time.Second, Backoff(1, time.Second, time.Minute, 0.99), "jitter must not go under the least wait")
}

func TestOnlyRefusalsCostAttempts(t *testing.T) {
	policy := Policy{MaxAttempts: 3, RetryMin: time.Second, RetryMax: time.Hour, Random: func() float64 { return 0 }}
	for _, c := range []struct {
		row     Row
		outcome sinks.Outcome
		want    Verdict
	}{
		{Row{Attempts: 2}, sinks.Confirmed, Verdict{Status: Sent}},
		{Row{Attempts: 2}, sinks.Unknown, Verdict{}},
		{Row{Attempts: 1}, sinks.Refused, Verdict{Status: Retrying, Attempts: 2, Wait: 2 * time.Second}},
		{Row{Attempts: 2}, sinks.Refused, Verdict{Status: Dead, Attempts: 3}},
		{Row{}, sinks.Invalid, Verdict{Status: Dead, Attempts: 1}},
		{Row{Attempts: 2, Pushbacks: 99}, sinks.PushedBack, Verdict{Status: Retrying, Attempts: 2, Pushbacks: 100, Wait: 30 * time.Second}},
	} {
		if c.want.Attempts > 0 {
			c.want.Outcome = c.outcome
		}
		assert.Equal(t, c.want, policy.judge(&c.row, sinks.Result{Outcome: c.outcome}), "%s", c.outcome)
	}
}

func TestAKeyIsPipelinedOnlyWithinOnePartition(t *testing.T) {
	var rows []Row
	for i, properties := range []string{
		``, `{"timestamp": 1}`, `{"partition": 1}`, `{"partition": 1, "timestamp": 2}`, `{"partition": 2}`,
		`{"key_base64": "AA=="}`, `{"key_base64": "AQ=="}`, ``,
	} {
		rows = append(rows, Row{Message: sinks.Message{HasKey: true}, Seq: int64(i + 1), RawProperties: []byte(properties)})
	}
	batch := NewBatch(Policy{Pipeline: true}, rows, nil)
	for _, want := range [][]int{{0, 1}, {2, 3}, {4}, {5}, {6}, {7}} {
		require.Equal(t, want, batch.Wave())
		batch.Record(want, []sinks.Result{{Outcome: sinks.Confirmed}, {Outcome: sinks.Confirmed}})
	}
}
