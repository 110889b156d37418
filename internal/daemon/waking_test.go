package daemon

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func armed(db session, schema string) bool {
	return db.count(fmt.Sprintf(`SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND classid = %d AND objid = 1 AND mode = 'ExclusiveLock'
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`, pgschema.LockSpace(schema))) == 1
}

func TestTheBellAloneWakesAnOutboxAndNotItsNeighbour(t *testing.T) {
	t.Parallel()
	url, db := withSchemas(t, "outbox", "b")
	sink := &memorySink{}
	r := start(t, Config{Outboxes: selecting(url, "*"), Destinations: to(sink)}, func(d *Daemon) { d.tick = time.Hour })
	r.awaitSleep(2)
	r.currentServers()[0].assignBells()
	eventually(t, "the locks", func() bool { return armed(db, "outbox") && armed(db, "b") })

	for round := 1; round <= 50; round++ {
		db.write("outbox", "default", "a", 1)
		sink.await(t, "a", round)
	}
	for _, tenant := range r.tenants() {
		assert.Equal(t, tenant.installed.Schema == "outbox", tenant.busy.Load() != 0, tenant.name)
	}
	db.write("b", "default", "b", 1)
	sink.await(t, "b", 1)
}

// Without notifications, so that each change has to be noticed.
func TestASleepingOutboxMissesNothing(t *testing.T) {
	t.Parallel()
	cases := map[string]func(t *testing.T, r *running, url string, db session, refusals *atomic.Int32){
		"a writer that commits late": func(t *testing.T, r *running, url string, db session, _ *atomic.Int32) {
			slow := connect(t, url)
			slow.exec(`BEGIN; INSERT INTO a.messages (topic) VALUES ('it')`)
			db.write("a", "default", "later", 1)
			eventually(t, "the later row", func() bool { return db.count(`SELECT count(*) FROM a.messages WHERE status = 'sent'`) == 1 })
			slow.exec(`COMMIT`)
		},
		"a scheduled row": func(_ *testing.T, _ *running, _ string, db session, _ *atomic.Int32) {
			db.exec(`INSERT INTO a.messages (topic, deliver_at) VALUES ('it', now() + interval '2 s')`)
		},
		"a retry": func(_ *testing.T, _ *running, _ string, db session, refusals *atomic.Int32) {
			refusals.Store(2)
			db.exec(`INSERT INTO a.messages (topic) VALUES ('it')`)
		},
		"a dead row that is revived by hand": func(t *testing.T, r *running, _ string, db session, _ *atomic.Int32) {
			db.exec(`INSERT INTO a.messages (topic, status) VALUES ('it', 'dead'); SELECT pg_stat_force_next_flush()`)
			eventually(t, "its count", func() bool {
				backlog, _ := r.Outboxes()[0].Engines[0].Backlog()
				return backlog.Rows["dead"] == 1
			})
			outlastFollowUps(r)
			db.exec(`UPDATE a.messages SET status = 'pending'; SELECT pg_stat_force_next_flush()`)
		},
		"the end of a pause": func(t *testing.T, r *running, _ string, db session, _ *atomic.Int32) {
			store, by := r.Outboxes()[0].DB.Store(), outboxdb.Operator{Name: "a test"}
			_, err := store.Pause(t.Context(), "default", by)
			require.NoError(t, err)
			db.exec(`INSERT INTO a.messages (topic) VALUES ('it'); SELECT pg_stat_force_next_flush()`)
			eventually(t, "the pause", func() bool { return r.Outboxes()[0].Engines[0].State().Paused })
			outlastFollowUps(r)
			db.exec(`DELETE FROM a.pauses; SELECT pg_stat_force_next_flush()`)
		},
	}
	for name, change := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, db := withSchemas(t, "a")
			var refusals atomic.Int32
			sink := &memorySink{before: func(context.Context, []sinks.Message) sinks.Outcome {
				if refusals.Add(-1) >= 0 {
					return sinks.Refused
				}
				return sinks.Confirmed
			}}
			r := start(t, Config{Outboxes: selecting(url, "*"), Destinations: []engine.Config{{Sink: sink, PollOnly: true, Retention: engine.RetainForever}}})
			r.awaitSleep(1)
			change(t, r, url, db, &refusals)
			sink.await(t, "it", 1)
		})
	}
}

// outlastFollowUps waits out the visit for jobs that follows a change, which would find the next change by itself.
func outlastFollowUps(r *running) {
	time.Sleep(6 * time.Second)
	r.awaitSleep(1)
}

func TestRetentionGoesOnInASleepingOutbox(t *testing.T) {
	t.Parallel()
	url, db := withSchemas(t, "a")
	db.write("a", "default", "it", 10)
	start(t, Config{Outboxes: selecting(url, "*"), Destinations: []engine.Config{{Sink: &memorySink{}, Retention: 6 * time.Second}}})
	eventually(t, "the rows to go", func() bool { return db.count(`SELECT count(*) FROM a.messages`) == 0 })
}

// A lock on its tables would put an outbox in trouble if anything read them.
func TestAnIdleOutboxIsNotReadWhileItsNeighbourIsBusy(t *testing.T) {
	t.Parallel()
	url, db := withSchemas(t, "busy", "idle")
	sink := &memorySink{}
	r := start(t, Config{Outboxes: selecting(url, "*"), Destinations: to(sink)})
	r.awaitSleep(2)
	connect(t, url).exec(`BEGIN; LOCK idle.messages, idle.lanes, idle.pauses, idle.epoch`)
	for round, until := 1, time.Now().Add(6*time.Second); time.Now().Before(until); round++ {
		db.write("busy", "default", "busy", 1)
		sink.await(t, "busy", round)
		time.Sleep(100 * time.Millisecond)
	}
	assert.NotContains(t, r.logged(), "lock timeout")
}

func TestTwoDaemonsShareTheOutboxesAndTakeOver(t *testing.T) {
	t.Parallel()
	url, db := withSchemas(t, "a", "b")
	before, end := silence("stuck")
	defer end()
	var stuck atomic.Bool
	first, second := &memorySink{before: func(ctx context.Context, batch []sinks.Message) sinks.Outcome {
		stuck.Store(true)
		return before(ctx, batch)
	}}, &memorySink{}
	one := start(t, Config{Outboxes: selecting(url, "*"), Destinations: []engine.Config{{Sink: first, ShutdownTimeout: time.Second}}})
	eventually(t, "the locks", func() bool { return armed(db, "a") && armed(db, "b") })
	db.write("a", "default", "stuck", 1)
	eventually(t, "the first's claim", stuck.Load)

	two := start(t, Config{Outboxes: selecting(url, "*"), Destinations: to(second)})
	eventually(t, "the second to send too", func() bool {
		db.write("b", "default", "shared", 1)
		return len(second.of("shared")) > 0 && len(first.of("shared")) > 0
	})
	assert.Empty(t, second.of("stuck"))

	require.NoError(t, one.stop())
	second.await(t, "stuck", 1)
	two.awaitSleep(2)
	eventually(t, "the locks to change hands", func() bool { return armed(db, "a") && armed(db, "b") })
}
