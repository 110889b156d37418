package engine

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// steadyNode is the model of the database, and counts its claims.
type steadyNode struct {
	*simNode
	claims *int
}

func (n steadyNode) Claim(ctx context.Context, r outboxdb.Request) (*outboxdb.Claim, error) {
	n.world.locked(func() { *n.claims++ })
	return n.simNode.Claim(ctx, r)
}

// liveRun is relays on virtual time, with a broker that confirms after 1 ms.
type liveRun struct {
	*world
	claims []int // by relay
	stops  []func()
	waits  map[string]time.Duration // from commit to the broker, by id
}

func runLive(t *testing.T, relays, workers int, test func(*testing.T, *liveRun)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		l := &liveRun{world: &world{t: t, calm: true, instant: true, tables: newTables(func(*simRow) {})}, claims: make([]int, relays), waits: map[string]time.Duration{}}
		var running sync.WaitGroup
		defer running.Wait()
		for i := range relays {
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			l.stops = append(l.stops, stop)
			config := Config{Sink: liveSink{l: l}, Logger: quiet, PollOnly: true, PollInterval: awakePoll, Retention: RetainForever, Workers: workers}
			relay := assemble(config.withDefaults(), steadyNode{&simNode{world: l.world, number: i}, &l.claims[i]}, func() {})
			running.Go(func() { assert.NoError(t, relay.Run(ctx)) })
			time.Sleep(7 * time.Millisecond)
		}
		test(t, l)
	})
}

type liveSink struct {
	simSink
	l *liveRun
}

func (s liveSink) Publish(_ context.Context, batch []sinks.Message) []sinks.Result {
	s.l.locked(func() {
		for _, m := range batch {
			s.l.waits[m.ID] = time.Since(m.CreatedAt)
			s.l.arrive(s.l.byID[m.ID].sendings[0])
		}
	})
	time.Sleep(time.Millisecond)
	return slices.Repeat([]sinks.Result{{Outcome: sinks.Confirmed}}, len(batch))
}

func (l *liveRun) commit(id string, key int) {
	l.locked(func() {
		row, writer := &simRow{}, l.begin()
		row.ID, row.Key, row.HasKey, row.Lane, row.CreatedAt = id, strconv.Itoa(key), true, key%outboxdb.Lanes, time.Now()
		l.draw(writer, row, "pending")
		l.end(writer, true)
	})
}

// traffic commits n rows, one each ms, and returns the longest wait of those after the first 200.
func (l *liveRun) traffic(name string, n int) (longest time.Duration) {
	for i := range n {
		l.commit(fmt.Sprint(name, i), 1+i%200)
		time.Sleep(time.Millisecond)
	}
	time.Sleep(2 * claimTime)
	l.locked(func() {
		for i := range n {
			wait, arrived := l.waits[fmt.Sprint(name, i)]
			require.True(l.t, arrived, "row %d", i)
			if i >= 200 {
				longest = max(longest, wait)
			}
		}
	})
	return longest
}

func TestAClaimStaysWhileTrafficLasts(t *testing.T) {
	runLive(t, 1, 4, func(t *testing.T, l *liveRun) {
		assert.LessOrEqual(t, l.traffic("a", 1000), 2*shortestPoll)
		assert.Empty(t, l.unfinished())
		l.locked(func() { assert.InDelta(t, 15, l.claims[0], 5) })
	})
}

func TestSpareRelaysStandByAndTakeOver(t *testing.T) {
	runLive(t, 3, 4, func(t *testing.T, l *liveRun) {
		l.traffic("a", 1000)
		l.locked(func() { assert.Less(t, l.claims[0]+l.claims[1]+l.claims[2], 40) })
		time.AfterFunc(400*time.Millisecond, l.stops[0])
		time.AfterFunc(700*time.Millisecond, l.stops[1])
		assert.LessOrEqual(t, l.traffic("b", 1000), awakePoll+2*shortestPoll)
	})
}

func TestAHotKeyDelaysNoOtherKeyOfItsLane(t *testing.T) {
	runLive(t, 1, 4, func(t *testing.T, l *liveRun) {
		for i := range 2500 {
			l.commit(fmt.Sprint("hot", i), 0)
		}
		assert.LessOrEqual(t, l.traffic("a", 1000), 4*shortestPoll)
		l.locked(func() { assert.InDelta(t, 2200, len(l.waits), 200, "the hot key moves one row for each confirm") })
	})
}

func TestOneWorkerTakesTurnsBetweenAHotKeyAndSteadyTraffic(t *testing.T) {
	runLive(t, 1, 1, func(t *testing.T, l *liveRun) {
		for i := range 1000 {
			l.commit(fmt.Sprint("hot", i), 0)
		}
		assert.Less(t, l.traffic("a", 1000), 3*claimTime)
		l.locked(func() { assert.Contains(t, l.waits, "hot400") })
	})
}

func TestRetriesThatAreAlwaysDueLeaveOtherLanesTheirTurn(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("full", sinks.PushedBack)
	r.exec(`INSERT INTO outbox.messages (topic, status) SELECT CASE WHEN n % 2 = 0 THEN 'full' ELSE 't' END,
		CASE WHEN n % 2 = 0 THEN 'retrying' ELSE 'pending' END FROM generate_series(1, 64) n`)
	r.start(Config{Workers: 1, BatchSize: 1, RetryMin: time.Microsecond, RetryMax: time.Microsecond})
	r.awaitArrivals(32)
}

func TestAKeyPassesTheBacklogsOfSeveralHotKeysInItsLane(t *testing.T) {
	r := newRig(t)
	const mates = `(SELECT array_agg(n::text) AS keys FROM generate_series(1, 1000) n WHERE hashtext(n::text) & 31 = 0) lane`
	r.exec(`INSERT INTO outbox.messages (topic, key) SELECT 't', keys[1 + n % 2] FROM generate_series(1, 120000) n, ` + mates)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload) SELECT 't', keys[3], 'mate' FROM ` + mates)
	r.sink.setDecide(func(context.Context, sinks.Message) sinks.Result {
		time.Sleep(time.Millisecond)
		return sinks.Result{Outcome: sinks.Confirmed}
	})
	r.start(Config{})
	r.await("the other key", func() bool { return slices.Contains(r.sink.bodies(), "mate") })
	assert.Less(t, slices.Index(r.sink.bodies(), "mate"), 5000)
}
