package doctor

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/stdout"
)

// Some checks look at the whole server, so these tests run one at a time.
func TestMain(m *testing.M) { testenv.Main(m) }

func patientAt(url string) Patient {
	return Patient{Database: outboxdb.Address{URL: url}, Destinations: []Destination{{Name: "default"}}, PollOnly: true}
}

func open(t *testing.T, url string) *pgx.Conn {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func exec(t *testing.T, conn *pgx.Conn, statements ...string) {
	t.Helper()
	for _, sql := range statements {
		_, err := conn.Exec(t.Context(), sql)
		require.NoError(t, err, sql)
	}
}

func newPatient(t *testing.T) (Patient, *pgx.Conn) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	return patientAt(url), open(t, url)
}

// asNewRole returns the patient as a role without rights, and the role's name.
func asNewRole(t *testing.T, p Patient, admin *pgx.Conn) (Patient, string) {
	role := "role_" + admin.Config().Database
	exec(t, admin, "CREATE ROLE "+role+" LOGIN")
	p.Database.URL = strings.Replace(p.Database.URL, "postgres@", role+"@", 1)
	return p, role
}

// said returns one check's findings, as lines of "severity: detail | fix".
func said(t *testing.T, p Patient, check string) string {
	var lines []string
	for _, f := range Examine(t.Context(), p) {
		assert.Equal(t, f.Severity == sinks.Fine, f.Fix == "", "a fix goes with each problem: %+v", f)
		if f.Check == check {
			lines = append(lines, fmt.Sprintf("%s: %s | %s", f.Severity, f.Detail, f.Fix))
		}
	}
	return strings.Join(lines, "\n")
}

// mends requires a finding, runs the SQL in its fix, and requires it to be gone.
func mends(t *testing.T, p Patient, admin *pgx.Conn, check, finding string) {
	t.Helper()
	line := regexp.MustCompile(finding + `.* \| .*?((?:GRANT|ALTER|VACUUM|SELECT|ROLLBACK) .*;)`)
	before := said(t, p, check)
	require.Regexp(t, line, before)
	exec(t, admin, line.FindStringSubmatch(before)[1])
	require.Eventually(t, func() bool { return !line.MatchString(said(t, p, check)) }, time.Minute, 50*time.Millisecond)
}

func TestAHealthyDatabasePassesAndIsLeftAlone(t *testing.T) {
	server, err := testenv.StartPostgres(t.Context())
	require.NoError(t, err)
	defer server.Close()
	p := patientAt(server.NewOutbox(t))
	p.PollOnly, p.Destinations[0].Sink = false, stdout.New(io.Discard)
	admin := open(t, p.Database.URL)
	exec(t, admin, `SELECT outbox.enqueue('orders')`)

	var checks []string
	for _, f := range Examine(t.Context(), p) {
		assert.Equal(t, sinks.Fine, f.Severity, f)
		checks = append(checks, f.Check)
	}
	assert.Equal(t, strings.Fields("database grants schema pooler listen durability transactions bloat messages pause login"), checks)
	var left string
	require.NoError(t, admin.QueryRow(t.Context(), `
		SELECT concat_ws(' ', status, (SELECT count(*) FROM outbox.lanes), (SELECT count(*) FROM outbox.epoch)) FROM outbox.messages`).Scan(&left))
	assert.Equal(t, "pending 0 0", left)

	t.Run("and then with careless settings", func(t *testing.T) {
		for _, setting := range []string{"fsync = off", "full_page_writes = off", "synchronous_commit = off", "autovacuum = off",
			"max_prepared_transactions = 1"} {
			exec(t, admin, "ALTER SYSTEM SET "+setting)
		}
		require.NoError(t, server.Stop())
		require.NoError(t, server.Start(t.Context()))
		assert.Regexp(t, `^warning: fsync is off.*\nwarning: full_page_writes is off.*\nwarning: synchronous_commit is off, .*$`, said(t, p, "durability"))
		onNeon := p // as far as the doctor can tell
		onNeon.Database.URL += "&neon.tenant_id=1"
		assert.NotContains(t, said(t, onNeon, "durability"), "fsync")
		assert.Regexp(t, `^warning: autovacuum is off,`, said(t, p, "bloat"))
		assert.Regexp(t, `^warning: the relay only polls.* Set max_prepared_transactions = 0`, said(t, p, "listen"))

		admin := open(t, p.Database.URL)
		exec(t, admin, `BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'it''s stuck'; SELECT pg_sleep(0.01)`)
		p.limits = limits{transactionTime: time.Millisecond, transactionAge: 1000}
		mends(t, p, admin, "transactions", `warning: prepared transaction`)
	})
}

