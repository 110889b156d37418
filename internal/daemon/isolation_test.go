package daemon

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// A claim that is stuck outlasts these tests, so they fail if anything waits behind one.
const forGood = time.Hour

func TestTenantsInTroubleAreNamedAndHoldUpNoOther(t *testing.T) {
	t.Parallel()
	locked := []string{"locked1", "locked2", "locked3", "locked4"}
	url, db := withSchemas(t, append(locked, "old", "well")...)
	db.exec(`ALTER TABLE old.schema_migrations ALTER version SET DEFAULT 2; DELETE FROM old.schema_migrations WHERE version > 2`)
	frozen := testenv.NewProxy(t, testenv.SharedPostgres(t).Addr())
	frozen.Freeze()
	selection, sink := selecting(url, "locked*", "old", "well", "absent"), &memorySink{}
	selection.Shards = func() ([]config.Shard, error) {
		return []config.Shard{{Name: "far", URL: testenv.Via(url, frozen.Addr()) + "&connect_timeout=1"}}, nil
	}
	locker := connect(t, url)
	for _, schema := range locked {
		db.write(schema, "default", "locked", 1)
	}
	locker.exec(`BEGIN; LOCK locked1.messages, locked2.lanes, locked3.schema_migrations; DROP SCHEMA locked4 CASCADE`)
	r := start(t, Config{Outboxes: selection, MaxConnections: 3, Destinations: to(sink)})

	for suffix, cause := range map[string]string{
		"/locked1": "locked the outbox", "/locked2": "locked the outbox", "/locked3": "locked the outbox", "/locked4": "locked the outbox",
		"/old": "relay migrate", "/absent": "relay migrate", "/*": "timeout",
	} {
		r.awaitTrouble(suffix, cause)
		r.awaitLog("level=ERROR", suffix, cause)
	}
	for round := 1; round <= 5; round++ {
		db.write("well", "default", "well", 10)
		sink.await(t, "well", 10*round)
	}
	require.NoError(t, r.Live())
	require.NoError(t, r.Ready())

	locker.exec(`ROLLBACK`)
	eventually(t, "the locked rows", func() bool { return len(sink.of("locked")) == len(locked) })
}

func TestBacklogsLeaveAClaimForAQuietTenant(t *testing.T) {
	t.Parallel()
	behind := []string{"b1", "b2", "b3", "b4"}
	url, db := withSchemas(t, append(behind, "quiet")...)
	for _, schema := range behind {
		db.write(schema, "default", "backlog "+schema, 500)
	}
	before, end := silence("backlog")
	sink := &memorySink{before: before}
	r := start(t, Config{Outboxes: selecting(url, "*"), MaxConnections: 6, Destinations: []engine.Config{{Sink: sink, BatchSize: 50, ClaimTimeout: forGood}}})
	defer end()
	eventually(t, "all to be seen", func() bool {
		return len(r.tenants()) == 5 && r.troubleOf("/b1")+r.troubleOf("/b2")+r.troubleOf("/b3")+r.troubleOf("/b4") == "<nil><nil><nil><nil>"
	})
	for round := 1; round <= 5; round++ {
		db.write("quiet", "default", "quiet", 1)
		sink.await(t, "quiet", round)
	}
	end()
	for _, schema := range behind {
		sink.await(t, "backlog "+schema, 500)
	}
}

func TestOneTenantWhoseQueueHangsLeavesClaimsAndTurnsForTheOthers(t *testing.T) {
	t.Parallel()
	for _, rows := range []int{200, 1100} {
		url, db := withSchemas(t, "stuck", "well")
		hold, end := silence("stuck")
		var stuck atomic.Bool
		sink := &memorySink{before: func(ctx context.Context, batch []sinks.Message) sinks.Outcome {
			stuck.Store(true)
			return hold(ctx, batch)
		}}
		db.write("stuck", "default", "stuck", rows)
		start(t, Config{Outboxes: selecting(url, "*"), MaxConnections: 7, Destinations: []engine.Config{{Sink: sink, ClaimTimeout: forGood}}})
		eventually(t, "a publish to hang", stuck.Load)
		db.write("well", "default", "well", 1100)
		sink.await(t, "well", 1100)
		end()
	}
}

