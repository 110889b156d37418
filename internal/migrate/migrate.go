// Package migrate applies, prints and checks the SQL files of one schema: the
// inbox if it is called that, and otherwise an outbox.
package migrate

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

// ErrOutdated means that this build cannot work on a schema until someone
// upgrades one of the two.
var ErrOutdated = errors.New("the database is not migrated")

// ErrCopied comes with ErrOutdated if Rebind is the remedy.
var ErrCopied = errors.New("was copied or renamed")

// ErrOldBinary is the kind of ErrOutdated that no migration mends.
var ErrOldBinary error = oldBinary{}

type oldBinary struct{}

func (oldBinary) Error() string { return "this build is too old for the database" }
func (oldBinary) Unwrap() error { return ErrOutdated }

// Inbox is the one schema that is no outbox.
const Inbox = "inbox"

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
	exists, err := installed(ctx, q, schema)
	if err != nil {
		return err
	} else if !exists {
		return missing(schema)
	}
	return check(ctx, q, schema, len(folderOf(schema).files))
}

func missing(schema string) error {
	return fmt.Errorf("%w: the %s schema is missing; run `%s`", ErrOutdated, Shown(schema), command(schema))
}

func command(schema string) string {
	if schema == Inbox {
		return "relay migrate --inbox"
	}
	return "relay migrate"
}

var plain = regexp.MustCompile(`^\w+$`)

// Shown is a schema's name as it stands in a sentence.
func Shown(schema string) string {
	if plain.MatchString(schema) {
		return schema
	}
	return strconv.Quote(schema)
}

func check(ctx context.Context, q Querier, schema string, need int) error {
	var have, oldestBinary int
	err := q.QueryRow(ctx, versionQuery(schema), pgx.QueryExecModeExec, schema).Scan(&have, &oldestBinary)
	if err != nil && !hasCode(err, undefinedTable) && !hasCode(err, undefinedSchema) {
		return err
	}
	switch {
	case have == 0:
		return missing(schema)
	case have < need:
		return fmt.Errorf("%w: the %s schema is at version %d and this build needs %d; run `%s`",
			ErrOutdated, Shown(schema), have, need, command(schema))
	case need < oldestBinary:
		return fmt.Errorf("%w: the %s schema is at version %d, which is safe only for builds made for version %d or later, "+
			"and this one was made for %d; upgrade Outbox Relay", ErrOldBinary, Shown(schema), have, oldestBinary, need)
	}
	return nil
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
		FROM ` + pgschema.Identifier(schema) + `.schema_migrations`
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
