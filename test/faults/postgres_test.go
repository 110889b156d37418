//go:build faults

package faults

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

const lastSeqSQL = `SELECT last_value FROM outbox.messages_seq_seq`

// reconnect waits until the test's own connections work again.
func reconnect(r *rig.Rig) {
	r.T.Helper()
	r.DB.Reset()
	rig.Await(r.T, "Postgres to answer", func() bool { return r.DB.Ping(r.T.Context()) == nil })
}

func TestARelayOutlivesCrashesAndRestartsOfPostgres(t *testing.T) {
	t.Parallel()
	// Only a commit then writes the log, so an open writer's sequence values can be lost.
	postgres := own(t, testenv.StartPostgres, "fsync=off", "wal_writer_delay=10s", "autovacuum=off")
	r := rig.On(t, postgres.NewOutbox(t), rig.SharedBroker(t, rig.RabbitMQ))
	relay := r.Start(with(fewAttempts, "RELAY_POLL_INTERVAL=20ms")...)
	flow(r)

	rig.Await(t, "a crash to turn the sequence back", func() bool {
		w := r.Begin()
		r.Insert(w, rig.Spread(10, "lost", 10)...)
		_, err := w.Exec(t.Context(), `SELECT nextval('outbox.messages_seq_seq') FROM generate_series(1, 150)`)
		require.NoError(t, err)
		taken := rig.Value[int](r, lastSeqSQL)
		time.Sleep(200 * time.Millisecond) // for the relay to see them

		crashes := strings.Count(postgres.Log(), "reinitializing")
		require.NoError(t, syscall.Kill(int(w.Conn().PgConn().PID()), syscall.SIGKILL))
		rig.Await(t, "crash recovery", func() bool { return strings.Count(postgres.Log(), "reinitializing") > crashes })
		require.Error(t, w.Rollback(t.Context()))
		w.Log.End(audit.RolledBack)
		reconnect(r)
		wentBack := rig.Value[int](r, lastSeqSQL) < taken
		flow(r)
		return wentBack
	})

	for _, end := range []func() error{postgres.Kill, postgres.Stop} {
		r.SuspendMidBatch(relay)
		require.NoError(t, errors.Join(end(), relay.Thaw()))
		relay.AwaitUnready("database")
		require.NoError(t, postgres.Start(t.Context()))
		reconnect(r)
		flow(r)
	}
	assert.Zero(t, r.Count(`attempts > 0`))
	relay.AwaitReady()
}

// pair is a primary with a standby, and a relay that knows both addresses.
type pair struct {
	*rig.Rig
	primary, standby *testenv.Postgres
	relay            *rig.Relay
}

func newPair(t *testing.T) pair {
	primary := own(t, testenv.StartPostgres, "fsync=off")
	r := rig.On(t, primary.NewOutbox(t), rig.SharedBroker(t, rig.RabbitMQ))
	standby := own(t, primary.StartStandby, "fsync=off")
	relay := r.StartVia(primary.Addr()+","+standby.Addr(), fewAttempts...)
	flow(r)
	return pair{r, primary, standby, relay}
}

func (p pair) awaitStandby() {
	written := rig.Value[string](p.Rig, `SELECT pg_current_wal_lsn()::text`)
	awaitTrue(p.Rig, "the standby to catch up", `SELECT EXISTS (SELECT FROM pg_stat_replication WHERE replay_lsn >= $1::text::pg_lsn)`, written)
}

func (p pair) promote() {
	require.NoError(p.T, p.standby.Promote(p.T.Context()))
	p.UseDatabase(testenv.Via(p.DatabaseURL, p.standby.Addr()))
}

func TestNothingIsPublishedFromAReadOnlyServerAndAPromotedOneTakesOver(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	onStandby := p.StartVia(p.standby.Addr(), fewAttempts...)
	sent := len(p.Arrivals)

	// The old primary turns read-only under the relay's open connections.
	last := p.Begin()
	p.Insert(last, rig.Spread(200, "k", 50)...)
	require.NoError(t, p.primary.Exec(t.Context(), "postgres", `ALTER SYSTEM SET default_transaction_read_only = on`))
	p.Exec(`SELECT pg_reload_conf()`)
	awaitTrue(p.Rig, "the setting to hold", `SELECT current_setting('transaction_read_only')::boolean`)
	require.NoError(t, last.End(t.Context(), audit.Committed))
	p.awaitStandby()
	p.relay.AwaitUnready("read.only")
	onStandby.AwaitUnready("read.only")
	time.Sleep(time.Second)
	p.Messages()
	require.Len(t, p.Arrivals, sent, "rows were published that could not be marked")

	p.promote()
	assert.Zero(t, flow(p.Rig).Duplicates)
	onStandby.AwaitReady()
	stop(onStandby)
	flow(p.Rig)
	assert.Zero(t, p.Count(`attempts > 0`))
}

// The new primary hands out seqs again that the relay has long passed.
func TestRowsWrittenAfterALossyFailoverAreNotSkipped(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	p.awaitStandby()
	require.NoError(t, p.standby.Stop())
	p.Commit(rig.Spread(2000, "k", 50)...)
	p.Audit(0)
	passed := rig.Value[int](p.Rig, lastSeqSQL)

	require.NoError(t, errors.Join(p.primary.Kill(), p.standby.Start(t.Context())))
	p.promote()
	flow(p.Rig)
	assert.Less(t, rig.Value[int](p.Rig, lastSeqSQL), passed, "the failover must have lost rows")
	p.relay.AwaitReady()
}

