package testenv

import (
	"context"
	"errors"
	"net/url"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
)

// PgBouncer is a pooler in transaction mode for every database of one server.
// Clients are trusted, and all reach the server as postgres.
type PgBouncer struct{ server }

// NewPgBouncer starts a pooler that ends with the test.
func NewPgBouncer(t testing.TB, postgres *Postgres, confLines ...string) *PgBouncer {
	t.Helper()
	b, err := StartPgBouncer(t.Context(), postgres, confLines...)
	require.NoError(t, err)
	t.Cleanup(b.Close)
	return b
}

// StartPgBouncer starts a new pooler, with confLines at the end of its [pgbouncer] section.
func StartPgBouncer(ctx context.Context, postgres *Postgres, confLines ...string) (*PgBouncer, error) {
	b := &PgBouncer{}
	if err := b.launch(ctx, "pgbouncer", func(context.Context) error { return b.prepare(postgres, confLines) }); err != nil {
		return nil, err
	}
	return b, nil
}

func (b *PgBouncer) prepare(postgres *Postgres, confLines []string) error {
	owner, err := unprivilegedOwner(b.Dir())
	if err != nil {
		return err
	}
	const file = "pgbouncer.ini"
	b.command = func() *exec.Cmd {
		cmd := exec.Command(pgbouncerProgram.find(), file)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: owner}
		return cmd
	}
	b.stopSignal = syscall.SIGQUIT // from 1.23, SIGTERM would wait for clients to leave
	b.probe = func(ctx context.Context) error {
		conn, err := pgconn.Connect(ctx, b.Through(postgres.URL("postgres")))
		if err != nil {
			return err
		}
		return errors.Join(conn.Exec(ctx, "SELECT 1").Close(), conn.Close(ctx))
	}
	conf := append([]string{
		"[databases]",
		"* = host=127.0.0.1 user=postgres port=" + strconv.Itoa(postgres.port),
		"[pgbouncer]",
		"listen_addr = 127.0.0.1",
		"listen_port = " + strconv.Itoa(b.port),
		"unix_socket_dir =",
		"auth_type = any",
		"pool_mode = transaction",
		// Clients then seldom get the same backend twice, which exposes session state.
		"server_round_robin = 1",
	}, confLines...)
	return errors.Join(b.workspace.writeLines(file, conf...), os.Chmod(b.workspace.path(file), 0o644))
}

// Through turns a URL of the pooled server into one that goes through the pooler.
func (b *PgBouncer) Through(databaseURL string) string { return Via(databaseURL, b.Addr()) }

// Via returns the URL with another host and port, such as a proxy's.
func Via(serverURL, addr string) string {
	u, err := url.Parse(serverURL)
	if err != nil {
		panic(err)
	}
	u.Host = addr
	return u.String()
}
