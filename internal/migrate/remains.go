package migrate

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Tools that clean a database often drop its tables and leave its functions,
// or spare one table. This file deals with what remains of a schema then.

var (
	createsTable    = regexp.MustCompile(`(?m)^CREATE (?:UNLOGGED )?TABLE \w+\.(\w+)`)
	createsFunction = regexp.MustCompile(`(?m)^CREATE (?:OR REPLACE )?FUNCTION \w+\.(\w+)`)
)

// created lists the names that the files give to one kind of object.
func created(kind *regexp.Regexp, files ...file) (names []string) {
	for _, f := range files {
		for _, match := range kind.FindAllStringSubmatch(f.sql, -1) {
			names = append(names, match[1])
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// hasTables reports whether the schema has the tables of the first file. It
// fails if it has only some of them, which no migration mends.
func hasTables(ctx context.Context, q Querier, schema string, first file) (bool, error) {
	var missing string // not an array, which database/sql cannot scan
	tables := created(createsTable, first)
	err := q.QueryRow(ctx, `SELECT coalesce(string_agg($1::text || '.' || name, ', ' ORDER BY name), '') FROM unnest($2::text[]) name
		WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1::text AND tablename = name)`,
		pgx.QueryExecModeExec, schema, tables).Scan(&missing)
	if err != nil || strings.Count(missing, schema+".") == len(tables) {
		return false, err
	}
	if missing != "" {
		return false, fmt.Errorf("%w: it lacks %s, but has others of that schema's tables; restore what is missing or, "+
			"if all that is left may go, run `DROP SCHEMA %s CASCADE` and migrate again", ErrOutdated, missing, schema)
	}
	return true, nil
}

// dropLeftovers is SQL that goes before the first file, which cannot replace a
// function. It leaves other people's functions alone, and fails on their use of ours.
func dropLeftovers(schema string, files []file) string {
	return fmt.Sprintf(`-- Drops the functions that outlasted the tables of an earlier installation.
DO $$
DECLARE
    leftovers text := (SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE pronamespace = to_regnamespace('%[1]s') AND proname = ANY ('{%[2]s}'));
BEGIN
    IF leftovers IS NOT NULL AND NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = '%[1]s' AND tablename = ANY ('{%[3]s}')) THEN
        EXECUTE 'DROP FUNCTION ' || leftovers;
    END IF;
END
$$;

`, schema, strings.Join(created(createsFunction, files...), ","), strings.Join(created(createsTable, files[0]), ","))
}
