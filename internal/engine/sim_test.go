package engine

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"hash/fnv"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/sinks"
)

var quiet = slog.New(slog.DiscardHandler)

var schedules = flag.Uint64("schedules", 100, "how many seeds TestSimulation runs")

// TestSimulation runs the real engine on virtual time, between models of the
// database and the broker. Replay one seed with -run 'TestSimulation/^17$'.
func TestSimulation(t *testing.T) {
	for seed := range *schedules {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			t.Parallel()
			simulate(t, seed)
		})
	}
}

func TestASeedGivesTheSameRunEachTime(t *testing.T) {
	for seed := range uint64(20) {
		first := simulate(t, seed)
		require.NotEmpty(t, first)
		require.Equal(t, first, simulate(t, seed), "seed %d", seed)
	}
}

const (
	stormTime = 3 * time.Second
	simLanes  = 3         // how many the keys fall into
	unbound   = "unbound" // a topic that has no route during a storm
)

// world is the database, the broker and the record of one run.
type world struct {
	t          *testing.T
	seed       uint64
	calm       bool // no faults, so no duplicates or losses either
	atMostOnce bool
	instant    bool // statements take no time
	stormEnd   time.Time

	mu sync.Mutex
	tables
	halted   bool // a pause has returned, and still stands
	arrivals []string
}

// simulate returns every arrival, with its time.
func simulate(t *testing.T, seed uint64) []string {
	w := &world{seed: seed, calm: seed%5 == 0, atMostOnce: seed%4 == 3}
	w.tables = newTables(w.checkSent)
	synctest.Test(t, func(t *testing.T) {
		w.t, w.stormEnd = t, time.Now().Add(stormTime)
		random := rand.New(rand.NewPCG(seed, 0))
		ctx, stop := context.WithCancel(t.Context())
		var storm, relays sync.WaitGroup
		defer w.checkLosses()
		defer relays.Wait()
		defer stop()
		actor := func(group *sync.WaitGroup, act func(*rand.Rand)) {
			own := rand.New(rand.NewPCG(random.Uint64(), 0))
			group.Go(func() { act(own) })
		}
		pipelines := random.IntN(2) == 0
		for number := range 1 + random.IntN(3) {
			actor(&relays, func(r *rand.Rand) { w.serve(ctx, r, number, pipelines) })
		}
		for id := range 25 {
			actor(&storm, func(r *rand.Rand) { w.write(r, id) })
		}
		actor(&storm, w.writeSteadily)
		actor(&storm, w.writeHotKeys)
		actor(&storm, w.crashDatabase)
		actor(&storm, func(r *rand.Rand) { w.replayAtTimes(ctx, r) })
		actor(&storm, func(r *rand.Rand) { w.pauseAtTimes(ctx, r) })
		actor(&relays, func(r *rand.Rand) { w.operate(ctx, r) })
		storm.Wait()
		for deadline := time.Now().Add(time.Minute); w.unfinished() != ""; time.Sleep(100 * time.Millisecond) {
			require.True(t, time.Now().Before(deadline), "no progress: %s", w.unfinished())
		}
	})
	return w.arrivals
}

func upTo(r *rand.Rand, d time.Duration) time.Duration { return time.Duration(r.Int64N(int64(d))) }

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) check(ok bool, format string, args ...any) {
	if !ok {
		w.t.Errorf("seed %d: %s", w.seed, fmt.Sprintf(format, args...))
	}
}

func (w *world) unfinished() (what string) {
	w.locked(func() {
		for _, row := range w.rows {
			if !slices.Contains([]string{"sent", "discarded", "unconfirmed"}, row.status) {
				what = row.ID + " is " + row.status
			}
		}
	})
	return what
}

// write is one transaction. Some stay open long, some roll back, and some schedule their rows.
func (w *world) write(r *rand.Rand, id int) {
	time.Sleep(upTo(r, stormTime))
	pace, schedules := []time.Duration{time.Millisecond, 20 * time.Millisecond, 600 * time.Millisecond}[r.IntN(3)], r.IntN(4) == 0
	var writer *simWriter
	w.locked(func() { writer = w.begin() })
	for n := range 1 + r.IntN(5) {
		row, key := &simRow{poison: r.IntN(20) == 0}, r.IntN(5)
		row.ID, row.Topic = fmt.Sprintf("%d.%d", id, n), "t"
		row.Key, row.HasKey, row.Lane = strconv.Itoa(key), true, key%simLanes
		if schedules {
			row.DueAt = time.Now().Add(upTo(r, 2*time.Second) - time.Second/2)
		}
		w.locked(func() {
			w.lastSeq += slowWriterSeqs * r.Int64N(2) // the gap stands for other destinations' rows
			w.draw(writer, row, "pending")
		})
		time.Sleep(upTo(r, pace))
	}
	w.locked(func() { w.end(writer, r.IntN(8) > 0) })
}

