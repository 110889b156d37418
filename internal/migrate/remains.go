package migrate

import (
	"context"
	_ "embed"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

// Tools that clean a database often drop its tables and leave its functions,
// or spare one table. A tenant's schema may have tables with our names, or be a
// copy of another. This file tells these from a sound installation.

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

// installed reports whether the schema has the tables of the first file. It
// fails on a state that no migration mends.
func installed(ctx context.Context, q Querier, schema string) (bool, error) {
	s, err := inspect(ctx, q, schema)
	switch tables := folderOf(schema).tables; {
	case err != nil || len(s.lacks) == len(tables):
		return false, err
	case schema != Inbox && !s.marked && (!s.hasFunctions || !slices.Contains(s.lacks, "lanes")):
		return false, nil // someone else's tables, which the first file refuses
	case len(s.lacks) > 0:
		remedy := "drop the outbox's other tables"
		if schema == Inbox || schema == pgschema.Default {
			remedy = "run `DROP SCHEMA " + schema + " CASCADE`"
		}
		prefix := Shown(schema) + "."
		return false, fmt.Errorf("%w: it lacks %s, but has others of that schema's tables; restore what is missing or, "+
			"if all that is left may go, %s and migrate again", ErrOutdated, prefix+strings.Join(s.lacks, ", "+prefix), remedy)
	case s.astray && schema != Inbox:
		return false, fmt.Errorf("%w: the %s schema %w, and its functions or triggers still act on the original; "+
			"run `relay migrate --rebind`, and give a copy an --id-namespace of its own", ErrOutdated, Shown(schema), ErrCopied)
	}
	return true, nil
}

// state has the columns of sql/inspect.sql.
type state struct {
	lacks                        []string
	marked, hasFunctions, astray bool
}

//go:embed sql/inspect.sql
var inspectSQL string

func inspect(ctx context.Context, q Querier, schema string) (s state, err error) {
	var lacks string // not an array, which database/sql cannot scan
	err = q.QueryRow(ctx, inspectSQL, pgx.QueryExecModeExec, schema, folderOf(schema).tables, fmt.Sprint(pgschema.LockSpace(schema))).
		Scan(&lacks, &s.marked, &s.hasFunctions, &s.astray)
	s.lacks = strings.Fields(lacks)
	return s, err
}

// dropLeftovers is SQL that goes before the inbox's first file, which cannot replace a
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
