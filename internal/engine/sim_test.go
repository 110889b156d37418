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

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/sinks"
)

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

const stormTime = 3 * time.Second

// world is the database, the broker and the record of one run.
type world struct {
	t        *testing.T
	seed     uint64
	calm     bool // no faults, so no duplicates either
	stormEnd time.Time

	mu       sync.Mutex
	rows     []*simRow // in seq order
	byID     map[string]*simRow
	writers  []*simWriter
	lanes    [outboxdb.Lanes]simLane
	lastSeq  int64
	epoch    int
	arrivals []string
}

// simulate returns every arrival, with its time.
func simulate(t *testing.T, seed uint64) []string {
	w := &world{seed: seed, calm: seed%5 == 0, byID: map[string]*simRow{}}
	synctest.Test(t, func(t *testing.T) {
		w.t, w.stormEnd = t, time.Now().Add(stormTime)
		random := rand.New(rand.NewPCG(seed, 0))
		ctx, stop := context.WithCancel(t.Context())
		var storm, relays sync.WaitGroup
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
		for id := range uint64(25) {
			actor(&storm, func(r *rand.Rand) { w.write(r, id) })
		}
		actor(&storm, w.crashDatabase)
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
			if !slices.Contains([]string{"sent", "discarded", "rolled back"}, row.status) {
				what = row.ID + " is " + row.status
			}
		}
	})
	return what
}

// write is one transaction. Some stay open long, and some roll back.
func (w *world) write(r *rand.Rand, id uint64) {
	time.Sleep(upTo(r, stormTime))
	writer, pace := &simWriter{id: id}, []time.Duration{time.Millisecond, 20 * time.Millisecond, 600 * time.Millisecond}[r.IntN(3)]
	w.locked(func() { w.writers = append(w.writers, writer) })
	for n := range 1 + r.IntN(5) {
		w.locked(func() {
			if !slices.Contains(w.writers, writer) {
				return
			}
			key := r.IntN(5)
			w.lastSeq += 1 + slowWriterSeqs*r.Int64N(2) // the gap stands for other destinations' rows
			row := &simRow{status: "open", poison: r.IntN(20) == 0}
			row.ID, row.Topic, row.Seq = fmt.Sprintf("%d.%d", id, n), "t", w.lastSeq
			row.Key, row.HasKey, row.Lane = strconv.Itoa(key), true, key%3
			for _, other := range w.rows {
				if other.Key == row.Key && (other.status != "open" || slices.Contains(writer.rows, other)) {
					row.follows = append(row.follows, other)
				}
			}
			writer.rows, w.rows, w.byID[row.ID] = append(writer.rows, row), append(w.rows, row), row
		})
		time.Sleep(upTo(r, pace))
	}
	w.locked(func() { w.end(writer, r.IntN(8) > 0) })
}

func (w *world) end(writer *simWriter, commit bool) {
	for _, row := range writer.rows {
		row.status = map[bool]string{true: "pending", false: "rolled back"}[commit]
	}
	writer.rows = nil
	w.writers = slices.DeleteFunc(w.writers, func(o *simWriter) bool { return o == writer })
}

// crashDatabase also turns the sequence back to the last committed row.
func (w *world) crashDatabase(r *rand.Rand) {
	if w.calm || r.IntN(3) > 0 {
		return
	}
	time.Sleep(upTo(r, stormTime))
	w.locked(func() {
		for len(w.writers) > 0 {
			w.end(w.writers[0], false)
		}
		w.rows = slices.DeleteFunc(w.rows, func(row *simRow) bool { return row.status == "rolled back" })
		w.epoch, w.lastSeq = w.epoch+1, 0
		for _, row := range w.rows {
			w.lastSeq = row.Seq
		}
	})
}

// operate discards dead rows, or mends and retries them.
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
			Sink: simSink{node, pipelines}, Logger: slog.New(slog.DiscardHandler),
			PollOnly: true, PollInterval: 100 * time.Millisecond, Retention: RetainForever,
			Workers: []int{1, 4, 32}[r.IntN(3)], BatchSize: 1 + r.IntN(12), ClaimTimeout: time.Second,
			MaxAttempts: 2, RetryMin: 30 * time.Millisecond, RetryMax: time.Second,
			jitter: func() float64 { return node.dice("jitter", 0).Float64() },
		}.withDefaults(), node, func() {})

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
		time.Sleep(delay)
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
			switch row := n.world.byID[m.ID]; {
			case failed[m.Key] && s.pipelines:
			case row.poison:
				results[i].Outcome = sinks.Invalid
			case n.stormy() && r.IntN(6) == 0:
				results[i].Outcome = []sinks.Outcome{sinks.Unknown, sinks.Refused, sinks.PushedBack}[r.IntN(3)]
			default:
				results[i].Outcome = sinks.Confirmed
				n.world.arrive(row)
			}
			failed[m.Key] = failed[m.Key] || results[i].Outcome != sinks.Confirmed
		}
	}, func() {}) // the confirms' way back
	if err != nil {
		return slices.Repeat([]sinks.Result{{Err: err}}, len(batch))
	}
	return results
}

func (w *world) arrive(row *simRow) {
	w.arrivals = append(w.arrivals, row.ID+" at "+time.Until(w.stormEnd).String())
	w.check(row.copies == 0 || !w.calm, "%s arrived twice without any fault", row.ID)
	if row.copies++; row.copies > 1 || row.status == "discarded" {
		return
	}
	for _, earlier := range row.follows {
		w.check(earlier.copies > 0 || earlier.status == "discarded" || earlier.status == "rolled back",
			"%s arrived before %s, which is %s", row.ID, earlier.ID, earlier.status)
	}
}
