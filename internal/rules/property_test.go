package rules

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const pending Status = "pending"

// model is one lane of an outbox, with a broker that fails at random.
type model struct {
	t       *testing.T
	random  *rand.Rand
	policy  Policy
	rows    []Row // by seq - 1
	status  []Status
	arrived []bool
	refused []int
	faults  float64
}

func (m *model) write() {
	row := Row{Seq: int64(len(m.rows) + 1), Expired: m.random.IntN(20) == 0}
	row.Topic = fmt.Sprint("topic", m.random.IntN(8)/7)
	if key := m.random.IntN(5); key > 0 {
		row.HasKey, row.Key = true, "abc"[:key-1] // the empty key is among them
	}
	m.rows, m.status = append(m.rows, row), append(m.status, pending)
	m.arrived, m.refused = append(m.arrived, false), append(m.refused, 0)
}

func (m *model) stuck() map[Key]Stuck {
	found := map[Key]Stuck{}
	for i, row := range slices.Backward(m.rows) {
		s := found[Key{Name: row.Key}]
		switch m.status[i] {
		case Retrying:
			s.Retrying = row.Seq
		case Dead:
			s.Dead = row.Seq
		case Held:
			s.Held = row.Seq
		}
		if row.HasKey {
			found[Key{Name: row.Key}] = s
		}
	}
	return found
}

func (m *model) earlierOfKey(row Row) (indexes []int) {
	for i, other := range m.rows[:row.Seq-1] {
		if row.HasKey && other.HasKey && other.Key == row.Key {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

func (m *model) arrive(row Row, batch *Batch) {
	for _, i := range m.earlierOfKey(row) {
		status := m.status[i]
		if n := slices.IndexFunc(batch.Rows, func(r Row) bool { return r.Seq == int64(i+1) }); n >= 0 && batch.Verdicts[n].Status != Unchanged {
			status = batch.Verdicts[n].Status
		}
		givenUp := status == Expired || (status == Dead && m.policy.SkipDead)
		require.True(m.t, m.arrived[i] || givenUp, "seq %d arrived before seq %d, which is %s", row.Seq, i+1, status)
	}
	m.arrived[row.Seq-1] = true
}

func (m *model) publish(batch *Batch, wave []int) []sinks.Result {
	results := make([]sinks.Result, len(wave))
	topics, failed := map[string]string{}, map[string]bool{}
	for n, i := range wave {
		row := batch.Rows[i]
		require.False(m.t, row.Expired, "an expired row was published")
		if topic, again := topics[row.Key]; row.HasKey && again {
			require.True(m.t, m.policy.Pipeline, "two unconfirmed rows of one key")
			require.Equal(m.t, topic, row.Topic, "one key pipelined across topics")
		}
		if row.HasKey {
			topics[row.Key] = row.Topic
		}
		outcome := sinks.Confirmed
		if m.random.Float64() < m.faults {
			outcome = []sinks.Outcome{sinks.Unknown, sinks.Refused, sinks.Invalid, sinks.PushedBack}[m.random.IntN(4)]
		}
		switch {
		case row.HasKey && failed[row.Key]:
			outcome = sinks.Refused // as when a whole partition fails: it must not be charged
		case outcome == sinks.Confirmed, outcome == sinks.Unknown && m.random.IntN(2) == 0:
			m.arrive(row, batch)
		case outcome == sinks.Refused, outcome == sinks.Invalid:
			m.refused[row.Seq-1]++
		}
		if row.HasKey && outcome != sinks.Confirmed {
			failed[row.Key] = true
		}
		results[n].Outcome = outcome
	}
	return results
}

// pass reads the first pending rows and some retries, and runs out of time at random.
func (m *model) pass() {
	var rows []Row
	room := 1 + m.random.IntN(12)
	for i, row := range m.rows {
		if m.status[i] == pending && room > 0 {
			room--
			rows = append(rows, row)
		} else if m.status[i] == Retrying && m.random.IntN(2) == 0 {
			rows = append([]Row{row}, rows...)
		}
	}
	batch := NewBatch(m.policy, rows, m.stuck())
	for wave := batch.Wave(); len(wave) > 0 && m.random.IntN(6) > 0; wave = batch.Wave() {
		batch.Record(wave, m.publish(batch, wave))
	}
	// With SkipDead, a crash between giving a row up and storing that lets it
	// be sent later. Such rows have no order, so the model does not crash there.
	if !m.policy.SkipDead && m.random.Float64() < m.faults/2 {
		for _, row := range rows {
			m.refused[row.Seq-1] = row.Attempts
		}
		return
	}
	for n, verdict := range batch.Verdicts {
		i := batch.Rows[n].Seq - 1
		if verdict.Status == Retrying || verdict.Status == Dead {
			m.rows[i].Attempts = verdict.Attempts
		}
		if verdict.Status != Unchanged {
			m.status[i] = verdict.Status
		}
	}
	for _, release := range batch.Releases() {
		m.release(release)
	}
}

func (m *model) release(r Release) {
	for i, row := range m.rows {
		if r.Rows > 0 && m.status[i] == Held && row.Key == r.Key.Name {
			m.status[i] = pending
			r.Rows--
		}
	}
}

func (m *model) check() {
	for i, row := range m.rows {
		require.Equal(m.t, m.refused[i], row.Attempts, "seq %d was charged for another's failure", row.Seq)
		require.True(m.t, m.status[i] != Sent || m.arrived[i], "seq %d is sent but never arrived", row.Seq)
		if m.status[i] == Held {
			require.True(m.t, slices.ContainsFunc(m.earlierOfKey(row), func(e int) bool {
				return m.status[e] != Sent && m.status[e] != Expired && (m.status[e] != Dead || !m.policy.SkipDead)
			}), "seq %d is held behind nothing", row.Seq)
		}
	}
}

func TestOrderAndHoldingUnderRandomFaults(t *testing.T) {
	for seed := range uint64(300) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			m := &model{t: t, random: random, faults: random.Float64() / 2, policy: Policy{
				MaxAttempts: 1 + random.IntN(4), RetryMin: 1, RetryMax: 10, Random: random.Float64,
				SkipDead: seed%2 == 0, Pipeline: seed%4 < 2,
			}}
			for range 30 {
				for range random.IntN(4) {
					m.write()
				}
				m.pass()
				m.check()
			}

			// All heals, and an operator retries the dead. No sweep runs: passes
			// alone must bring every held row back.
			m.faults = 0
			for i := range m.rows {
				if m.status[i] == Dead && !m.policy.SkipDead {
					m.status[i] = pending
				}
			}
			unfinished := func(s Status) bool { return s == pending || s == Retrying || s == Held }
			for passes := 0; slices.ContainsFunc(m.status, unfinished); passes++ {
				require.Less(t, passes, 1000, "no progress: %v", m.status)
				m.pass()
			}
			m.check()
		})
	}
}

func TestStrandedMeansNothingEarlierToWaitFor(t *testing.T) {
	hold, skip := Policy{}, Policy{SkipDead: true}
	require.False(t, hold.Stranded(Stuck{}))
	require.True(t, hold.Stranded(Stuck{Held: 5}))
	require.True(t, hold.Stranded(Stuck{Held: 5, Retrying: 6}))
	require.False(t, skip.Stranded(Stuck{Held: 5, Retrying: 4}))
	require.False(t, hold.Stranded(Stuck{Held: 5, Dead: 4}))
	require.True(t, skip.Stranded(Stuck{Held: 5, Dead: 4}))
}
