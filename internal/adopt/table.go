package adopt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Querier is a connection or a pool.
type Querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

type table struct {
	schema, name string
	columns      []column
}

type column struct {
	Name string
	// Type is the name in pg_type, beneath any domain, or "enum".
	Type string
}

// The name counts first as it is spelled, which is how Debezium's settings
// have it, and then as SQL would read it. The subquery keeps the planner from
// trying that second reading, which can fail, ahead of the first.
const findTable = `
	SELECT c.oid, n.nspname, c.relname, c.relkind IN ('r', 'p')
	FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
	WHERE c.oid = coalesce((
		SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE n.nspname || '.' || c.relname = $1::text OR c.relname::text = $1::text AND pg_table_is_visible(c.oid)
		ORDER BY c.oid LIMIT 1), (SELECT to_regclass($1::text)::oid))`

const listColumns = `
	WITH RECURSIVE typed AS (
		SELECT attnum, attname, atttypid AS type FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
		UNION ALL
		SELECT attnum, attname, typbasetype FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd')
	SELECT attname::text, CASE typtype WHEN 'e' THEN 'enum' ELSE typname::text END
	FROM typed JOIN pg_type t ON t.oid = type WHERE typtype <> 'd' ORDER BY attnum`

func inspect(ctx context.Context, db Querier, name string) (t table, err error) {
	var oid uint32
	var isTable bool
	err = db.QueryRow(ctx, findTable, strings.TrimSpace(name)).Scan(&oid, &t.schema, &t.name, &isTable)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return t, fmt.Errorf("the table %q does not exist; give it as SCHEMA.TABLE, in the database that has the outbox schema", name)
	case err != nil:
		return t, fmt.Errorf("look for the table %q: %w", name, err)
	case !isTable:
		return t, fmt.Errorf("%s is not a table; name the table that Debezium reads", t)
	case t.schema == "outbox" && t.name == "messages":
		return t, errors.New("outbox.messages is the relay's own table; name the table that Debezium reads")
	}
	rows, _ := db.Query(ctx, listColumns, oid)
	t.columns, err = pgx.CollectRows(rows, pgx.RowToStructByPos[column])
	return t, err
}

func (t table) String() string { return pgx.Identifier{t.schema, t.name}.Sanitize() }

// column finds the column for a purpose, and checks its type. Case counts only
// where it tells two columns apart.
func (t table) column(name, purpose string, types []string) (column, error) {
	name = unquote(name)
	var names []string
	var matches []column
	for _, c := range t.columns {
		names = append(names, c.Name)
		if c.Name == name {
			matches = []column{c}
			break
		} else if strings.EqualFold(c.Name, name) {
			matches = append(matches, c)
		}
	}
	if len(matches) != 1 {
		return column{}, fmt.Errorf("%s has no column %q for %s; it has %s", t, name, purpose, strings.Join(names, ", "))
	}
	if c := matches[0]; !slices.Contains(types, c.Type) {
		return column{}, unmatched(fmt.Sprintf("the %s column %q as %s", c.Type, c.Name, purpose),
			"its type must be one of "+strings.Join(types, ", "))
	}
	return matches[0], nil
}

// field is the column of the inserted row.
func (c column) field() string { return "NEW." + pgx.Identifier{c.Name}.Sanitize() }

// text is the column as Debezium's string converter writes it.
func (c column) text() string {
	if c.Type == "bpchar" { // a cast would drop the padding
		return "textin(bpcharout(" + c.field() + "))"
	}
	return c.field() + "::text"
}
