package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/audit"
)

// keepBacklog makes sure that relays have work for some time.
func (r *rig) keepBacklog() {
	r.t.Helper()
	if r.count(`status = 'pending'`) < 1000 {
		r.commit(spread(1500, "backlog", 150)...)
	}
}

// holdsClaim reports whether the relay has lanes locked.
func (r *rig) holdsClaim(p *relay) bool {
	r.t.Helper()
	return value[bool](r, `SELECT EXISTS (SELECT FROM outbox.lanes l JOIN pg_stat_activity a ON a.backend_xid = l.xmax
		WHERE a.usename = $1 AND a.state = 'idle in transaction')`, p.name)
}

// suspendMidBatch stops the relay's process at a moment when it holds a claim,
// so that the next signal is sure to find work in flight.
func (r *rig) suspendMidBatch(p *relay) {
	r.t.Helper()
	await(r.t, "the relay to hold a claim", func() bool {
		p.requireRunning()
		r.keepBacklog()
		require.NoError(r.t, syscall.Kill(p.Pid(), syscall.SIGSTOP))
		if r.holdsClaim(p) {
			return true
		}
		require.NoError(r.t, syscall.Kill(p.Pid(), syscall.SIGCONT))
		return false
	})
}

func TestSIGTERMUnderLoadLeavesNoDuplicates(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		settings := []string{"RELAY_BATCH_SIZE=50", "RELAY_SHUTDOWN_TIMEOUT=2m", "RELAY_CLAIM_TIMEOUT=5m"}
		for range 3 {
			r.keepBacklog()
			before := r.count(`status = 'sent'`)
			relay := r.start(settings...)
			await(t, "the stream to begin", func() bool { return r.count(`status = 'sent'`) > before })
			r.suspendMidBatch(relay)
			require.NoError(t, syscall.Kill(relay.Pid(), syscall.SIGTERM))
			require.NoError(t, syscall.Kill(relay.Pid(), syscall.SIGCONT))
			relay.awaitCleanExit()

			require.Positive(t, r.count(`status = 'pending'`), "the signal must come mid-stream")
			r.messages()
			require.Len(t, r.arrivals, r.count(`status = 'sent'`), "all that was published is marked")
		}
		r.start(settings...)
		assert.Zero(t, r.audit(0).Duplicates)
	})
}

func TestSIGTERMWhileTheBrokerIsBlockedEndsTheRelay(t *testing.T) {
	setWatermark := func(fraction string) func() error {
		return func() error {
			_, err := started(t, startRabbitMQ).Ctl(context.Background(), "set_vm_memory_high_watermark", fraction)
			return err
		}
	}
	for kind, fault := range map[string]struct{ block, unblock func() error }{
		rabbitMQ: {setWatermark("0"), setWatermark("0.6")},
		kafka:    {started(t, startKafka).Freeze, started(t, startKafka).Thaw},
	} {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t, kind)
			// Only the grace period can end a publish before the test gives up.
			relay := r.start("RELAY_SHUTDOWN_TIMEOUT=1s", "RELAY_CLAIM_TIMEOUT=1h")
			r.commit(spread(10, "k", 10)...)
			r.audit(0)

			unblock := sync.OnceValue(fault.unblock)
			t.Cleanup(func() { assert.NoError(t, unblock()) })
			require.NoError(t, fault.block())
			r.commit(spread(200, "k", 10)...)
			await(t, "the relay to run into the block", func() bool { return r.holdsClaim(relay) || !relay.ok("/readyz") })
			t.Logf("a batch is in flight: %t", r.holdsClaim(relay))
			require.NoError(t, syscall.Kill(relay.Pid(), syscall.SIGTERM))
			relay.awaitCleanExit()
			require.Positive(t, r.count(`status <> 'sent'`), "the broker must have been blocked")
			assert.Zero(t, r.count(`attempts > 0`))

			require.NoError(t, unblock())
			r.start()
			r.audit(0)
		})
	}
}

func TestRelaysKilledAtRandomLoseAndReorderNothing(t *testing.T) {
	seed := rand.Uint64()
	if text := os.Getenv("TEST_SEED"); text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		require.NoError(t, err, "TEST_SEED")
	}
	onEachBroker(t, func(t *testing.T, r *rig) {
		const writers, kills = 3, 12
		t.Logf("TEST_SEED=%d", seed)
		var stop atomic.Bool
		var writing errgroup.Group
		t.Cleanup(func() { stop.Store(true); _ = writing.Wait() })
		for n := range uint64(writers) {
			keyPrefix := fmt.Sprintf("writer%d-", n)
			r.commit(spread(1000, keyPrefix, keysPerWriter)...)
			writing.Go(func() error { return r.writeLive(&stop, keyPrefix, rand.New(rand.NewPCG(seed, n))) })
		}

		random := rand.New(rand.NewPCG(seed, writers))
		start := func() *relay { return r.start("RELAY_BATCH_SIZE=100", "RELAY_WORKERS=2") }
		relays := []*relay{start(), start(), start()}
		// A duplicate proves that a kill fell between a publish and its mark.
		killed := 0
		for ; killed < kills || len(r.arrivals) == r.distinctArrivals(); killed++ {
			require.Less(t, killed, 10*kills, "no kill interrupted a publish")
			time.Sleep(time.Duration(random.IntN(200)) * time.Millisecond)
			victim := random.IntN(len(relays))
			r.suspendMidBatch(relays[victim])
			require.NoError(t, syscall.Kill(relays[victim].Pid(), syscall.SIGKILL))
			relays[victim] = start()
			if killed >= kills-1 {
				r.messages()
			}
		}
		stop.Store(true)
		require.NoError(t, writing.Wait())

		verdict := r.audit(0)
		t.Logf("%d kills: %s", killed, verdict)
		assert.Positive(t, verdict.RolledBack)
		assert.Zero(t, r.count(`attempts > 0`))
	})
}

func (r *rig) distinctArrivals() int { return audit.Judge(&r.log, r.arrivals, nil).Arrived }

const keysPerWriter = 20

// writeLive writes keys that are its own. It keeps transactions open for a
// while, so that they commit out of turn, and rolls every fifth back.
func (r *rig) writeLive(stop *atomic.Bool, keyPrefix string, random *rand.Rand) error {
	ctx := context.Background()
	for n := 0; !stop.Load(); n++ {
		rows := spread(1+random.IntN(5), "", 1)
		for i := range rows {
			rows[i].key = fmt.Sprint(keyPrefix, random.IntN(keysPerWriter))
		}
		w, err := r.tryBegin(ctx)
		if err != nil {
			return err
		}
		if _, err := w.insert(ctx, rows...); err != nil {
			_ = w.Rollback(ctx)
			return err
		}
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		fate := audit.Committed
		if n%5 == 0 {
			fate = audit.RolledBack
		}
		if err := w.end(ctx, fate); err != nil {
			return err
		}
	}
	return nil
}
