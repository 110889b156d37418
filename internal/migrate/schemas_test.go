package migrate

import (
	"crypto/sha256"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func text(t *testing.T, conn *pgx.Conn, expression string) (value string) {
	t.Helper()
	require.NoError(t, conn.QueryRow(t.Context(), "SELECT ("+expression+")::text").Scan(&value), expression)
	return value
}

func mustApply(t *testing.T, conn *pgx.Conn, schema string) {
	t.Helper()
	_, err := Apply(t.Context(), conn, schema, quiet)
	require.NoError(t, err, schema)
	require.NoError(t, Check(t.Context(), conn, schema), schema)
}

// tool runs one of the server's programs, whose client encoding is not that of our SQL.
func tool(t *testing.T, stdin, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), testenv.SharedPostgres(t).Bin(program), args...)
	cmd.Stdin, cmd.Env = strings.NewReader(stdin), []string{"PGCLIENTENCODING=LATIN1"}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, string(out))
	return regexp.MustCompile(`(?m)^\\(un)?restrict .*$`).ReplaceAllString(string(out), "")
}

func printed(t *testing.T, target Target) string {
	var sql strings.Builder
	require.NoError(t, target.Print(&sql))
	return sql.String()
}

func TestAnyNameStaysAName(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewDatabase(t)
	conn, relay := connect(t, url), connect(t, url)
	mustExec(t, conn, `CREATE TABLE public.orders ()`)
	for i, schema := range []string{
		"public", "Outbox", "select", "new", "outbox.x", "a b-é注文", "1869968482", `it's "x"`, `$$ $body$ $outbox$ $function$`,
		`\ %s %L @a ? :namespace {{`, "'outbox.", strings.Repeat("'", 63),
	} {
		if i%2 == 0 {
			mustApply(t, conn, schema)
			mustExec(t, conn, strings.ReplaceAll(`DROP TABLE ~.messages, ~.lanes, ~.actions, ~.pauses, ~.epoch, ~.schema_migrations`, "~", pgx.Identifier{schema}.Sanitize()))
		}
		tool(t, printed(t, Target{Schema: schema}), "psql", "-X", "-v", "ON_ERROR_STOP=1", "--dbname", url)
		mustApply(t, conn, schema)

		mustExec(t, relay, fmt.Sprintf(`LISTEN %s; SELECT pg_advisory_lock(%d, 1)`, pgschema.Channel(schema), pgschema.LockSpace(schema)))
		mustExec(t, conn, strings.ReplaceAll(`SELECT ~.enqueue('t', '1'::jsonb, 'k', dedup_key => 'd', lock_key => true);
			UPDATE ~.messages SET key = 'other', status = 'dead'; UPDATE ~.messages SET status = 'pending';
			INSERT INTO ~.schema_migrations VALUES (1); NOTIFY `+pgschema.Channel(schema)+`, 'end'`, "~", pgx.Identifier{schema}.Sanitize()))
		assert.Equal(t, "retrying", text(t, conn, `SELECT status FROM `+pgx.Identifier{schema, "messages"}.Sanitize()))
		for _, want := range []string{"", "end"} {
			rung, err := relay.WaitForNotification(t.Context())
			require.NoError(t, err)
			require.Equal(t, [2]string{pgschema.Channel(schema), want}, [2]string{rung.Channel, rung.Payload})
		}
	}
	assert.Equal(t, "true", text(t, conn, `to_regnamespace('outbox') IS NULL`))
}

// A later migration may name the schema in a way that the binder has to learn.
func TestNothingOfTheDefaultSchemaIsLeft(t *testing.T) {
	prose := regexp.MustCompile(`--.*|'outbox: |\$outbox\$|an outbox|no outbox|the outbox a`)
	assert.Empty(t, regexp.MustCompile(`.*(\boutbox\b|186996848).*`).FindAllString(prose.ReplaceAllString(printed(t, Target{Schema: "shop"}), ""), -1))
}