func TestARefusedConnectionDoesNotStopThoseThatAreOpen(t *testing.T) {
	t.Parallel()
	schemas := []string{"a", "b", "c"}
	url, db := withSchemas(t, schemas...)
	sink := &memorySink{}
	start(t, Config{Outboxes: selecting(url, "*"), Destinations: to(sink)}).awaitSleep(3)
	connect(t, testenv.SharedPostgres(t).URL("postgres")).exec(`ALTER DATABASE ` + db.conn.Config().Database + ` ALLOW_CONNECTIONS false`)
	for _, schema := range schemas {
		db.write(schema, "default", schema, 3000)
	}
	for _, schema := range schemas {
		sink.await(t, schema, 3000)
	}
}

func TestOutboxesThatAllHaveRowsAreNotAllVisitedAtOnce(t *testing.T) {
	t.Parallel()
	schemas := []string{"a", "b", "c", "d", "e", "f", "g", "h"}
	url, db := withSchemas(t, schemas...)
	var r atomic.Pointer[running]
	awake := make(chan int, 1)
	sink := &memorySink{}
	sink.before = func(context.Context, []sinks.Message) sinks.Outcome {
		if len(sink.of("it")) == 0 {
			time.Sleep(300 * time.Millisecond) // for the others to arrive, if they may
			awake <- len(slices.DeleteFunc(r.Load().tenants(), (*tenant).sleeps))
		}
		return sinks.Confirmed
	}
	r.Store(start(t, Config{Outboxes: selecting(url, "*"), MaxConnections: 2, Destinations: to(sink)}))
	r.Load().awaitSleep(len(schemas))
	db.exec(`INSERT INTO ` + strings.Join(schemas, `.messages (topic) VALUES ('it'); INSERT INTO `) + `.messages (topic) VALUES ('it')`)
	sink.await(t, "it", len(schemas))
	assert.Less(t, <-awake, len(schemas))
}

func TestASilentBrokerHoldsUpOnlyItsOwnAndAtMostOnceGetsBothItsConnections(t *testing.T) {
	t.Parallel()
	schemas := []string{"a", "b", "c", "d"}
	url, db := withSchemas(t, schemas...)
	before, end := silence("")
	silent, well := &memorySink{before: before}, &memorySink{}
	start(t, Config{Outboxes: selecting(url, "*"), MaxConnections: 3, Destinations: []engine.Config{
		{Sink: silent, ClaimTimeout: forGood}, {Sink: well, Destination: "audit", AtMostOnce: true, ClaimTimeout: forGood},
	}})
	defer end()
	for _, destination := range []string{"default", "audit"} {
		for _, schema := range schemas {
			db.write(schema, destination, schema, 100)
		}
	}
	for _, schema := range schemas {
		well.await(t, schema, 100)
	}
	end()
	for _, schema := range schemas {
		silent.await(t, schema, 100)
	}
}

func TestBytesInFlightAreBoundedForAllOutboxesTogether(t *testing.T) {
	t.Parallel()
	const batchBytes, rowBytes, floor = 1 << 20, 16 << 10, 64 << 10
	var schemas []string
	for i := range 10 {
		schemas = append(schemas, fmt.Sprint("s", i))
	}
	url, db := withSchemas(t, schemas...)
	for _, schema := range schemas {
		db.exec(fmt.Sprintf(`INSERT INTO %s.messages (topic, payload) SELECT 'it', repeat(' ', %d) FROM generate_series(1, 100)`, schema, rowBytes))
	}
	hold, end := silence("")
	var mu sync.Mutex
	var calls, bytes int
	sink := &memorySink{before: func(ctx context.Context, batch []sinks.Message) sinks.Outcome {
		mu.Lock()
		calls, bytes = calls+1, bytes+len(batch)*rowBytes
		mu.Unlock()
		return hold(ctx, batch)
	}}
	start(t, Config{Outboxes: selecting(url, "*"), Destinations: []engine.Config{{Sink: sink, Workers: 1, BatchBytes: batchBytes, ClaimTimeout: forGood}}})
	defer end()
	eventually(t, "a claim on each", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return calls == len(schemas)
	})
	assert.LessOrEqual(t, bytes, 5*batchBytes+len(schemas)*floor)
	end()
	sink.await(t, "it", 100*len(schemas))
}

func TestABudgetWithNoConnectionToSpareIsRefused(t *testing.T) {
	_, err := New(Config{MaxConnections: 2, Destinations: []engine.Config{{Sink: &memorySink{}}, {Sink: &memorySink{}, Destination: "audit"}}})
	assert.ErrorContains(t, err, "RELAY_MAX_CONNECTIONS is 2: expected at least 3")
}