func TestConnectionFailuresAreToldApart(t *testing.T) {
	p, admin := newPatient(t)
	url, database := p.Database.URL, admin.Config().Database
	down := testenv.NewProxy(t, testenv.SharedPostgres(t).Addr())
	down.Refuse(true)
	limited, role := asNewRole(t, p, admin)
	exec(t, admin, "ALTER ROLE "+role+" CONNECTION LIMIT 0", "ALTER DATABASE "+database+" SET default_transaction_read_only = on")
	for address, fix := range map[string]string{
		testenv.Via(url, down.Addr()):                           "Start the database",
		strings.Replace(url, "postgres@", "nobody:hunter2@", 1): "Correct the user",
		strings.Replace(url, database, "misspelt", 1):           "Correct the database's name",
		limited.Database.URL:                                    "Close idle connections",
		url:                                                     "Point RELAY_DATABASE_URL at the primary",
	} {
		finding := said(t, patientAt(address), "database")
		assert.Regexp(t, `^failure: .* \| `+fix, finding)
		assert.NotContains(t, finding, "hunter2")
	}
}

func TestSchema(t *testing.T) {
	assert.Regexp(t, "^failure: .* schema is missing.* Run `relay migrate`", said(t, patientAt(testenv.SharedPostgres(t).NewDatabase(t)), "schema"))

	p, admin := newPatient(t)
	exec(t, admin, `ALTER TABLE outbox.messages ALTER seq SET CACHE 20, DISABLE TRIGGER admit`)
	mends(t, p, admin, "schema", `failure: the sequence has CACHE 20`)
	mends(t, p, admin, "schema", `warning: the trigger admit is disabled`)
	exec(t, admin, `ALTER TABLE outbox.messages DISABLE TRIGGER derive`)
	mends(t, p, admin, "schema", `warning: the trigger derive is disabled`)
	current := said(t, p, "schema")
	exec(t, admin, `TRUNCATE outbox.schema_migrations`)
	assert.Equal(t, current, said(t, p, "schema"))
	exec(t, admin, `INSERT INTO outbox.schema_migrations VALUES (99)`)
	assert.Equal(t, "ok: version 99 | ", said(t, p, "schema"))

	exec(t, admin, `BEGIN; LOCK outbox.pauses`)
	assert.Regexp(t, `^failure: another session has locked`, said(t, p, "pause"))
}

func TestGrantsAreTheDocumentedOnes(t *testing.T) {
	p, admin := newPatient(t)
	p, role := asNewRole(t, p, admin)
	assert.Regexp(t, `^warning: not checked`, said(t, p, "schema"))
	mends(t, p, admin, "grants", `failure: role \w+ lacks USAGE ON SCHEMA outbox; `)

	page, err := os.ReadFile("../../docs/schema.md")
	require.NoError(t, err)
	documented := regexp.MustCompile(`GRANT (.*) ON (.*) TO outbox_relay;`).FindAllStringSubmatch(string(page), -1)
	require.NotEmpty(t, documented)
	exec(t, admin, "DROP OWNED BY "+role)
	for _, grant := range documented {
		exec(t, admin, strings.Replace(grant[0], "outbox_relay", role, 1))
	}
	require.Regexp(t, `^ok: `, said(t, p, "grants"))
	for _, grant := range documented {
		for privilege := range strings.SplitSeq(grant[1], ", ") {
			for object := range strings.SplitSeq(grant[2], ", ") {
				exec(t, admin, fmt.Sprintf("REVOKE %s ON %s FROM %s", privilege, object, role))
				mends(t, p, admin, "grants", `failure: role \w+ lacks `+privilege+" ON "+strings.TrimPrefix(object, "SEQUENCE "))
			}
		}
	}
}

func TestPoolerAndListen(t *testing.T) {
	direct, _ := newPatient(t)
	assert.Regexp(t, `^ok: none`, said(t, direct, "pooler"))
	p := patientAt(testenv.NewPgBouncer(t, testenv.SharedPostgres(t)).Through(direct.Database.URL))
	assert.Regexp(t, `^ok: a pooler`, said(t, p, "pooler"))
	assert.Regexp(t, `^ok: not used`, said(t, p, "listen"))
	p.PollOnly = false
	assert.Regexp(t, `^warning: the relay only polls.* did not arrive.* Set RELAY_LISTEN_DATABASE_URL`, said(t, p, "listen"))
	p.Listen.URL = direct.Database.URL
	assert.Regexp(t, `^ok: a test notification arrived`, said(t, p, "listen"))
}
