package migrate

import (
	"context"
	"log/slog"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var quiet = slog.New(slog.DiscardHandler)

func connect(t *testing.T, url string) *pgx.Conn {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func mustExec(t *testing.T, conn *pgx.Conn, sql string) {
	t.Helper()
	_, err := conn.Exec(t.Context(), sql)
	require.NoError(t, err, sql)
}

// withUpgrade returns the real files and a next one that locks the messages table.
func withUpgrade() []file {
	files := Target{Schema: "outbox"}.files()
	return append(files, file{name: "upgrade", version: len(files) + 1, sql: `
		ALTER TABLE outbox.messages ADD COLUMN extra text;
		INSERT INTO outbox.schema_migrations SELECT max(version) + 1 FROM outbox.schema_migrations`})
}

// race runs three migrators at once, and returns a wait for all that they applied.
func race(t *testing.T, url string, files []file) func() []string {
	var group errgroup.Group
	applied := make([][]string, 3)
	for i := range applied {
		conn := connect(t, url)
		mustExec(t, conn, `SET default_transaction_isolation = serializable`)
		group.Go(func() (err error) {
			a := applier{conn: conn, schema: "outbox", log: quiet, tries: 200, pause: 100 * time.Millisecond}
			applied[i], err = a.applyAll(t.Context(), files)
			return err
		})
	}
	return func() []string {
		require.NoError(t, group.Wait())
		return append(append(applied[0], applied[1]...), applied[2]...)
	}
}

func TestCheck(t *testing.T) {
	conn := connect(t, testenv.SharedPostgres(t).NewDatabase(t))
	err := Check(t.Context(), conn, "outbox")
	require.ErrorIs(t, err, ErrOutdated)
	require.ErrorContains(t, err, "the outbox schema is missing; run `relay migrate`")

	_, err = Apply(t.Context(), conn, "outbox", quiet)
	require.NoError(t, err)
	require.NoError(t, Check(t.Context(), conn, "outbox"))

	err = check(t.Context(), conn, "outbox", 99)
	require.ErrorIs(t, err, ErrOutdated)
	require.ErrorContains(t, err, "this build needs 99; run `relay migrate`")

	mustExec(t, conn, `INSERT INTO outbox.schema_migrations VALUES (99)`)
	require.NoError(t, Check(t.Context(), conn, "outbox"), "a newer schema")

	mustExec(t, conn, `SET ROLE pg_monitor`)
	err = Check(t.Context(), conn, "outbox")
	require.ErrorContains(t, err, "permission denied")
	require.NotErrorIs(t, err, ErrOutdated)
}

func TestASchemaNamesTheOldestBinaryThatIsSafe(t *testing.T) {
	for _, schema := range []string{"outbox", "inbox"} {
		conn := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
		mustExec(t, conn, strings.ReplaceAll(`
			ALTER TABLE $s.schema_migrations ADD IF NOT EXISTS oldest_binary integer;
			ALTER TABLE $s.schema_migrations ALTER version SET DEFAULT 99, ALTER oldest_binary SET DEFAULT 98;
			GRANT USAGE ON SCHEMA $s TO pg_monitor;
			GRANT SELECT ON $s.schema_migrations TO pg_monitor;
			SET ROLE pg_monitor`, "$s", schema))
		require.NoError(t, check(t.Context(), conn, schema, 98))

		err := check(t.Context(), conn, schema, 97)
		require.ErrorIs(t, err, ErrOldBinary)
		require.ErrorIs(t, err, ErrOutdated)
		require.EqualError(t, err, "this build is too old for the database: the "+schema+" schema is at version 99, which is "+
			"safe only for builds made for version 98 or later, and this one was made for 97; upgrade Outbox Relay")
	}
}

func TestTheVersionOutlastsTheRows(t *testing.T) {
	conn := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
	mustExec(t, conn, `TRUNCATE outbox.schema_migrations`)
	require.NoError(t, Check(t.Context(), conn, "outbox"))
	applied, err := Apply(t.Context(), conn, "outbox", quiet)
	require.NoError(t, err)
	assert.Empty(t, applied)
}

func TestApplyLeavesNothingInTheSession(t *testing.T) {
	conn := connect(t, testenv.SharedPostgres(t).NewDatabase(t))
	applied, err := Apply(t.Context(), conn, "outbox", quiet)
	require.NoError(t, err)
	assert.Contains(t, applied, "outbox/0001_outbox.sql")
	applied, err = Apply(t.Context(), conn, "outbox", quiet)
	require.NoError(t, err)
	assert.Empty(t, applied)

	var left string
	require.NoError(t, conn.QueryRow(t.Context(), `SELECT concat(
		(SELECT string_agg(statement, ';') FROM pg_prepared_statements),
		(SELECT string_agg(name, ';') FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'),
		(SELECT string_agg(mode, ';') FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))`,
		pgx.QueryExecModeExec).Scan(&left))
	assert.Empty(t, left)
}

func TestRacingMigratorsApplyEachFileOnce(t *testing.T) {
	files := withUpgrade()
	assert.Len(t, race(t, testenv.SharedPostgres(t).NewDatabase(t), files)(), len(files))
}

func TestWritersPassAnUpgradeThatWaitsForALongTransaction(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	long, writer := connect(t, url), connect(t, url)
	mustExec(t, long, `BEGIN; SELECT outbox.enqueue('long')`)
	mustExec(t, writer, `SET statement_timeout = '60s'`)
	wait := race(t, url, withUpgrade())

	// Each write starts behind a waiting migrator, which must give way.
	for range 2 {
		require.Eventually(t, func() bool {
			var waiting bool
			err := writer.QueryRow(t.Context(), `SELECT EXISTS (SELECT FROM pg_locks
				WHERE NOT granted AND relation = 'outbox.messages'::regclass)`).Scan(&waiting)
			return err == nil && waiting
		}, time.Minute, 10*time.Millisecond)
		mustExec(t, writer, `SELECT outbox.enqueue('short')`)
	}
	mustExec(t, long, `COMMIT`)
	assert.Equal(t, []string{"upgrade"}, wait())
}

func TestAFailedUpgradeChangesNothing(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	long, files := connect(t, url), withUpgrade()
	a := applier{conn: connect(t, url), schema: "outbox", log: quiet, tries: 2}

	mustExec(t, long, `BEGIN; SELECT FROM outbox.messages`)
	_, err := a.applyAll(t.Context(), files)
	require.ErrorContains(t, err, "held a lock through 2 tries")
	mustExec(t, long, `COMMIT`)

	broken := withUpgrade()
	broken[len(broken)-1].sql += "; SELECT 1 / 0"
	_, err = a.applyAll(t.Context(), broken)
	require.ErrorContains(t, err, "applying upgrade: ERROR: division by zero")

	applied, err := a.applyAll(t.Context(), files)
	require.NoError(t, err)
	assert.Equal(t, []string{"upgrade"}, applied)
}

func TestTheOwnerOfASchemaMadeBeforehandCanMigrate(t *testing.T) {
	conn := connect(t, testenv.SharedPostgres(t).NewDatabase(t))
	role := "owner" + strings.ReplaceAll(uuid.NewString(), "-", "")
	mustExec(t, conn, `CREATE ROLE `+role+`; CREATE SCHEMA outbox AUTHORIZATION `+role+`; SET ROLE `+role)
	_, err := Apply(t.Context(), conn, "outbox", quiet)
	require.NoError(t, err)
	mustExec(t, conn, `SELECT outbox.enqueue('t')`)
}

func TestPsqlLeavesTheSameDatabase(t *testing.T) {
	server := testenv.SharedPostgres(t)
	run := func(stdin, program string, args ...string) string {
		cmd := exec.CommandContext(t.Context(), server.Bin(program), args...)
		cmd.Stdin = strings.NewReader(stdin)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, string(out))
		return string(out)
	}
	dump := func(url string) string {
		randomKey := regexp.MustCompile(`(?m)^\\(un)?restrict .*$`)
		return randomKey.ReplaceAllString(run("", "pg_dump", "--dbname", url), "")
	}

	migrated, fromFiles, fromPrint := server.NewDatabase(t), server.NewDatabase(t), server.NewDatabase(t)
	_, err := Apply(t.Context(), connect(t, migrated), "outbox", quiet)
	require.NoError(t, err)
	paths, err := filepath.Glob("../../migrations/outbox/*.sql")
	require.NoError(t, err)
	for _, path := range paths {
		run("", "psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", path, "--dbname", fromFiles)
	}
	var printed strings.Builder
	require.NoError(t, Print(&printed, "outbox"))
	run(printed.String(), "psql", "-X", "-1", "-v", "ON_ERROR_STOP=1", "-f", "-", "--dbname", fromPrint)

	want := dump(migrated)
	require.Contains(t, want, "CREATE TABLE outbox.messages")
	for _, url := range []string{fromFiles, fromPrint} {
		assert.Equal(t, want, dump(url))
		conn := connect(t, url)
		require.NoError(t, Check(t.Context(), conn, "outbox"))
		applied, err := Apply(t.Context(), conn, "outbox", quiet)
		require.NoError(t, err)
		assert.Empty(t, applied)
	}
}

func TestFilesAreNumberedWithoutGaps(t *testing.T) {
	fsys := fstest.MapFS{"s/0001_a.sql": {}, "s/0003_c.sql": {}}
	_, err := load(fsys, "s")
	require.ErrorContains(t, err, "s/0003_c.sql must start with 0002_")
	_, err = load(fsys, "other")
	require.ErrorContains(t, err, "no migrations")
}
