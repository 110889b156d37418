package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// The relay's grants, as in docs/schema.md. Objects are found in the catalog,
// since looking them up by name needs one of the grants.
const missingGrantsSQL = `
	SELECT 'USAGE ON SCHEMA outbox' FROM pg_namespace WHERE nspname = 'outbox' AND NOT has_schema_privilege(oid, 'USAGE')
	UNION ALL (
		SELECT string_agg(privilege, ', ') || ' ON outbox.' || name
		FROM (VALUES ('messages', 'SELECT UPDATE DELETE'), ('lanes', 'SELECT INSERT UPDATE'), ('epoch', 'SELECT INSERT'),
		             ('pauses', 'SELECT'), ('actions', 'SELECT'),
		             ('schema_migrations', 'SELECT'), ('messages_seq_seq', 'SELECT')) needed (name, privileges)
		JOIN pg_class c ON relname = name AND relnamespace = to_regnamespace('outbox'),
		     unnest(string_to_array(privileges, ' ')) privilege
		WHERE NOT has_table_privilege(c.oid, privilege)
		GROUP BY name ORDER BY name)`

func (e *exam) grants(ctx context.Context, tx pgx.Tx) error {
	var role string
	var exists bool
	if err := tx.QueryRow(ctx, `SELECT quote_ident(current_user), to_regnamespace('outbox') IS NOT NULL`).Scan(&role, &exists); err != nil || !exists {
		return err
	}
	missing, err := texts(ctx, tx, missingGrantsSQL)
	if err != nil {
		return err
	}
	if len(missing) > 0 {
		fix := "As the schema's owner:"
		for _, grant := range missing {
			fix += fmt.Sprintf(" GRANT %s TO %s;", grant, role)
		}
		e.fail(fix, "role %s lacks %s", role, strings.Join(missing, "; "))
	}
	e.fine("role %s has all that the relay needs", role)
	return nil
}

func (e *exam) schema(ctx context.Context, tx pgx.Tx) error {
	if err := migrate.Check(ctx, tx, "outbox"); errors.Is(err, migrate.ErrOldBinary) {
		e.fail("Install a newer release of the relay.", "%v", err)
		return errUnmigrated
	} else if errors.Is(err, migrate.ErrOutdated) {
		e.fail("Run `relay migrate` as a role that may create the schema, or that owns it.", "%v", err)
		return errUnmigrated
	} else if err != nil {
		return err
	}
	var version, cache int64
	err := tx.QueryRow(ctx, `
		SELECT (SELECT max(version) FROM outbox.schema_migrations), seqcache
		FROM pg_sequence WHERE seqrelid = 'outbox.messages_seq_seq'::regclass`).Scan(&version, &cache)
	if err != nil {
		return err
	}
	if cache != 1 {
		e.fail("ALTER TABLE outbox.messages ALTER seq SET CACHE 1;",
			"the sequence has CACHE %d, which breaks key order, so the relay sends nothing", cache)
	}
	disabled, err := texts(ctx, tx, `
		SELECT tgname FROM pg_trigger WHERE tgrelid = 'outbox.messages'::regclass
		AND tgname IN ('admit', 'revive', 'doorbell') AND tgenabled IN ('D', 'R') ORDER BY tgname`)
	if err != nil {
		return err
	}
	for _, trigger := range disabled {
		e.warn("ALTER TABLE outbox.messages ENABLE TRIGGER "+trigger+";", "the trigger %s is disabled, so %s", trigger, map[string]string{
			"admit":    "rows are not checked and deliver_at is ignored",
			"revive":   "a failed row that is set to pending loses its place",
			"doorbell": "writers wake no relay",
		}[trigger])
	}
	e.fine("version %d", version)
	return nil
}

func texts(ctx context.Context, tx pgx.Tx, sql string) ([]string, error) {
	rows, _ := tx.Query(ctx, sql) // its error comes with the rows
	return pgx.CollectRows(rows, pgx.RowTo[string])
}