// writeSteadily commits a row every few ms, which makes claims stay. Commits overtake each other.
func (w *world) writeSteadily(r *rand.Rand) {
	time.Sleep(upTo(r, stormTime))
	var open sync.WaitGroup
	defer open.Wait()
	for n := range r.IntN(80) {
		row, key, lasts := &simRow{poison: r.IntN(50) == 0}, r.IntN(9), upTo(r, 10*time.Millisecond)
		row.ID, row.Topic = fmt.Sprint("steady.", n), []string{"t", unbound}[r.IntN(8)/7]
		row.Key, row.HasKey, row.Lane = strconv.Itoa(key), true, key%simLanes
		w.locked(func() {
			writer := w.begin()
			w.draw(writer, row, "pending")
			open.Go(func() {
				time.Sleep(lasts)
				w.locked(func() { w.end(writer, true) })
			})
		})
		time.Sleep(upTo(r, 10*time.Millisecond))
	}
}

// writeHotKeys commits backlogs of single keys, some of them spread over more seqs than a cursor's step.
func (w *world) writeHotKeys(r *rand.Rand) {
	for burst := range r.IntN(4) {
		time.Sleep(upTo(r, stormTime/2))
		w.locked(func() {
			writer, key := w.begin(), r.IntN(5)
			for n := range r.IntN(40) {
				row := &simRow{}
				row.ID, row.Topic = fmt.Sprintf("hot.%d.%d", burst, n), "t"
				row.Key, row.HasKey, row.Lane = strconv.Itoa(key), true, key%simLanes
				w.lastSeq += cursorStep * (r.Int64N(8) / 7)
				w.draw(writer, row, "pending")
			}
			w.end(writer, true)
		})
	}
}

func (w *world) crashDatabase(r *rand.Rand) {
	if !w.calm && r.IntN(3) == 0 {
		time.Sleep(upTo(r, stormTime))
		w.locked(w.crash)
	}
}

// operator is a command's link to the database. It can fail like a relay's, which ends the command.
func (w *world) operator() *simNode { return &simNode{world: w, number: 255} }

func (w *world) replayAtTimes(ctx context.Context, r *rand.Rand) {
	for range r.IntN(30) {
		time.Sleep(upTo(r, stormTime/10))
		_ = w.operator().replay(ctx, r.IntN(simLanes), func(*simRow) bool { return r.IntN(3) > 0 })
	}
}

func (w *world) pauseAtTimes(ctx context.Context, r *rand.Rand) {
	for range r.IntN(4) {
		time.Sleep(upTo(r, stormTime/2))
		err := w.operator().pause(ctx, simLanes)
		w.locked(func() { w.halted = err == nil })
		time.Sleep(upTo(r, stormTime/6))
		w.locked(func() { w.halted, w.paused = false, false })
	}
}

// operate discards dead rows, or mends and retries them. It does so by hand, which leaves work for the rescuer.
func (w *world) operate(ctx context.Context, r *rand.Rand) {
	for wait.For(ctx, upTo(r, time.Second)) == nil {
		w.locked(func() {
			for _, row := range w.rows {
				if row.status == "dead" {
					row.status, row.poison, row.Attempts = []string{"retrying", "discarded"}[r.IntN(2)], false, 0
				}
			}
		})
	}
}

// serve runs one relay after another. During the storm each is soon stopped or killed.
func (w *world) serve(ctx context.Context, r *rand.Rand, number int, pipelines bool) {
	for wait.For(ctx, upTo(r, 50*time.Millisecond)) == nil {
		node := &simNode{world: w, number: number}
		relay := assemble(Config{
			Sink: simSink{node, pipelines}, Logger: quiet,
			PollOnly: true, PollInterval: 100 * time.Millisecond, Retention: RetainForever, AtMostOnce: w.atMostOnce,
			Workers: []int{1, 4, 32}[r.IntN(3)], BatchSize: 1 + r.IntN([]int{12, 300}[r.IntN(2)]), ClaimTimeout: time.Second,
			MaxAttempts: 2, RetryMin: 30 * time.Millisecond, RetryMax: time.Second,
			jitter: func() float64 { return node.dice("jitter", 0).Float64() },
		}.withDefaults(), node, func() {})
		// The scheduler would choose between this signal and its timer by a chance that no seed fixes.
		relay.dispatcher.newRows, relay.dispatcher.template.routes.back = nil, nil
		relay.dispatcher.template.policy.Crowded = func(sinks.Route) bool { return number != 1 }

		life, end := context.WithCancel(ctx)
		if after, kill := upTo(r, 2*stormTime), !w.calm && r.IntN(2) == 0; after < time.Until(w.stormEnd) {
			time.AfterFunc(after, func() {
				w.locked(func() { node.killed = kill })
				end()
			})
		}
		w.check(relay.Run(life) == nil, "Run failed")
		end()
	}
}

