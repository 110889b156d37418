//go:build faults

package faults

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// doorbellHeldSQL tells whether writers have to notify.
const doorbellHeldSQL = `SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND granted
	AND classid = 1869968482 AND objid = 1 AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))`

const shortClaims = "RELAY_CLAIM_TIMEOUT=5s"

// silenced is a relay with a way to make it fall silent without closing its connections.
type silenced struct {
	*rig.Relay
	silence, resume func()
}

// suspendable signals the process itself. Freeze would look for its children
// too, which on a busy machine takes longer than a claim waits for a lock.
func suspendable(r *rig.Rig, relay *rig.Relay) silenced {
	sender := func(signal syscall.Signal) func() {
		return func() { require.NoError(r.T, syscall.Kill(relay.Pid(), signal)) }
	}
	return silenced{relay, sender(syscall.SIGSTOP), sender(syscall.SIGCONT)}
}

var silences = map[string]func(r *rig.Rig, settings ...string) silenced{
	"SIGSTOP": func(r *rig.Rig, settings ...string) silenced { return suspendable(r, r.Start(settings...)) },
	"blackhole": func(r *rig.Rig, settings ...string) silenced {
		proxy := testenv.NewProxy(r.T, testenv.SharedPostgres(r.T).Addr())
		return silenced{r.StartVia(proxy.Addr(), settings...), proxy.Freeze, proxy.Thaw}
	},
}

func TestAKilledRelayIsReplacedWithoutWaitingForItsClaims(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		first := r.Start("RELAY_CLAIM_TIMEOUT=1h")
		r.SuspendMidBatch(first)
		r.Start("RELAY_CLAIM_TIMEOUT=1h").AwaitReady()
		require.NoError(t, first.Kill())
		flow(r)
	})
}

// takeOver has another relay send everything, and then lets the silent one
// come back to a claim that it has lost.
func takeOver(r *rig.Rig, first silenced) {
	second := r.Start()
	flow(r)
	first.resume()
	stop(second)
	flow(r)
	first.AwaitReady()
	assert.Zero(r.T, r.Count(`attempts > 0`))
}

func TestASilentRelayLosesItsClaimsAndComesBackHarmless(t *testing.T) {
	t.Parallel()
	for name, start := range silences {
		t.Run(name, func(t *testing.T) {
			rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
				first := start(r, shortClaims, "RELAY_BATCH_SIZE=100")
				r.SuspendMidBatch(first.Relay)
				require.NoError(t, first.Thaw())
				rig.Await(t, "silence to fall on a claim", func() bool {
					r.KeepBacklog()
					first.silence()
					time.Sleep(100 * time.Millisecond) // for a commit that was on its way
					if r.HoldsClaim(first.Relay) {
						return true
					}
					first.resume()
					return false
				})
				takeOver(r, first)
			})
		})
	}
}

// The server's idle timeout does not end a backend that is stuck sending.
func TestARelayThatFallsSilentWhileReadingALargeBatchLosesIt(t *testing.T) {
	t.Parallel()
	// Each row is within its share of the bytes, and so comes with the claim's first read.
	settings := []string{shortClaims, "RELAY_WORKERS=1", "RELAY_BATCH_BYTES=64MiB", "RELAY_BATCH_SIZE=120"}
	for name, start := range silences {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := rig.New(t, rig.Kafka)
			first := start(r, settings...)
			silenceMidRead(r, first)
			takeOver(r, first)
		})
	}
	t.Run("behind a pooler", func(t *testing.T) {
		t.Parallel()
		r := rig.New(t, rig.Kafka)
		pooler := testenv.NewPgBouncer(t, testenv.SharedPostgres(t))
		first := suspendable(r, r.StartVia(pooler.Addr(), settings...))
		first.Role = pooledRole
		silenceMidRead(r, first)
		takeOver(r, first)
	})
}

// silenceMidRead makes the relay's claim wait for a lock, and lets it go on
// once the relay no longer reads.
func silenceMidRead(r *rig.Rig, first silenced) {
	t := r.T
	flow(r)
	lock := func() *rig.Writer {
		w := r.Begin()
		_, err := w.Exec(t.Context(), `LOCK outbox.lanes IN EXCLUSIVE MODE`)
		require.NoError(t, err)
		return w
	}
	const backendSQL = `SELECT EXISTS (SELECT FROM pg_stat_activity
		WHERE datname = current_database() AND usename = $1 AND pid <> pg_backend_pid() AND state = 'active' AND `
	locker := lock()
	rows := rig.Spread(60, "large", 60)
	for i := range rows {
		rows[i].Text = new(strings.Repeat("x", 512*rig.KiB))
	}
	r.Commit(rows...)
	rig.Await(t, "the server to be stuck sending", func() bool {
		awaitTrue(r, "a claim to wait", backendSQL+`wait_event_type = 'Lock')`, first.Role)
		first.silence()
		require.NoError(t, locker.Rollback(t.Context()))
		stuck := false
		rig.Await(t, "the claim to get as far as it can", func() bool {
			stuck = rig.Value[bool](r, backendSQL+`wait_event = 'ClientWrite')`, first.Role)
			return stuck || !rig.Value[bool](r, backendSQL+`wait_event IS DISTINCT FROM 'ClientRead')`, first.Role)
		})
		if !stuck { // it was only preparing its statements
			locker = lock()
			first.resume()
		}
		return stuck
	})
}

func TestARelayThatFallsSilentAsleepDoesNotLeaveWritersNotifying(t *testing.T) {
	t.Parallel()
	for name, start := range silences {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := rig.New(t, rig.Kafka)
			relay := start(r, shortClaims)
			awaitTrue(r, "the relay to sleep", doorbellHeldSQL)
			relay.silence()
			r.Commit(rig.Spread(200, "k", 50)...)
			awaitTrue(r, "writers to be left in peace", `SELECT NOT (`+doorbellHeldSQL+`)`)
			relay.resume()
			flow(r)
			awaitTrue(r, "the relay to sleep again", doorbellHeldSQL)
		})
	}
}

func TestPollingCoversForABlackholedListener(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.Kafka)
	proxy := testenv.NewProxy(t, testenv.SharedPostgres(t).Addr())
	relay := r.Start("RELAY_LISTEN_DATABASE_URL=" + testenv.Via(r.DatabaseURL, proxy.Addr()))
	// Giving the listener up wakes the relay too, so only a row that goes before that shows a poll.
	rig.Await(t, "a row to go while the relay still trusts its listener", func() bool {
		proxy.Thaw()
		relay.AwaitMetric(1, "outbox_relay_listening")
		awaitTrue(r, "the relay to sleep", doorbellHeldSQL)
		time.Sleep(300 * time.Millisecond) // for its last look
		proxy.Freeze()
		r.Commit(rig.Row{Key: "k0"})
		r.AwaitRows(0, `status <> 'sent'`)
		return relay.Metric("outbox_relay_listening") == 1
	})
	relay.AwaitMetric(0, "outbox_relay_listening")
	flow(r)
	relay.AwaitReady()

	proxy.Thaw()
	relay.AwaitMetric(1, "outbox_relay_listening")
	flow(r)
}
