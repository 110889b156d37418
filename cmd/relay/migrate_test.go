package main

import (
	"context"
	"log/slog"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
)

func databaseOf(url string) string { return path.Base(strings.Split(url, "?")[0]) }

func session(t *testing.T, url string) *pgx.Conn {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func namespaceOf(t *testing.T, url, schema string) string {
	namespace, err := migrate.Namespace(t.Context(), session(t, url), schema)
	require.NoError(t, err)
	return namespace
}

func TestMigrateGoesOnPastOutboxesThatFail(t *testing.T) {
	t.Parallel()
	url := schematest.Add(t, testenv.SharedPostgres(t).NewDatabase(t), "t_locked", "t_old")
	name := databaseOf(url)
	for _, schema := range []string{"t_locked", "t_old"} {
		mustQuery(t, url, strings.ReplaceAll(`DO $$ DECLARE f record; BEGIN
				FOR f IN SELECT oid::regprocedure AS name, proname FROM pg_proc
					WHERE pronamespace = '$s'::regnamespace AND proname LIKE 'enqueue%' ORDER BY oid DESC
				LOOP
					EXECUTE format(CASE f.proname WHEN 'enqueue' THEN 'DROP FUNCTION %s' ELSE 'ALTER FUNCTION %s RENAME TO enqueue' END, f.name);
				END LOOP;
			END $$;
			DELETE FROM $s.schema_migrations WHERE version > 5; ALTER TABLE $s.schema_migrations ALTER version SET DEFAULT 5`, "$s", schema))
	}
	mustQuery(t, url, `CREATE SCHEMA t_empty; CREATE SCHEMA chat; CREATE TABLE chat.messages ()`)
	holder := session(t, url)
	_, err := holder.Exec(t.Context(), `BEGIN; LOCK t_locked.schema_migrations`)
	require.NoError(t, err)

	impatient := migration{out: &output{}, log: slog.New(slog.DiscardHandler)}
	err = impatient.selected(t.Context(), outboxes.Selection{Address: outboxdb.Address{URL: url}, Schemas: []string{"t_l*"}}, 1, time.Millisecond)
	require.ErrorContains(t, err, name+"/t_locked: another transaction holds a lock")

	p := start(t, "migrate", "RELAY_DATABASE_URL="+url, "RELAY_SCHEMA=t_*, chat, z new, typo*", "RELAY_DATABASES=gone,"+name, "RELAY_MAX_CONNECTIONS=2")
	eventually(t, "trying again", p.stderr.String)
	assert.Contains(t, p.stdout.String(), name+"/t_old: Applied outbox/0006_enqueue.sql")
	assert.Contains(t, p.stdout.String(), name+"/z new: Applied outbox/0001_outbox.sql")
	require.NoError(t, holder.Close(t.Context()))
	assert.Contains(t, p.exits(1).stdout.String(), name+"/t_locked: Applied outbox/0006_enqueue.sql\nOutboxes up to date: 3 of 5.\n")
	assert.Regexp(t, `these are left:\n  gone/\*: .*does not exist\n  \w+/chat: .*already has messages.*\n$`, p.stderr.String())
	assert.Empty(t, mustQuery(t, url, `SELECT to_regclass('t_empty.messages')`))

	p = start(t, "migrate", "RELAY_DATABASE_URL="+url, "RELAY_SCHEMA=t_*,typo*").exits(0)
	assert.Equal(t, "Outboxes up to date: 2 of 2.\n", p.stdout.String())
	assert.Regexp(t, `^[^\n]*matches no outbox.*pattern=typo\*\n$`, p.stderr.String())
}

func TestMigrateGivesEachNewOutboxANamespace(t *testing.T) {
	t.Parallel()
	server := testenv.SharedPostgres(t)
	own, other, sharded := server.NewDatabase(t), server.NewDatabase(t), server.NewDatabase(t)
	env := []string{"RELAY_DATABASE_URL=" + own, "RELAY_DATABASES=" + databaseOf(other) + "*"}
	p := start(t, "migrate", env...).exits(0)
	assert.Contains(t, p.stderr.String(), "--create")
	assert.Empty(t, mustQuery(t, other, `SELECT to_regnamespace('outbox')`))
	start(t, "migrate --create", env...).exits(0)
	assert.Equal(t, databaseOf(other)+"/outbox", namespaceOf(t, other, "outbox"))

	shards := filepath.Join(t.TempDir(), "shards")
	require.NoError(t, os.WriteFile(shards, []byte("eu="+sharded), 0o600))
	start(t, "migrate", env[0], "RELAY_SHARDS_FILE="+shards, "RELAY_SCHEMA=outbox,a/b").exits(0)
	assert.Empty(t, namespaceOf(t, own, "outbox"))
	assert.Equal(t, outboxes.Place{Database: databaseOf(own), Schema: "a/b"}.Name(), namespaceOf(t, own, "a/b"))
	assert.Equal(t, "eu/"+databaseOf(sharded)+"/outbox", namespaceOf(t, sharded, "outbox"))

	env[1] = "RELAY_DATABASES=" + databaseOf(other)
	assert.Contains(t, start(t, "migrate --id-namespace acme", env...).exits(0).stdout.String(), `/outbox" to "acme". A dedup_key`)
	assert.Equal(t, "The outbox schema is up to date.\n", start(t, "migrate --id-namespace acme", env...).exits(0).stdout.String())
	assert.Equal(t, "acme", namespaceOf(t, other, "outbox"))
	assert.NotContains(t, start(t, "migrate --id-namespace new", env[0], "RELAY_SCHEMA=new").exits(0).stdout.String(), "Changed")
	assert.Equal(t, "new", namespaceOf(t, own, "new"))

	assert.Contains(t, start(t, "migrate --inbox", append(env, "RELAY_SCHEMA=inbox")...).exits(0).stderr.String(), "select only outboxes")
	assert.Equal(t, "inbox", mustQuery(t, own, `SELECT to_regnamespace('inbox')`))
}

func TestMigrateRebindsARenamedSchema(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	mustQuery(t, url, `ALTER SCHEMA outbox RENAME TO shop`)
	env := []string{"RELAY_DATABASE_URL=" + url, "RELAY_SCHEMA=shop"}
	assert.Contains(t, start(t, "migrate", env...).exits(1).stderr.String(), "relay migrate --rebind")
	assert.Equal(t, "Rebound the functions and triggers\nThe shop schema is up to date.\n", start(t, "migrate --rebind", env...).exits(0).stdout.String())
	mustQuery(t, url, `SELECT shop.enqueue('t')`)
}

func TestMigrateRefusesWhatItCannotMean(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewDatabase(t)
	for _, c := range [][3]string{
		{"--print", "t_*", "full names"},
		{"--print", "inbox", "reserved"},
		{"--print --id-namespace x", "a,b", "for one outbox"},
		{"--id-namespace x", "a*", "for one outbox"},
		{"--id-namespace \x1b", "a", "no control character"},
		{"--create", "a*", "full name"},
	} {
		p := start(t, "migrate "+c[0], "RELAY_DATABASE_URL="+url, "RELAY_SCHEMA="+c[1]).exits(1)
		assert.Contains(t, p.stderr.String(), c[2])
		assert.Empty(t, p.stdout.String())
	}
	mustQuery(t, url, start(t, "migrate --print", "RELAY_SCHEMA=a,"+schematest.Odd).exits(0).stdout.String())
	assert.Equal(t, "Outboxes up to date: 2 of 2.\n", start(t, "migrate", "RELAY_DATABASE_URL="+url, "RELAY_SCHEMA=*").exits(0).stdout.String())
}