// A daemon checks thousands of outboxes.
func TestCheckPreparesNothingAndScansNoCatalog(t *testing.T) {
	t.Parallel()
	conn := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
	mustApply(t, conn, "shop")
	const scans = `SELECT sum(pg_stat_get_xact_numscans(t)) FROM unnest('{pg_class,pg_proc,pg_depend,pg_attribute}'::regclass[]) t`
	mustExec(t, conn, `BEGIN`)
	before := text(t, conn, scans)
	require.NoError(t, Check(t.Context(), conn, "shop"))
	assert.Equal(t, before, text(t, conn, scans))
	assert.Equal(t, "0", text(t, conn, `SELECT count(*) FROM pg_prepared_statements WHERE statement ~ 'pg_att[r]def'`))
}

func TestOutboxesShareNoLock(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	mustExec(t, connect(t, url), `BEGIN; SELECT outbox.enqueue('t', key => 'k', lock_key => true), pg_advisory_xact_lock(1869968482, 0)`)
	conn := connect(t, url)
	_, err := Target{Schema: "shop"}.Apply(t.Context(), conn, 1, quiet)
	require.NoError(t, err)
	mustExec(t, conn, `SET lock_timeout = '1ms'; SELECT shop.enqueue('t', key => 'k', lock_key => true)`)
}

func TestStrangersAreLeftAlone(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewDatabase(t)
	conn := connect(t, url)
	for theirs, named := range map[string]string{
		`CREATE TABLE ~.schema_migrations (version int); INSERT INTO ~.schema_migrations VALUES (20240101)`: "schema_migrations",
		`CREATE TABLE ~.lanes (); CREATE VIEW ~.actions AS SELECT 1`:                                        "actions, lanes",
		`CREATE TABLE ~.messages (id int PRIMARY KEY); ALTER TABLE ~.messages RENAME TO chat`:               "messages_pkey",
		`CREATE FUNCTION ~.uuid_v7() RETURNS int RETURN 1`:                                                  "uuid_v7()",
		`CREATE FUNCTION ~.derive() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END'`:                        "derive()",
	} {
		for _, schema := range []string{"outbox", "shop"} {
			mustExec(t, conn, strings.ReplaceAll(`DROP SCHEMA IF EXISTS ~ CASCADE; CREATE SCHEMA ~;`+theirs, "~", schema))
			_, err := Apply(t.Context(), conn, schema, quiet)
			require.ErrorContains(t, err, "already has "+named+"; give the outbox a schema of its own")
			require.ErrorContains(t, Check(t.Context(), conn, schema), "schema is missing")
		}
		const objects = `SELECT (SELECT count(*) FROM pg_attribute) + (SELECT count(*) FROM pg_proc)`
		before := text(t, conn, objects)
		assert.Contains(t, tool(t, printed(t, Target{Schema: "shop"}), "psql", "-X", "--dbname", url), "already has "+named)
		assert.Equal(t, before, text(t, conn, objects), "psql goes on past an error")
	}

	mustApply(t, conn, "public")
	mustExec(t, conn, `CREATE FUNCTION enqueue(job int) RETURNS int RETURN job; DROP TABLE messages, lanes, actions, pauses, epoch`)
	err := Check(t.Context(), conn, "public")
	require.ErrorContains(t, err, "lacks public.actions")
	require.NotContains(t, err.Error(), "DROP SCHEMA")
	mustExec(t, conn, `DROP TABLE schema_migrations`)
	mustApply(t, conn, "public")
	assert.Equal(t, "7", text(t, conn, `enqueue(7)`))
}

