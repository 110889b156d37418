//go:build compat

package compat

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const patience = time.Minute

// The roles of the release's manual, and the superuser.
const (
	owner     = "postgres"
	writer    = "outbox_writer"
	relayRole = "outbox_relay"
	reader    = "outbox_reader"
	operator  = "outbox_operator"
	consumer  = "consumer"
)

// A site is one user's database, and the programs that run on it.
type site struct {
	t    testing.TB
	url  string
	conn *pgx.Conn
	dir  string
	logs []string // of the programs in the background
}

func emptySite(t testing.TB) *site {
	url := testenv.SharedPostgres(t).NewDatabase(t)
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return &site{t: t, url: url, conn: conn, dir: t.TempDir()}
}

// install makes a version's schemas, and grants what the release's manual says
// and no more. PUBLIC may execute nothing, so a role can call no function that
// a later migration adds.
func install(t testing.TB, v version) *site {
	s := emptySite(t)
	s.exec(`ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC`)
	s.migrate(v)
	for _, role := range []string{writer, relayRole, reader, operator, consumer} {
		s.exec(`DO $$ BEGIN CREATE ROLE ` + role + ` LOGIN; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$`)
	}
	for _, grants := range matches(t, "(?s)```sql\n(GRANT .*?)```", release.read(t, "docs/schema.md", "docs/inbox.md")) {
		s.exec(grants[1])
	}
	s.exec(`GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA outbox TO outbox_writer;
		GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA inbox TO consumer;
		CREATE TABLE effects (n bigint GENERATED ALWAYS AS IDENTITY, message_id text);
		GRANT INSERT ON effects TO consumer`)
	return s
}

func (s *site) migrate(v version) *site {
	s.run(s.command(owner, v.relay, "migrate"))
	s.run(s.command(owner, v.relay, "migrate --inbox"))
	return s
}

func (s *site) exec(sql string) {
	_, err := s.conn.Exec(s.t.Context(), sql)
	require.NoError(s.t, err, sql)
}

// column returns the first column of a query, as text.
func (s *site) column(sql string) []string {
	rows, _ := s.conn.Query(s.t.Context(), `SELECT value::text FROM (`+sql+`) rows (value)`)
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(s.t, err, sql)
	return values
}

func (s *site) value(sql string) string { return strings.Join(s.column(sql), " ") }

// await waits until the query has a row, and gives up at once if a program's SQL fails.
func (s *site) await(sql string) {
	s.until(sql, func() bool { return len(s.column(sql)) > 0 })
}

func (s *site) until(what string, done func() bool) {
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	for {
		finished, logs := done(), ""
		for _, path := range s.logs {
			logs += readFile(s.t, path)
		}
		require.NotContains(s.t, logs, "SQLSTATE")
		if finished {
			return
		}
		require.NoError(s.t, wait.For(ctx, 20*time.Millisecond), "waiting for %s\n%s", what, logs)
	}
}

func (s *site) urlOf(role string) string { return strings.Replace(s.url, owner+"@", role+"@", 1) }

func (s *site) command(role, program, args string, env ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(s.t.Context(), 3*patience)
	s.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, strings.Fields(args)...)
	cmd.Env = append([]string{
		"RELAY_DATABASE_URL=" + s.urlOf(role), "RELAY_CONSUMER_DATABASE_URL=" + s.urlOf(consumer),
		"RELAY_SINK=stdout", "RELAY_HTTP_ADDR=off", "RELAY_POLL_INTERVAL=50ms",
	}, env...)
	return cmd
}

// run returns the output of a command that must end with the given status, or else 0.
func (s *site) run(cmd *exec.Cmd, status ...int) (stdout, stderr string) {
	var out, errs strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &errs
	err := cmd.Run()
	require.Equal(s.t, cmp.Or(status...), cmd.ProcessState.ExitCode(), "%s: %v\n%s%s", cmd, err, &out, &errs)
	return out.String(), errs.String()
}

// start runs a command in the background. All such commands append their
// output to one file, so its lines are in the order in which they were sent.
func (s *site) start(cmd *exec.Cmd) (stop func()) {
	open := func(name string) *os.File {
		file, err := os.OpenFile(filepath.Join(s.dir, name), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
		require.NoError(s.t, err)
		s.t.Cleanup(func() { _ = file.Close() })
		return file
	}
	log := open(fmt.Sprint(len(s.logs), ".log"))
	cmd.Stdout, cmd.Stderr, s.logs = open("sent"), log, append(s.logs, log.Name())
	require.NoError(s.t, cmd.Start())
	s.t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it
	return func() {
		require.NoError(s.t, cmd.Process.Signal(syscall.SIGTERM))
		require.NoError(s.t, cmd.Wait(), "%s\n%s", cmd, readFile(s.t, log.Name()))
	}
}

// sent returns the lines that relays have printed.
func (s *site) sent() string { return readFile(s.t, filepath.Join(s.dir, "sent")) }

// consume gives lines of the stdout sink to a version's consumer, and returns its metrics.
func (s *site) consume(v version, lines string, env ...string) string {
	cmd := s.command(consumer, v.app, "consume metrics", env...)
	cmd.Dir, cmd.Stdin = s.dir, strings.NewReader(lines)
	_, log := s.run(cmd)
	require.NotContains(s.t, log, "SQLSTATE")
	return readFile(s.t, filepath.Join(s.dir, "metrics"))
}

// matches returns at least one match, so that a changed format cannot empty a check.
func matches(t testing.TB, pattern, text string) [][]string {
	found := regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	require.NotEmpty(t, found, pattern)
	return found
}
