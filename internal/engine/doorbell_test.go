package engine

import (
	"context"
	"math/rand/v2"
	"net/url"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// With this poll interval, only the doorbell can make a message arrive in time.
const never = time.Hour

func (r *rig) doorbellHolders() int64 {
	return r.number(`SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND objid = 1
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`)
}

// throughProxy returns the rig's database address by way of a proxy.
func (r *rig) throughProxy() (string, *testenv.Proxy) {
	address, err := url.Parse(r.url)
	require.NoError(r.t, err)
	proxy := testenv.NewProxy(r.t, address.Host)
	address.Host = proxy.Addr()
	return address.String(), proxy
}

func TestNoWakeUpIsLostWhileRelaysFallAsleep(t *testing.T) {
	r := newRig(t)
	destinations := []string{"a", "a", "b", "c"}
	for _, destination := range destinations {
		relay := r.start(Config{Destination: destination, PollInterval: never})
		r.await("the listener", relay.bell.listening.Load)
	}
	random := rand.New(rand.NewPCG(1, 0))
	aroundSleep := func() { time.Sleep(time.Duration(random.Int64N(int64(3 * quietTime)))) }
	for i := range 60 {
		aroundSleep()
		tx, err := r.db.Begin(t.Context())
		require.NoError(t, err)
		_, err = tx.Exec(t.Context(), `INSERT INTO outbox.messages (topic, destination) VALUES ('t', $1)`,
			destinations[random.IntN(len(destinations))])
		require.NoError(t, err)
		if random.IntN(2) == 0 {
			aroundSleep()
		}
		require.NoError(t, tx.Commit(t.Context()))
		r.awaitArrivals(i + 1)
	}
}

func TestASilentWriterKeepsTheRelayAwake(t *testing.T) {
	r := newRig(t)
	tx := r.begin(`INSERT INTO outbox.messages (topic) VALUES ('t')`) // no relay yet, so it will not notify
	relay := r.start(Config{PollInterval: never})
	r.await("the listener", relay.bell.listening.Load)
	r.awaitRounds(2*int64(quietTime/shortestPoll), &r.sink.polls) // well past its first wish to sleep
	assert.Zero(t, r.doorbellHolders())

	require.NoError(t, tx.Commit(t.Context()))
	r.awaitArrivals(1)
	r.await("the relay to sleep", func() bool { return r.doorbellHolders() == 1 })
}

func TestWritersNotifyOnlyWhileARelaySleeps(t *testing.T) {
	r := newRig(t)
	spy, err := pgx.Connect(t.Context(), r.url)
	require.NoError(t, err)
	defer func() { _ = spy.Close(context.Background()) }()
	_, err = spy.Exec(t.Context(), `LISTEN outbox`)
	require.NoError(t, err)
	ringsOfOneInsert := func() (rings int) {
		r.insert("t", "k", "x")
		r.exec(`NOTIFY outbox, 'end'`)
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		for {
			n, err := spy.WaitForNotification(ctx)
			require.NoError(t, err)
			switch n.Payload {
			case "end":
				return rings
			case "":
				rings++
			}
		}
	}
	assert.Zero(t, ringsOfOneInsert(), "with no relay")

	polling := r.start(Config{PollOnly: true})
	r.awaitArrivals(1)
	assert.Zero(t, ringsOfOneInsert(), "with a relay that only polls")
	r.awaitRows(2, `status = 'sent'`)
	polling.stop()

	listening := r.start(Config{})
	r.await("the relay to sleep", func() bool { return r.doorbellHolders() == 1 })
	assert.Equal(t, 1, ringsOfOneInsert())
	listening.stop()
	r.await("the lock to go", func() bool { return r.doorbellHolders() == 0 })
	assert.Zero(t, ringsOfOneInsert(), "after the relay stopped")
}

func TestARelayTakesTheDoorbellOverFromOneThatStops(t *testing.T) {
	r := newRig(t)
	first := r.start(Config{Destination: "other", PollInterval: never})
	r.await("the first to sleep", first.bell.armed.Load)
	second := r.start(Config{PollInterval: never})
	r.await("the second to sleep", second.bell.armed.Load)
	first.stop()
	r.insert("t", "k", "x")
	r.awaitArrivals(1)
}

func TestABlackholedListenerLosesTheLockAndComesBack(t *testing.T) {
	r := newRig(t)
	address, proxy := r.throughProxy()
	relay := r.start(Config{ListenDatabaseURL: address, ClaimTimeout: 3 * time.Second})
	r.await("the relay to sleep", func() bool { return r.doorbellHolders() == 1 })

	proxy.Freeze()
	r.insert("t", "k", "by polling")
	r.awaitArrivals(1)
	r.await("writers to be left in peace", func() bool { return r.doorbellHolders() == 0 })
	r.await("the relay to notice", func() bool { return !relay.bell.listening.Load() })

	proxy.Thaw()
	r.await("the relay to sleep again", func() bool { return r.doorbellHolders() == 1 })
}

func TestAListenerOnAnotherDatabaseIsNotTrusted(t *testing.T) {
	r := newRig(t)
	relay := r.start(Config{PollOnly: true})
	wrong := relay.bell.address
	wrong.URL = testenv.SharedPostgres(t).NewDatabase(t)
	_, err := relay.db.Listen(t.Context(), wrong, time.Minute)
	assert.ErrorContains(t, err, "test notification did not arrive")
}

func TestAnIdleRelayTakesNoTransactionIDs(t *testing.T) {
	r, _ := newRigWithOwnServer(t, "autovacuum=off")
	relay := r.start(Config{PollInterval: 10 * time.Millisecond, Retention: time.Millisecond, ClaimTimeout: 10 * time.Second})
	r.await("the relay to sleep", relay.bell.armed.Load)
	r.await("the relay to be ready", func() bool { return relay.Ready() == nil })

	const nextXID = `SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint`
	before := r.number(nextXID)
	jobs := relay.rounds
	r.awaitRounds(1, &r.sink.polls, &jobs.scheduler, &jobs.cleaner, &jobs.rescuer, &jobs.reaper)
	assert.Equal(t, before, r.number(nextXID))
	assert.NoError(t, relay.Live())
}
