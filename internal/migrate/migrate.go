// Package migrate applies, prints and checks the SQL files of one schema. A
// schema's name is also the name of its folder in migrations.FS.
package migrate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/migrations"
)

// ErrOutdated means that this build cannot work on a schema until someone
// upgrades one of the two.
var ErrOutdated = errors.New("the database is not migrated")

// ErrOldBinary is the kind of ErrOutdated that no migration mends.
var ErrOldBinary error = oldBinary{}

type oldBinary struct{}

func (oldBinary) Error() string { return "this build is too old for the database" }
func (oldBinary) Unwrap() error { return ErrOutdated }

const (
	undefinedTable   = "42P01"
	undefinedSchema  = "3F000"
	lockNotAvailable = "55P03"
	deadlockDetected = "40P01"
)

// Querier is a pgx connection, pool or transaction.
type Querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Check wraps ErrOutdated, and says what to do, if the schema is missing or too
// old. It accepts a newer schema, so that old and new relays can overlap, unless
// that names a later binary as the oldest that is safe on it.
func Check(ctx context.Context, q Querier, schema string) error {
	return CheckAs(ctx, q, schema, schema)
}

// CheckAs is Check for a schema that has another name than its folder.
func CheckAs(ctx context.Context, q Querier, folder, schema string) error {
	files, err := load(migrations.FS, folder)
	if err != nil {
		return err
	}
	if _, err := hasTables(ctx, q, schema, files[0]); err != nil {
		return err
	}
	return check(ctx, q, schema, files[len(files)-1].version)
}

func check(ctx context.Context, q Querier, schema string, need int) error {
	var have, oldestBinary int
	err := q.QueryRow(ctx, versionQuery(schema), schema).Scan(&have, &oldestBinary)
	if err != nil && !hasCode(err, undefinedTable) && !hasCode(err, undefinedSchema) {
		return err
	}

	command := "relay migrate"
	if schema == "inbox" {
		command += " --inbox"
	}
	switch {
	case have == 0:
		return fmt.Errorf("%w: the %s schema is missing; run `%s`", ErrOutdated, schema, command)
	case have < need:
		return fmt.Errorf("%w: the %s schema is at version %d and this build needs %d; run `%s`",
			ErrOutdated, schema, have, need, command)
	case need < oldestBinary:
		return fmt.Errorf("%w: the %s schema is at version %d, which is safe only for builds made for version %d or later, "+
			"and this one was made for %d; upgrade Outbox Relay", ErrOldBinary, schema, have, oldestBinary, need)
	}
	return nil
}

// Print writes all of the schema's SQL, in the order in which it is applied.
func Print(w io.Writer, schema string) error {
	files, err := load(migrations.FS, schema)
	if err != nil {
		return err
	}
	for _, f := range files {
		if _, err := fmt.Fprintf(w, "-- %s\n%s\n", f.name, f.sql); err != nil {
			return err
		}
	}
	return nil
}

type file struct {
	name    string // outbox/0001_outbox.sql
	version int
	sql     string
}

// load returns at least one file, in name order.
func load(fsys fs.FS, schema string) ([]file, error) {
	names, err := fs.Glob(fsys, schema+"/*.sql")
	if err != nil || len(names) == 0 {
		return nil, fmt.Errorf("there are no migrations for a schema named %q", schema)
	}
	files := make([]file, len(names))
	for i, name := range names {
		number, _, _ := strings.Cut(path.Base(name), "_")
		if version, err := strconv.Atoi(number); err != nil || version != i+1 {
			return nil, fmt.Errorf("the name of migration %s must start with %04d_", name, i+1)
		}
		sql, err := fs.ReadFile(fsys, name)
		if err != nil {
			return nil, err
		}
		files[i] = file{name: name, version: i + 1, sql: string(sql)}
	}
	files[0].sql = dropLeftovers(schema, files) + files[0].sql
	return files, nil
}

// Version returns the version of a schema that has its tables.
func Version(ctx context.Context, q Querier, schema string) (version int, err error) {
	err = q.QueryRow(ctx, versionQuery(schema), pgx.QueryExecModeExec, schema).Scan(&version, nil)
	return version, err
}

// versionQuery reads the version and the oldest safe binary of the schema $1
// from the column defaults that outbox/0002_versions.sql explains. A schema
// without them has its version in the rows, or is at 1 if it has lost those.
// It is safe for every binary.
func versionQuery(schema string) string {
	return `
		WITH defaults AS (
			SELECT attname, pg_get_expr(adbin, adrelid) AS value
			FROM pg_attrdef JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
			WHERE adrelid = to_regclass(quote_ident($1) || '.schema_migrations'))
		SELECT greatest(max(version), (SELECT value::int FROM defaults WHERE attname = 'version'), 1),
		       coalesce((SELECT value::int FROM defaults WHERE attname = 'oldest_binary'), 0)
		FROM ` + pgx.Identifier{schema, "schema_migrations"}.Sanitize()
}

func hasCode(err error, code string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == code
}

// OnlyInbox reports whether the database has tables of an inbox and none of an outbox. It needs no grant.
func OnlyInbox(ctx context.Context, q Querier) (only bool, err error) {
	err = q.QueryRow(ctx, `SELECT coalesce(bool_and(schemaname = 'inbox'), false) FROM pg_catalog.pg_tables
		WHERE (schemaname, tablename) IN (('inbox', 'claims'), ('outbox', 'messages'))`, pgx.QueryExecModeExec).Scan(&only)
	return only, err
}
