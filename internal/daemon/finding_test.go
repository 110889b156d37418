package daemon

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
)

func TestSchemasComeAndGoWithNoRestart(t *testing.T) {
	t.Parallel()
	url, db := withSchemas(t, "Shop A", "other")
	db.exec(`CREATE SCHEMA "Shop's own"; CREATE TABLE "Shop's own".messages (); CREATE TABLE "Shop's own".lanes ()`)
	db.write("Shop A", "default", "a", 100)
	db.write("other", "default", "unselected", 1)
	sink := &memorySink{}
	r := start(t, Config{Outboxes: selecting(url, "Shop*"), Destinations: to(sink)})
	sink.await(t, "a", 100)

	schematest.Add(t, url, schematest.Odd)
	db.write(schematest.Odd, "default", "odd", 100)
	sink.await(t, "odd", 100)

	db.exec(`DROP SCHEMA "Shop A" CASCADE`)
	r.awaitSleep(1)
	r.awaitLog("letting go", "Shop A")
	schematest.Add(t, url, "Shop A")
	db.write("Shop A", "default", "anew", 10)
	sink.await(t, "anew", 10)
	assert.Len(t, r.Outboxes(), 2)
	assert.Empty(t, sink.of("unselected"))
}

// The server itself refuses a connection beyond the budget.
func TestManyDatabasesShareAFewConnectionsAndCanBeDropped(t *testing.T) {
	t.Parallel()
	const databases, budget = 8, 5
	server, err := testenv.StartPostgres(t.Context(), "fsync=off")
	require.NoError(t, err)
	t.Cleanup(server.Close)
	admin := connect(t, server.URL("postgres"))
	admin.exec(fmt.Sprint(`CREATE ROLE relay LOGIN CONNECTION LIMIT `, budget))
	as := func(database string) string {
		return strings.Replace(server.URL(database), "//postgres@", "//relay@", 1)
	}
	admin.exec(`CREATE DATABASE tenant_model OWNER relay IS_TEMPLATE true`)
	admin.exec(`CREATE DATABASE tenant_without_an_outbox`)
	schematest.Add(t, as("tenant_model"), "outbox")
	add := func(i int) session {
		admin.exec(fmt.Sprintf(`CREATE DATABASE tenant_%d TEMPLATE tenant_model`, i))
		return connect(t, server.URL(fmt.Sprint("tenant_", i)))
	}
	var writers []session
	for i := range databases - 1 {
		writers = append(writers, add(i))
	}
	selection, sink := selecting(as("postgres"), "outbox"), &memorySink{}
	selection.Databases = []string{"tenant_*"}
	r := start(t, Config{Outboxes: selection, MaxConnections: budget, Destinations: to(sink)})
	writers = append(writers, add(databases-1))

	for round := 1; round <= 2; round++ {
		for i, db := range writers {
			db.write("outbox", "default", fmt.Sprint(i), 1200)
		}
		for i := range writers {
			sink.await(t, fmt.Sprint(i), 1200*round)
		}
		r.awaitSleep(databases)
	}
	r.awaitLog("same id namespace", "tenant_")

	var listening string
	eventually(t, "a bell", func() bool {
		return admin.conn.QueryRow(t.Context(), `SELECT datname FROM pg_stat_activity WHERE application_name LIKE '%doorbell%'`).Scan(&listening) == nil
	})
	for _, db := range writers {
		require.NoError(t, db.conn.Close(t.Context()))
	}
	admin.exec(`DROP DATABASE ` + listening)
	r.awaitSleep(databases - 1)
	assert.Len(t, r.Outboxes(), databases-1)
	assert.NotContains(t, server.Log(), "too many connections")
	assert.NoError(t, r.Ready())
}

func TestTheListOfServersIsFollowedAndABadOneChangesNothing(t *testing.T) {
	t.Parallel()
	first, _ := withSchemas(t, "outbox")
	second, db := withSchemas(t, "outbox")
	var list atomic.Pointer[[]config.Shard]
	list.Store(&[]config.Shard{})
	selection, sink := selecting(first, "outbox"), &memorySink{}
	selection.Shards = func() ([]config.Shard, error) {
		if shards := list.Load(); shards != nil {
			return *shards, nil
		}
		return nil, errors.New("line 3 is not valid")
	}
	r := start(t, Config{Outboxes: selection, Destinations: to(sink)})
	r.awaitSleep(1)

	list.Store(&[]config.Shard{{Name: "eu", URL: second}, {Name: "again", URL: first}})
	db.write("outbox", "default", "eu", 10)
	sink.await(t, "eu", 10)
	r.awaitSleep(2)

	list.Store(nil)
	r.awaitTrouble("*/*/*", "line 3")
	r.awaitLog("line 3")
	db.write("outbox", "default", "eu", 10)
	sink.await(t, "eu", 20)

	list.Store(&[]config.Shard{})
	r.awaitSleep(1)
	eventually(t, "the connections to go", func() bool {
		return db.count(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'outbox-relay%'`) == 0
	})
}

func TestOneOutboxThatIsNotMigratedEndsTheRun(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewDatabase(t)
	d, err := New(Config{Outboxes: selecting(url, "outbox"), Destinations: to(&memorySink{}), Log: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	assert.ErrorIs(t, d.Run(t.Context()), migrate.ErrOutdated)
}

func TestOutboxesAreServedThroughATransactionPooler(t *testing.T) {
	t.Parallel()
	url, db := withSchemas(t, "a", "b")
	pooled, sink := testenv.NewPgBouncer(t, testenv.SharedPostgres(t)).Through(url), &memorySink{}
	r := start(t, Config{Outboxes: selecting(pooled, "*"), Destinations: to(sink)})
	for round := 1; round <= 2; round++ {
		r.awaitSleep(2)
		for _, schema := range []string{"a", "b"} {
			db.write(schema, "default", schema, 100)
			sink.await(t, schema, 100*round)
		}
	}
	assert.NotContains(t, r.logged(), "level=ERROR")
}
