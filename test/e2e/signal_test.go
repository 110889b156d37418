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

	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestSIGTERMUnderLoadLeavesNoDuplicates(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		settings := []string{"RELAY_BATCH_SIZE=50", "RELAY_SHUTDOWN_TIMEOUT=2m", "RELAY_CLAIM_TIMEOUT=5m"}
		for range 3 {
			r.KeepBacklog()
			before := r.Count(`status = 'sent'`)
			relay := r.Start(settings...)
			rig.Await(t, "the stream to begin", func() bool { return r.Count(`status = 'sent'`) > before })
			r.SuspendMidBatch(relay)
			require.NoError(t, syscall.Kill(relay.Pid(), syscall.SIGTERM))
			require.NoError(t, syscall.Kill(relay.Pid(), syscall.SIGCONT))
			relay.AwaitCleanExit()

			require.Positive(t, r.Count(`status = 'pending'`), "the signal must come mid-stream")
			r.Messages()
			require.Len(t, r.Arrivals, r.Count(`status = 'sent'`), "all that was published is marked")
		}
		r.Start(settings...)
		assert.Zero(t, r.Audit(0).Duplicates)
	})
}

func TestSIGTERMWhileTheBrokerIsBlockedEndsTheRelay(t *testing.T) {
	setWatermark := func(fraction string) func() error {
		return func() error {
			_, err := rig.SharedRabbitMQ(t).Ctl(context.Background(), "set_vm_memory_high_watermark", fraction)
			return err
		}
	}
	for kind, fault := range map[string]struct{ block, unblock func() error }{
		rig.RabbitMQ: {setWatermark("0"), setWatermark("0.6")},
		rig.Kafka:    {rig.SharedKafka(t).Freeze, rig.SharedKafka(t).Thaw},
	} {
		t.Run(kind, func(t *testing.T) {
			r := rig.New(t, kind)
			// Only the grace period can end a publish before the test gives up.
			relay := r.Start("RELAY_SHUTDOWN_TIMEOUT=1s", "RELAY_CLAIM_TIMEOUT=1h")
			r.Commit(rig.Spread(10, "k", 10)...)
			r.Audit(0)

			unblock := sync.OnceValue(fault.unblock)
			t.Cleanup(func() { assert.NoError(t, unblock()) })
			require.NoError(t, fault.block())
			r.Commit(rig.Spread(200, "k", 10)...)
			rig.Await(t, "the relay to run into the block", func() bool { return r.HoldsClaim(relay) || !relay.OK("/readyz") })
			t.Logf("a batch is in flight: %t", r.HoldsClaim(relay))
			require.NoError(t, syscall.Kill(relay.Pid(), syscall.SIGTERM))
			relay.AwaitCleanExit()
			require.Positive(t, r.Count(`status <> 'sent'`), "the broker must have been blocked")
			assert.Zero(t, r.Count(`attempts > 0`))

			require.NoError(t, unblock())
			r.Start()
			r.Audit(0)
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
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		const writers, kills = 3, 12
		t.Logf("TEST_SEED=%d", seed)
		var stop atomic.Bool
		var writing errgroup.Group
		t.Cleanup(func() { stop.Store(true); _ = writing.Wait() })
		for n := range uint64(writers) {
			keyPrefix := fmt.Sprintf("writer%d-", n)
			r.Commit(rig.Spread(1000, keyPrefix, keysPerWriter)...)
			writing.Go(func() error { return writeLive(r, &stop, keyPrefix, rand.New(rand.NewPCG(seed, n))) })
		}

		random := rand.New(rand.NewPCG(seed, writers))
		start := func() *rig.Relay { return r.Start("RELAY_BATCH_SIZE=100", "RELAY_WORKERS=2") }
		relays := []*rig.Relay{start(), start(), start()}
		// A duplicate proves that a kill fell between a publish and its mark.
		killed := 0
		for ; killed < kills || len(r.Arrivals) == distinctArrivals(r); killed++ {
			require.Less(t, killed, 10*kills, "no kill interrupted a publish")
			time.Sleep(time.Duration(random.IntN(200)) * time.Millisecond)
			victim := random.IntN(len(relays))
			r.SuspendMidBatch(relays[victim])
			require.NoError(t, syscall.Kill(relays[victim].Pid(), syscall.SIGKILL))
			relays[victim] = start()
			if killed >= kills-1 {
				r.Messages()
			}
		}
		stop.Store(true)
		require.NoError(t, writing.Wait())

		verdict := r.Audit(0)
		t.Logf("%d kills: %s", killed, verdict)
		assert.Positive(t, verdict.RolledBack)
		assert.Zero(t, r.Count(`attempts > 0`))
	})
}

func distinctArrivals(r *rig.Rig) int { return audit.Judge(&r.Log, r.Arrivals, nil).Arrived }

const keysPerWriter = 20

// writeLive writes keys that are its own. It keeps transactions open for a
// while, so that they commit out of turn, and rolls every fifth back.
func writeLive(r *rig.Rig, stop *atomic.Bool, keyPrefix string, random *rand.Rand) error {
	ctx := context.Background()
	for n := 0; !stop.Load(); n++ {
		rows := rig.Spread(1+random.IntN(5), "", 1)
		for i := range rows {
			rows[i].Key = fmt.Sprint(keyPrefix, random.IntN(keysPerWriter))
		}
		w, err := r.TryBegin(ctx)
		if err != nil {
			return err
		}
		if _, err := w.Insert(ctx, rows...); err != nil {
			_ = w.Rollback(ctx)
			return err
		}
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		fate := audit.Committed
		if n%5 == 0 {
			fate = audit.RolledBack
		}
		if err := w.End(ctx, fate); err != nil {
			return err
		}
	}
	return nil
}
