package migrations_test

import (
	"log/slog"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/migrations"
)

const everyRow = `SELECT string_agg(m::text, E'\n' ORDER BY seq) FROM outbox.messages m`

func firstRelease(t *testing.T) session {
	db := connect(t, testenv.SharedPostgres(t).NewDatabase(t))
	sql, err := migrations.FS.ReadFile("outbox/0001_outbox.sql")
	require.NoError(t, err)
	db.exec(string(sql))
	return db
}

func (s session) migrate() error {
	_, err := migrate.Apply(s.t.Context(), s.conn, "outbox", slog.New(slog.DiscardHandler))
	return err
}

func (s session) dump(options ...string) string {
	args := append([]string{"--schema=outbox", "--dbname", s.url}, options...)
	out, err := exec.CommandContext(s.t.Context(), testenv.SharedPostgres(s.t).Bin("pg_dump"), args...).Output()
	require.NoError(s.t, err)
	return string(out)
}

// psql runs a script as one transaction, and returns what it printed.
func (s session) psql(script string) (string, error) {
	cmd := exec.CommandContext(s.t.Context(), testenv.SharedPostgres(s.t).Bin("psql"),
		"-X", "-q", "-1", "-v", "ON_ERROR_STOP=1", "-f", "-", "--dbname", s.url)
	cmd.Stdin = strings.NewReader(script)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (s session) restore(script string) {
	s.t.Helper()
	out, err := s.psql(script)
	require.NoError(s.t, err, out)
}

func TestHeadersOfJSONNullAreNone(t *testing.T) {
	db := newOutbox(t)
	db.exec(`INSERT INTO outbox.messages (topic, payload, headers) VALUES ('t', 'p', 'null')`)
	db.exec(`SELECT outbox.enqueue('t', 'p', headers => 'null'), outbox.enqueue('t', 'p', headers => 'null', dedup_key => 'd')`)
	assert.Equal(t, "3", db.text(`SELECT count(*) FROM outbox.messages WHERE headers IS NULL AND size = 1`))
}

func TestTheWritersGrantsLetAnORMReadBackWhatItInserted(t *testing.T) {
	db := newOutbox(t)
	page, err := os.ReadFile("../docs/schema.md")
	require.NoError(t, err)
	db.becomeRole(regexp.MustCompile("(?s)```sql\n(GRANT .*?)```").FindStringSubmatch(string(page))[1])

	const insert = `INSERT INTO outbox.messages (id, topic, key, payload) VALUES (DEFAULT, 't', 'k', 'p') `
	var id uuid.UUID
	require.NoError(t, db.conn.QueryRow(t.Context(), insert+`RETURNING id`).Scan(&id))
	assert.Equal(t, uuid.Version(7), id.Version())
	db.exec(insert + `ON CONFLICT (id, destination) DO NOTHING RETURNING id, destination, seq, created_at`)
	requireRefused(t, db.try(`SELECT key FROM outbox.messages`), "42501", "permission denied")
	requireRefused(t, db.try(`SELECT payload FROM outbox.messages`), "42501", "permission denied")
}

// Only PostgreSQL 18 and later can fail this.
func TestAPublishedOutboxWithFullReplicaIdentityCanBeMarked(t *testing.T) {
	db := newOutbox(t)
	db.exec(`ALTER TABLE outbox.messages REPLICA IDENTITY FULL; CREATE PUBLICATION everything FOR ALL TABLES`)
	db.exec(`SELECT outbox.enqueue('t'); UPDATE outbox.messages SET status = 'sent'`)
	assert.Equal(t, "sent", db.text(`SELECT status FROM outbox.messages`))
	db.exec(`DELETE FROM outbox.messages`)
}

func TestADumpOfTheDataLoadsIntoAMigratedDatabase(t *testing.T) {
	source := newOutbox(t)
	source.exec(everyShape)
	source.exec(`UPDATE outbox.messages SET status = 'pending', seq = DEFAULT WHERE status = 'scheduled' AND seq % 4 = 1`)
	for _, option := range []string{"--no-owner", "--column-inserts", "--disable-triggers"} {
		target := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
		if option == "--disable-triggers" {
			target.exec(`TRUNCATE outbox.schema_migrations`)
		}
		target.restore(source.dump("--data-only", option))
		assert.Equal(t, source.text(everyRow), target.text(everyRow), option)
		require.NoError(t, target.migrate(), option)
	}
}

func TestADumpOfTheInboxsDataReplacesOnlySeededSettings(t *testing.T) {
	source := newOutbox(t)
	source.exec(`UPDATE inbox.settings SET retention = '90 days', expired_through = '2026-01-02Z'; SELECT inbox.claim('billing', '1')`)
	const state = `SELECT (s, c)::text FROM inbox.settings s, inbox.claims c`
	for option, setting := range map[string]string{"--no-owner": "", "--column-inserts": "SET session_replication_role = replica;\n"} {
		target := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
		target.restore(setting + source.dump("--data-only", "--schema=inbox", option))
		assert.Equal(t, source.text(state), target.text(state), option)

		target.exec(`INSERT INTO inbox.settings DEFAULT VALUES ON CONFLICT DO NOTHING`)
		assert.Equal(t, source.text(state), target.text(state), option)
	}
}

func TestADumpOfTheFirstReleasesDataNeedsTheTriggers(t *testing.T) {
	t.Parallel()
	source := firstRelease(t)
	source.exec(everyShape)
	const rows = `SELECT array_agg((seq, id, status, lane, size) ORDER BY seq) FROM outbox.messages`
	for _, setting := range []string{"", "SET session_replication_role = replica;\n"} {
		target := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
		out, err := target.psql(source.dump("--data-only", "--disable-triggers", "--table=outbox.messages"))
		require.Error(t, err)
		assert.Contains(t, out, `null value in column "lane"`)

		target.restore(setting + source.dump("--data-only"))
		assert.Equal(t, source.text(rows), target.text(rows))
	}
}

func TestADumpOfTheSchemaAloneCanBeMigrated(t *testing.T) {
	for _, source := range []session{newOutbox(t), firstRelease(t)} {
		target := connect(t, testenv.SharedPostgres(t).NewDatabase(t))
		target.restore(source.dump("--schema-only"))
		require.NoError(t, target.migrate())
		require.NoError(t, migrate.Check(t.Context(), target.conn, "outbox"))

		target.exec(everyShape + `; UPDATE outbox.messages SET key = 'other'`)
		assert.Equal(t, "0", target.text(wrongRows))
		requireRefused(t, target.try(`UPDATE outbox.messages SET status = 'lost'`), "23514", "")
	}
}

func TestMigratingAgainAfterOnlyTheTablesWereDropped(t *testing.T) {
	db := newOutbox(t)
	for _, schema := range []string{"outbox", "inbox"} {
		apply := func() error {
			_, err := migrate.Apply(t.Context(), db.conn, schema, slog.New(slog.DiscardHandler))
			return err
		}
		dropTables := func() {
			db.exec(db.text(`SELECT 'DROP TABLE ' || string_agg(schemaname || '.' || tablename, ', ') || ' CASCADE'
				FROM pg_tables WHERE schemaname = $1`, schema))
		}
		db.exec(`CREATE FUNCTION ` + schema + `.theirs() RETURNS int RETURN 1`)
		dropTables()
		require.NoError(t, apply(), schema)

		dropTables()
		var printed strings.Builder
		require.NoError(t, migrate.Print(&printed, schema))
		db.restore(printed.String())
		require.NoError(t, migrate.Check(t.Context(), db.conn, schema))
		assert.Equal(t, "1", db.text(schema+`.theirs()`))
	}
	db.exec(`SELECT outbox.enqueue('t'), inbox.claim('consumer', 'id')`)
}

func TestMigratingNamesWhatStillUsesALeftoverFunction(t *testing.T) {
	db := newOutbox(t)
	db.exec(`CREATE TABLE orders (id uuid DEFAULT outbox.uuid_v7());
		DROP TABLE outbox.messages, outbox.lanes, outbox.actions, outbox.pauses, outbox.epoch, outbox.schema_migrations`)
	require.ErrorContains(t, db.migrate(), "column id of table orders depends on function outbox.uuid_v7()")
}

// Cleaners tend to spare a table named schema_migrations.
func TestASchemaWithSomeOfItsTablesSaysWhatToDo(t *testing.T) {
	t.Parallel()
	for _, lost := range []string{"outbox.actions, outbox.epoch, outbox.lanes, outbox.messages, outbox.pauses", "outbox.schema_migrations"} {
		db := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
		db.exec(`DROP TABLE ` + lost)
		for _, err := range []error{db.migrate(), migrate.Check(t.Context(), db.conn, "outbox")} {
			require.ErrorIs(t, err, migrate.ErrOutdated)
			require.ErrorContains(t, err, "lacks "+lost)
			require.ErrorContains(t, err, "DROP SCHEMA outbox CASCADE")
		}
		db.exec(`DROP SCHEMA outbox CASCADE`)
		require.NoError(t, db.migrate())
	}
}
