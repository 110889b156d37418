package dashboard

import (
	"math"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func TestTheOverviewNamesWhatIsWrong(t *testing.T) {
	r := newRig(t)
	says := func(want string) {
		t.Helper()
		assert.NotContains(t, r.overviewSays(want).text(), "The relay is working")
	}
	r.overviewSays("The relay is working")

	r.exec(`INSERT INTO outbox.pauses (destination) VALUES ('default')`)
	says("This destination is paused. No relay sends its messages until you run relay resume --destination default.")
	r.unready.Store(new("stalled for 6s"))
	says("The relay is not sending")
	r.set(func(s *engine.State) { s.SinkUp = false })
	says("The broker is down")
	r.set(func(s *engine.State) { s.SinkBlocked = true })
	says("The broker has blocked publishers")

	r.proxy.Refuse(true)
	r.proxy.Cut()
	says("The figures cannot be read")
	r.set(func(s *engine.State) { s.DatabaseUp = false })
	says("PostgreSQL is down")
	assert.Contains(t, r.get("").text(), "Pending – not known")
	assert.NotContains(t, r.get("").html, "user=postgres")
	assert.Equal(t, http.StatusServiceUnavailable, r.signedIn().get("dead").status)
}

func TestPagesAnswerWhilePostgresIsFrozen(t *testing.T) {
	r := newRig(t).signedIn()
	r.readLimit = 2 * statusWait
	r.proxy.Freeze()
	defer r.proxy.Thaw()
	var pages sync.WaitGroup
	pages.Go(func() { assert.Contains(t, r.get("dead").text(), "PostgreSQL did not answer in time") })
	assert.Regexp(t, "Waiting for PostgreSQL|The figures cannot be read", r.get("").text())
	pages.Wait()
}

func TestViewersShareOneRead(t *testing.T) {
	r := newRig(t)
	assert.Zero(t, r.pool.Stat().TotalConns())

	// The lock keeps the first read under way until every viewer has come.
	tx, err := r.db.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = tx.Rollback(t.Context()) }()
	_, err = tx.Exec(t.Context(), `LOCK outbox.pauses`)
	require.NoError(t, err)
	var viewers sync.WaitGroup
	for range 20 {
		viewers.Go(func() { r.get("") })
	}
	viewers.Wait()
	require.NoError(t, tx.Rollback(t.Context()))
	require.Eventually(t, func() bool { return len(r.history.rates.between(time.Time{}, time.Now())) > 0 }, time.Minute, 10*time.Millisecond)
	assert.EqualValues(t, 1, r.pool.Stat().AcquireCount())
}

func TestTheBacklogIsRecordedOnlyWhileThereIsWork(t *testing.T) {
	r := newRig(t)
	recorded := func() []point[backlog] { return r.history.backlog.between(time.Time{}, time.Now()) }

	r.readCounters()
	batches := r.recordBacklog(0)
	assert.Zero(t, r.backlogReads.Load())

	r.state.BatchRows.Observe(3)
	batches = r.recordBacklog(batches)
	batches = r.recordBacklog(batches)
	require.Len(t, recorded(), 1)
	assert.Equal(t, backlog{pending: 7, stuck: 5, dead: 1}, recorded()[0].value)

	r.set(func(s *engine.State) { s.SinkUp = false })
	r.recordBacklog(batches)
	assert.Len(t, recorded(), 2)
	assert.Zero(t, r.pool.Stat().TotalConns())
}

func TestChartValues(t *testing.T) {
	r := newRig(t)
	now, m := time.Now(), &r.state
	sample := func(age time.Duration) {
		r.history.counters.points = append(r.history.counters.points, point[counters]{now.Add(-age), r.readCounters()})
	}
	m.Delays.Observe(3000) // before the window
	sample(10 * time.Second)
	m.Settled["sent"] += 1500
	for range 98 {
		m.Delays.Observe(.02)
	}
	m.Delays.Observe(68)
	m.Delays.Observe(68)
	sample(0)
	r.history.backlog.points = []point[backlog]{{now.Add(-5 * time.Minute), backlog{pending: 150}}, {now, backlog{pending: 50}}}

	charts := r.charts(window{now, 5 * time.Minute}, nil)
	assert.Equal(t, "25", charts[0].Lines[0].Latest)
	assert.Equal(t, "–", charts[0].Lines[1].Latest, "nobody has looked, so nothing is known of writes")
	assert.Equal(t, [3]string{"160", "80", "0"}, charts[1].Ticks)
	assert.Regexp(t, `^M0 6.2h0(L\d+ 6.2){12}M150 68.8h0$`, charts[1].Lines[0].Path, "a gap stays a gap")
	assert.Equal(t, "20 ms", charts[2].Lines[0].Latest)
	assert.Equal(t, "68 s", charts[2].Lines[1].Latest)

	assert.True(t, math.IsNaN(r.history.counters.points[0].value.median), "no deliveries have no latency")
}

func TestThePendingTileSaysWhetherItDrains(t *testing.T) {
	note := func(pending int64, drainSeconds *float64, flowing bool) string {
		return tiles(&admin.Status{
			Counts: map[string]outboxdb.Count{"pending": {N: pending}}, OutPerSecond: 100, DrainSeconds: drainSeconds,
		}, flowing)[0].Note
	}
	assert.Equal(t, "keeping up", note(9, new(108.0), true))
	assert.Equal(t, "drains in 108 s", note(9000, new(108.0), true))
	assert.Equal(t, "not draining", note(9000, nil, true))
	assert.Equal(t, "not draining", note(9, new(108.0), false), "the rates lag behind an outage")
}

func TestHistoryIsBounded(t *testing.T) {
	old := track[int]{points: []point[int]{{time.Now().Add(-2 * historyLength), 1}, {time.Now(), 2}}}
	old.add(3)
	assert.Len(t, old.points, 2)
}