func TestACopyIsRefusedUntilItIsRebound(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewDatabase(t)
	conn := connect(t, url)
	mustApply(t, conn, "first")
	mustExec(t, conn, `SELECT first.enqueue('t'); ALTER TABLE first.messages DISABLE TRIGGER doorbell`)
	dump := tool(t, "", "pg_dump", "--schema=first", "--dbname", url)
	mustExec(t, conn, `ALTER SCHEMA first RENAME TO "it's renamed"`)
	tool(t, dump+strings.ReplaceAll(dump, "first", "edited"), "psql", "-X", "-v", "ON_ERROR_STOP=1", "--dbname", url)
	mustApply(t, conn, "cloned")
	mustExec(t, conn, `SELECT cloned.enqueue('t'); ALTER TABLE cloned.messages DISABLE TRIGGER doorbell;
		CREATE OR REPLACE TRIGGER revive AFTER UPDATE ON cloned.messages FOR EACH ROW EXECUTE FUNCTION first.revive()`)
	old := Target{Schema: "older"}.files()[0].sql
	mustExec(t, conn, old+`SELECT older.enqueue('t'); ALTER TABLE older.messages DISABLE TRIGGER doorbell; ALTER SCHEMA older RENAME TO version1`)

	for schema, origin := range map[string]string{"it's renamed": "/first", "edited": "/first", "cloned": "/cloned", "version1": "/older"} {
		_, err := Apply(t.Context(), conn, schema, quiet)
		for _, err := range []error{err, Check(t.Context(), conn, schema)} {
			require.ErrorIs(t, err, ErrOutdated, schema)
			require.ErrorContains(t, err, "copied or renamed")
		}
		for _, want := range []bool{true, false} {
			changed, err := Rebind(t.Context(), conn, schema)
			require.NoError(t, err)
			require.Equal(t, want, changed)
		}
		mustApply(t, conn, schema)
		in := strings.NewReplacer("~", pgx.Identifier{schema}.Sanitize()).Replace
		mustExec(t, conn, in(`SELECT ~.enqueue('t', '1'::json); UPDATE ~.messages SET status = 'dead'; UPDATE ~.messages SET status = 'pending'`))
		assert.Equal(t, "2", text(t, conn, in(`SELECT count(*) FROM ~.messages WHERE status = 'retrying'`)), schema)
		assert.Equal(t, "O A D A A A", text(t, conn, `SELECT string_agg(tgenabled::text, ' ' ORDER BY tgname) FROM pg_trigger
			WHERE tgrelid = (`+pgschema.RegName(schema)+` || '.messages')::regclass`), schema)
		assert.Equal(t, "is_erased", text(t, conn, `SELECT string_agg(proname, ' ') FROM pg_proc
			WHERE pronamespace = `+pgschema.RegName(schema)+`::regnamespace AND prosecdef AND has_function_privilege('public', oid, 'EXECUTE')`), schema)
		namespace, err := Namespace(t.Context(), conn, schema)
		require.NoError(t, err)
		assert.Equal(t, text(t, conn, `current_database()`)+origin, namespace)
	}
	assert.Equal(t, "{pending}", text(t, conn, `SELECT array_agg(status) FROM first.messages`))
}

func TestANamespaceChangesDerivedIds(t *testing.T) {
	t.Parallel()
	const namespace, released = `größe's $$ \ %`, "94152e3b-a299-8790-b434-97999fef2788"
	const derive = `outbox.derive_id('orders.created', 'order-42')`
	digest := sha256.Sum256([]byte(namespace + "\x00orders.created\x00order-42"))
	digest[6], digest[8] = digest[6]&15|128, digest[8]&63|128

	source, url := testenv.SharedPostgres(t).NewDatabase(t), testenv.SharedPostgres(t).NewDatabase(t)
	tool(t, printed(t, Target{Schema: "outbox", Namespace: new(namespace)}), "psql", "-X", "--dbname", source)
	tool(t, tool(t, "", "pg_dump", "--schema-only", "--no-comments", "--dbname", source), "psql", "-X", "--dbname", url)
	conn, stranger := connect(t, url), connect(t, url)
	mustApply(t, conn, "outbox")
	assert.Equal(t, uuid.UUID(digest[:16]).String(), text(t, conn, derive))
	mustExec(t, stranger, `SET ROLE pg_monitor`)
	read, err := Namespace(t.Context(), stranger, "outbox")
	require.NoError(t, err)
	assert.Equal(t, namespace, read)

	old, err := SetNamespace(t.Context(), conn, "outbox", "")
	require.NoError(t, err)
	assert.Equal(t, namespace, old)
	assert.Equal(t, released, text(t, conn, derive))
}
