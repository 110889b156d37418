package admin

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func TestABacklogIsBehindIfItIsOldOrGrows(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`INSERT INTO outbox.lanes (destination, lane) SELECT 'default', generate_series(0, 31)`)
	relay := openPool(t, r.url+"&application_name=outbox-relay%20default%2000000000", 1)
	require.NoError(t, relay.Ping(t.Context()))
	// Times that lie ahead stay recent however slow the test is.
	problems := func(sent int, waiting ...string) (texts string) {
		r.exec(`TRUNCATE outbox.messages`)
		r.exec(`INSERT INTO outbox.messages (topic, status, created_at, sent_at)
			SELECT 't', 'sent', now() - interval '1h', now() + CASE n WHEN 0 THEN '-1h' ELSE interval '1h' END FROM generate_series(0, $1::int) n`, sent)
		r.exec(`INSERT INTO outbox.messages (topic, created_at) SELECT 't', now() - age::interval FROM unnest($1::text[]) age`, waiting)
		for _, p := range r.status().Problems {
			texts += p.Kind + ": " + p.Text
		}
		return texts
	}
	assert.Regexp(t, "^behind: the backlog is growing, and a message has waited", problems(1, "11s", "-1h", "-1h"))
	assert.Empty(t, problems(1, "11s", "11s", "11s"), "a burst")
	assert.Empty(t, problems(9, "11s", "-1h", "-1h"), "it shrinks")
	assert.Regexp(t, "^behind: a message has waited", problems(9, "2m"))
}

func TestNothingSentRisesWithTheTable(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	add := `INSERT INTO outbox.messages (topic, status) SELECT 't', $1 FROM generate_series(1, 10100)`
	r.exec(add, "sent")
	r.exec(`ANALYZE outbox.messages`)
	before := r.status()
	r.exec(add, "pending")
	assert.Equal(t, before.Counts["sent"], r.status().Counts["sent"])
}

func TestAShortWatchBetweenBurstsHidesNoGrowth(t *testing.T) {
	judge := func(pending int64, oldest, newest time.Duration) Status {
		s := Status{At: time.Now(), InPerSecond: float64(pending) / 60}
		m := &outboxdb.Measure{Pending: outboxdb.Pending{Count: Count{N: pending}, Oldest: oldest, Newest: newest}}
		s.judgeFlow(m, watched{span: time.Second, out: 5, moved: s.At})
		return s
	}
	bursts := judge(240, 12*time.Second, 2*time.Second)
	assert.True(t, bursts.Flow.Growing())
	assert.Equal(t, []float64{20, 5}, []float64{bursts.InPerSecond, bursts.OutPerSecond})

	draining := judge(240, 12*time.Second, 12*time.Second)
	assert.False(t, draining.Flow.Behind())
	assert.Less(t, draining.InPerSecond, draining.OutPerSecond)
	assert.False(t, judge(40, 20*time.Second, 0).Flow.Behind(), "a trickle follows the burst")
}