// simNode is one relay process's link to the world.
type simNode struct {
	database // what the simulation never calls
	world    *world
	number   int
	killed   bool
}

// dice depends on who asks and when, and not on the order in which goroutines run.
func (n *simNode) dice(step string, lane int) *rand.Rand {
	h := fnv.New64a()
	_, _ = h.Write([]byte(step))
	return rand.New(rand.NewPCG(n.world.seed<<16|uint64(n.number<<8|lane), h.Sum64()^uint64(time.Now().UnixNano())))
}

func (n *simNode) stormy() bool { return !n.world.calm && time.Now().Before(n.world.stormEnd) }

// statements runs each after a delay. During the storm the link may fail, or
// the relay freeze for longer than its claim lasts and then carry on.
func (n *simNode) statements(ctx context.Context, step string, lane int, statements ...func()) (err error) {
	r := n.dice(step, lane)
	for _, statement := range statements {
		if err := ctx.Err(); err != nil {
			return err
		}
		delay := time.Microsecond + upTo(r, []time.Duration{time.Millisecond, 15 * time.Millisecond}[r.IntN(2)])
		if n.stormy() && r.IntN(200) == 0 {
			delay += time.Second
		}
		if !n.world.instant {
			time.Sleep(delay)
		}
		n.world.locked(func() {
			if n.killed || (n.stormy() && r.IntN(100) == 0) {
				err = errors.New("the link failed")
				return
			}
			statement()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

type simSink struct {
	node      *simNode
	pipelines bool
}

func (simSink) Ready(context.Context) error { return nil }
func (simSink) Close() error                { return nil }
func (s simSink) PipelinesKeys() bool       { return s.pipelines }

func (s simSink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	n, results := s.node, make([]sinks.Result, len(batch))
	r := n.dice("outcomes "+batch[0].ID, 0)
	err := n.statements(ctx, "publish "+batch[0].ID, 0, func() {
		failed := map[string]bool{}
		for i, m := range batch {
			replay, _ := strconv.Atoi(header(m, sinks.HeaderReplay))
			row := n.world.byID[m.ID]
			n.world.try(row.sendings[replay])
			switch {
			case failed[m.Key] && s.pipelines:
			case row.poison:
				results[i].Outcome = sinks.Invalid
			case n.stormy() && m.Topic == unbound:
				results[i] = sinks.Result{Outcome: sinks.Refused, Err: sinks.ErrNoRoute}
			case n.stormy() && r.IntN(6) == 0:
				results[i].Outcome = []sinks.Outcome{sinks.Unknown, sinks.Refused, sinks.PushedBack}[r.IntN(3)]
			default:
				results[i].Outcome = sinks.Confirmed
				n.world.arrive(row.sendings[replay])
			}
			failed[m.Key] = failed[m.Key] || results[i].Outcome != sinks.Confirmed
		}
	}, func() {}) // the confirms' way back
	if err != nil {
		return slices.Repeat([]sinks.Result{{Err: err}}, len(batch))
	}
	return results
}

// The invariants follow. Beside them, simulate demands that every row becomes final.

// try is for each message that reaches the broker, whatever comes of it.
func (w *world) try(s *simSending) {
	row := s.row
	s.tries++
	w.check(!time.Now().Before(row.DueAt), "%s was published before it was due", row.ID)
	// A relay that has lost its claim unawares can still publish, so this needs calm.
	w.check(!w.halted || !w.calm, "%s was published during a pause", row.ID)
	if w.atMostOnce {
		tries := 0
		for _, each := range row.sendings {
			tries += each.tries
		}
		w.check(row.status == "unconfirmed", "%s was published while %s, so a crash would repeat it", row.ID, row.status)
		w.check(tries <= 1+row.Replays, "%s was published %d times with %d replays", row.ID, tries, row.Replays)
	}
}

func (w *world) arrive(s *simSending) {
	row := s.row
	w.arrivals = append(w.arrivals, row.ID+" at "+time.Until(w.stormEnd).String())
	w.check(s.copies == 0 || !w.calm, "%s arrived twice without any fault", row.ID)
	if s.copies++; s.copies > 1 || row.status == "discarded" {
		return
	}
	for _, earlier := range s.follows {
		w.check(earlier.copies > 0 || earlier.row.status == "discarded" || earlier.row.status == "unconfirmed",
			"%s arrived before %s, which is %s", row.ID, earlier.row.ID, earlier.row.status)
	}
}

func (w *world) checkSent(row *simRow) {
	w.check(row.sendings[row.Replays].copies > 0, "%s is marked sent, but never arrived as replay %d", row.ID, row.Replays)
	w.check(!w.halted, "%s was marked sent during a pause", row.ID)
}

func (w *world) checkLosses() {
	for _, row := range w.rows {
		w.check(row.status != "unconfirmed" || (w.atMostOnce && (!w.calm || row.poison)), "%s was given up without any fault", row.ID)
	}
}
