package migrations_test

import (
	"io/fs"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/migrations"
)

func TestUpgradingUnderLoadReadsAndRewritesNoRow(t *testing.T) {
	t.Parallel()
	db := firstRelease(t)
	db.exec(`INSERT INTO outbox.messages (topic, key, payload) SELECT 't', n, 'p' FROM generate_series(1, 2000) n`)
	const files = `SELECT array_agg(relfilenode ORDER BY relname) FROM pg_class WHERE relnamespace = 'outbox'::regnamespace AND relname LIKE 'messages%'`
	before := db.text(files)

	// Each writer's statement is prepared before the upgrade, and runs during it and after it.
	var writers errgroup.Group
	upgraded := make(chan struct{})
	for _, sql := range []string{
		`INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', $1, 'p')`,
		`SELECT outbox.enqueue('t', 'p', key => $1, headers => '{"h": 1}')`,
	} {
		writer := db.another()
		writer.exec(sql, "k")
		writers.Go(func() error {
			for {
				select {
				case <-upgraded:
					return writer.try(sql, "k")
				default:
					if err := writer.try(sql, "k"); err != nil {
						return err
					}
				}
			}
		})
	}

	migrator := db.another()
	err := migrator.migrate()
	close(upgraded)
	require.NoError(t, err)
	require.NoError(t, writers.Wait())

	migrator.exec(`SELECT pg_stat_force_next_flush()`)
	assert.Equal(t, "0", migrator.text(`SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'messages'`))
	assert.Equal(t, before, db.text(files))
	assert.Equal(t, "0", db.text(wrongRows))
}

// Vacuum holds this lock, and gives way only to one who has waited for a second.
func TestWritersPassAnUpgradeThatWaitsForVacuum(t *testing.T) {
	t.Parallel()
	vacuum := firstRelease(t)
	writer := vacuum.another()
	writer.exec(`SET lock_timeout = '1ms'`)
	vacuum.exec(`BEGIN; LOCK outbox.messages IN SHARE UPDATE EXCLUSIVE MODE`)
	upgrade := make(chan error, 1)
	migrator := vacuum.another()
	go func() { upgrade <- migrator.migrate() }()

	for writer.text(`SELECT count(*) FROM pg_locks WHERE pid = $1 AND waitstart < now() - interval '1.1s'`, migrator.conn.PgConn().PID()) == "0" {
		require.Empty(t, upgrade, "it did not wait")
		writer.exec(`SELECT outbox.enqueue('t'), pg_sleep(0.02)`)
	}
	vacuum.exec(`COMMIT`)
	require.NoError(t, <-upgrade)
}

func TestTheDoorbellRingsInEachTransactionUnlessItsTriggerIsOff(t *testing.T) {
	t.Parallel()
	writer := firstRelease(t)
	writer.exec(`ALTER TABLE outbox.messages DISABLE TRIGGER doorbell`)
	require.NoError(t, writer.migrate())
	relay := writer.another()
	relay.exec(`LISTEN outbox; SELECT pg_advisory_lock(1869968482, 1)`)

	writer.exec(`SELECT outbox.enqueue('t'); NOTIFY outbox, 'off'`)
	writer.exec(`ALTER TABLE outbox.messages ENABLE TRIGGER doorbell`)
	writer.exec(`SELECT outbox.enqueue('t')`)
	writer.exec(`BEGIN; SAVEPOINT s; SELECT outbox.enqueue('t'); ROLLBACK TO s; SELECT outbox.enqueue('t'); COMMIT`)
	writer.exec(`TRUNCATE outbox.messages; NOTIFY outbox, 'end'`)
	for _, want := range []string{"off", "", "", "", "end"} {
		got, err := relay.conn.WaitForNotification(t.Context())
		require.NoError(t, err)
		require.Equal(t, want, got.Payload)
	}
}

func TestAnUpgradeKeepsTheIdForAUsersTrigger(t *testing.T) {
	t.Parallel()
	db := firstRelease(t)
	db.exec(`CREATE FUNCTION set_key() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.key := NEW.id; RETURN NEW; END';
		CREATE TRIGGER set_key BEFORE INSERT ON outbox.messages FOR EACH ROW EXECUTE FUNCTION set_key()`)
	require.NoError(t, db.migrate())
	db.exec(everyShape)
	assert.Equal(t, "60", db.text(`SELECT count(*) FROM outbox.messages WHERE key = id::text`))
	assert.Equal(t, "0", db.text(wrongRows))
}

func TestAnErasureMigrationThatTimesOutUnderAutocommitChangesNothing(t *testing.T) {
	t.Parallel()
	for schema, busy := range map[string]string{"outbox": "messages", "inbox": "schema_migrations"} {
		db := connect(t, testenv.SharedPostgres(t).NewDatabase(t))
		// psql goes on after an error, too.
		autocommit := func(file string) string {
			sql, err := migrations.FS.ReadFile(file)
			require.NoError(t, err)
			cmd := exec.CommandContext(t.Context(), testenv.SharedPostgres(t).Bin("psql"), "-X", "-q", "--dbname", db.url)
			cmd.Stdin = strings.NewReader("SET lock_timeout = '250ms';\n" + string(sql))
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, string(out))
			return string(out)
		}
		files, err := fs.Glob(migrations.FS, schema+"/*.sql")
		require.NoError(t, err)
		for _, file := range files {
			if strings.HasSuffix(file, "_erasure.sql") {
				const functions = `SELECT md5(string_agg(prosrc, '' ORDER BY oid)) FROM pg_proc WHERE pronamespace = $1::text::regnamespace`
				before := db.text(functions, schema)
				db.exec(`BEGIN; LOCK ` + schema + `.` + busy + ` IN ACCESS SHARE MODE`)
				require.Contains(t, autocommit(file), "lock timeout")
				db.exec(`COMMIT`)
				assert.Equal(t, before, db.text(functions, schema))
			}
			require.NotContains(t, autocommit(file), "ERROR", file)
		}
	}
}
