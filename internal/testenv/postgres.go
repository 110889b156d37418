package testenv

import (
	"context"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/migrations"
)

const outboxTemplate = "outbox_template"

// Postgres is a PostgreSQL server. Its superuser is postgres, and every role
// is trusted on loopback.
type Postgres struct {
	server
	binDir       string
	makeTemplate func() error
}

// The shared server is never crashed, so it can spare the disk.
var sharedPostgres = shared(StartPostgres, "fsync=off", "full_page_writes=off")

// SharedPostgres returns the test binary's own server. A test that stops or
// kills a server starts another with StartPostgres.
func SharedPostgres(t testing.TB) *Postgres {
	t.Helper()
	return sharedPostgres(t)
}

// StartPostgres starts a new server. Each setting has the form name=value.
func StartPostgres(ctx context.Context, settings ...string) (*Postgres, error) {
	return startPostgres(ctx, settings, "initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
}

// startPostgres fills the data folder by running fill, a program and its arguments.
func startPostgres(ctx context.Context, settings []string, fill ...string) (*Postgres, error) {
	p := &Postgres{}
	p.makeTemplate = sync.OnceValue(p.migrateTemplate)
	if err := p.launch(ctx, "postgres", func(ctx context.Context) error { return p.prepare(ctx, settings, fill) }); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Postgres) prepare(ctx context.Context, settings, fill []string) error {
	// Some systems link only a few of the programs into PATH.
	initdb, err := filepath.EvalSymlinks(initdbProgram.find())
	if err != nil {
		return err
	}
	p.binDir = filepath.Dir(initdb)
	owner, err := unprivilegedOwner(p.Dir())
	if err != nil {
		return err
	}
	command := func(name string, args ...string) *exec.Cmd {
		cmd := exec.Command(p.Bin(name), append(args, "-D", p.workspace.path("data"))...)
		cmd.Env = []string{"LC_ALL=C", "TZ=UTC", "PATH=" + os.Getenv("PATH")}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: owner}
		return cmd
	}

	var args []string
	for _, setting := range append([]string{
		"listen_addresses=127.0.0.1",
		"port=" + strconv.Itoa(p.port),
		"unix_socket_directories=",
		"max_connections=300",
		"dynamic_shared_memory_type=mmap", // in the data folder, so that a kill leaves nothing elsewhere
	}, settings...) {
		args = append(args, "-c", setting)
	}
	p.command = func() *exec.Cmd { return command("postgres", args...) }
	p.probe = func(ctx context.Context) error { return p.Exec(ctx, "postgres", "SELECT 1") }
	p.stopSignal = syscall.SIGINT // SIGTERM would wait for clients to leave
	return p.workspace.run(ctx, fill[0], command(fill[0], fill[1:]...))
}

// unprivilegedOwner gives dir to the user nobody if this is root, as whom
// Postgres refuses to run. Otherwise it returns nil.
func unprivilegedOwner(dir string) (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, err
	}
	var uid, gid int
	if _, err := fmt.Sscan(nobody.Uid+" "+nobody.Gid, &uid, &gid); err != nil {
		return nil, err
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, os.Chown(dir, uid, gid)
}

// Bin returns the path of one of this server's programs, such as psql.
func (p *Postgres) Bin(name string) string { return filepath.Join(p.binDir, name) }

// URL returns the superuser's URL for a database.
func (p *Postgres) URL(database string) string {
	u := url.URL{Scheme: "postgres", User: url.User("postgres"), Host: p.Addr(), Path: "/" + database, RawQuery: "sslmode=disable"}
	return u.String()
}

// Exec runs SQL in a database as the superuser, on a connection of its own.
func (p *Postgres) Exec(ctx context.Context, database, sql string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := pgconn.Connect(ctx, p.URL(database))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	return conn.Exec(ctx, sql).Close()
}

// NewDatabase returns the URL of a new, empty database.
func (p *Postgres) NewDatabase(t testing.TB) string {
	t.Helper()
	return p.clone(t, "template0")
}

// NewOutbox returns the URL of a new database that has every migration applied.
func (p *Postgres) NewOutbox(t testing.TB) string {
	t.Helper()
	require.NoError(t, p.makeTemplate())
	return p.clone(t, outboxTemplate)
}

// clone leaves the copy until Close: dropping a database forces a checkpoint
// and waits on every other connection, which parallel tests would feel.
func (p *Postgres) clone(t testing.TB, template string) string {
	t.Helper()
	name := uniqueName("test")
	require.NoError(t, p.Exec(context.Background(), "postgres", "CREATE DATABASE "+name+" TEMPLATE "+template))
	return p.URL(name)
}

func (p *Postgres) migrateTemplate() error {
	ctx := context.Background()
	if err := p.Exec(ctx, "postgres", "CREATE DATABASE "+outboxTemplate); err != nil {
		return err
	}
	files, err := fs.Glob(migrations.FS, "*/*.sql")
	if err != nil {
		return err
	}
	for _, file := range files {
		sql, err := migrations.FS.ReadFile(file)
		if err != nil {
			return err
		}
		if err := p.Exec(ctx, outboxTemplate, string(sql)); err != nil {
			return fmt.Errorf("apply %s: %w", file, err)
		}
	}
	return nil
}