func TestARestoredDumpFlowsWithNoManualStep(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.RabbitMQ)
	later := r.Topic + ".later"
	relay := r.Start(endlessAttempts...)
	flow(r)
	dead := r.Commit(rig.Row{Topic: strings.Repeat("n", 256), Key: "dead"}, rig.Row{Key: "dead"})[0]
	r.Commit(rig.Row{Topic: later, Key: "retrying"}, rig.Row{Key: "retrying"}, rig.Row{DeliverAt: time.Now().Add(time.Hour)})
	r.Audit(5)
	stop(relay)
	r.Commit(rig.Spread(200, "k", 50)...)
	// These are in no writer's log, so the audit fails if one arrives.
	r.Exec(`INSERT INTO outbox.messages (topic, status, closed_at) SELECT $1, unnest('{discarded,expired,unconfirmed}'::text[]), now()`, r.Topic)
	const tableSQL = `SELECT array_agg(m::text ORDER BY seq) FROM outbox.messages m`
	table := rig.Value[[]string](r, tableSQL)
	require.Equal(t, 9, rig.Value[int](r, `SELECT count(DISTINCT status) FROM outbox.messages`))

	cluster := own(t, testenv.StartPostgres, "fsync=off")
	restored := cluster.NewDatabase(t)
	require.NoError(t, cluster.Restore(t.Context(), r.DatabaseURL, restored))
	r.UseDatabase(restored)
	require.Equal(t, table, rig.Value[[]string](r, tableSQL))

	r.Commit(append(rig.Spread(200, "k", 50), rig.Row{Key: "dead"}, rig.Row{Key: "retrying"})...)
	r.Start(endlessAttempts...)
	r.AwaitRows(600, `status = 'sent'`)
	r.AwaitRows(4, `status = 'held'`)

	// The causes of the waiting go away.
	require.NoError(t, r.Broker.AddTopic(t.Context(), later))
	r.Exec(`UPDATE outbox.messages SET topic = $1, status = 'pending' WHERE id = $2`, r.Topic, dead)
	r.Exec(`UPDATE outbox.messages SET deliver_at = now() WHERE status = 'scheduled'`)
	r.AwaitRows(3, `status <> 'sent'`)
	r.Exec(`DELETE FROM outbox.messages WHERE closed_at IS NOT NULL`)
	assert.Zero(t, r.Audit(0).Duplicates)
}

func TestFailingToMarkSendsNoStormOfDuplicates(t *testing.T) {
	t.Parallel()
	for name, trigger := range map[string]string{
		"the update fails": `CREATE TRIGGER fail BEFORE UPDATE ON outbox.messages EXECUTE FUNCTION fail()`,
		"the commit fails": `CREATE CONSTRAINT TRIGGER fail AFTER UPDATE ON outbox.messages
			INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail()`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const rows, failures = 200, 50
			r := rig.New(t, rig.Kafka)
			r.Exec(`CREATE SEQUENCE failures;
				CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM nextval('failures'); RAISE 'disk full'; END$$;` + trigger)
			r.Commit(rig.Spread(rows, "k", 50)...)
			relays := []*rig.Relay{r.Start(fewAttempts...), r.Start(fewAttempts...)}
			awaitTrue(r, "many failures", `SELECT last_value >= $1 FROM failures`, failures)
			relays[0].AwaitUnready("disk full")

			r.Exec(`DROP TRIGGER fail ON outbox.messages`)
			assert.LessOrEqual(t, r.Audit(0).Duplicates, rows, "each relay may send a row once")
		})
	}
}

// The database gets a clock that is two days slow, by functions that hide the
// built-in ones. A relay that went by its own would find everything due or expired.
func TestBackoffStaysAtItsCapByTheDatabasesClock(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.RabbitMQ)
	for _, clock := range []string{"now", "statement_timestamp", "clock_timestamp"} {
		r.Exec(fmt.Sprintf(`CREATE FUNCTION public.%s() RETURNS timestamptz LANGUAGE sql STABLE
			RETURN pg_catalog.%[1]s() - interval '48 hours'`, clock))
	}
	r.Exec(`ALTER DATABASE ` + rig.Value[string](r, `SELECT current_database()`) + ` SET search_path = public, pg_catalog`)
	r.DB.Reset()

	attempts := []int{31, 64, 40_000}
	for _, n := range attempts {
		r.Exec(`UPDATE outbox.messages SET attempts = $1 WHERE id = $2`, n, r.Commit(rig.Row{Topic: r.Topic + ".missing"})[0])
	}
	yesterday := time.Now().Add(-24 * time.Hour)
	r.Commit(rig.Row{DeliverAt: yesterday})
	r.Exec(`UPDATE outbox.messages SET expires_at = $1 WHERE id = $2`, yesterday, r.Commit(rig.Row{})[0])
	start := rig.Value[time.Time](r, `SELECT now()`)
	require.True(t, start.Before(yesterday))

	r.Start("RELAY_MAX_ATTEMPTS=1000000", "RELAY_RETRY_MAX=1h", "RELAY_POLL_INTERVAL=20ms")
	r.Audit(4)
	r.Commit(rig.Row{DeliverAt: start})
	assert.Equal(t, 2, r.Audit(4).Arrived)
	assert.Equal(t, 1, r.Count(`status = 'scheduled'`))
	assert.Equal(t, []int{32, 65, 40_001}, rig.Value[[]int](r, `SELECT array_agg(attempts ORDER BY seq) FROM outbox.messages
		WHERE status = 'retrying' AND next_attempt_at BETWEEN $1::timestamptz + interval '45 min' AND now() + interval '1 hour'`, start))
}
