package outboxdb

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"
	"text/template"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// Table is one of the application's own, whose inserts a trigger is to copy into the outbox.
type Table struct {
	Schema, Name string
	Columns      []Column
	Heirs        []string // tables that inherit from it, and are not partitions
	Unlogged     bool
	Publications []Publication
}

// Publication is how one publishes a Table.
type Publication struct {
	Name              string
	Inserts, Filtered bool
	Columns           []string
}

// Column is a column of a Table.
type Column struct {
	Name string
	Type string // the name in pg_type, beneath any domain, or "enum"
}

// TableToAdopt finds a table in the catalog.
func (db *DB) TableToAdopt(ctx context.Context, name string) (t Table, err error) {
	conn, release, err := db.acquire(ctx)
	if err != nil {
		return t, err
	}
	defer release()
	var isTable bool
	err = conn.QueryRow(ctx, statement("adopt/table"), strings.TrimSpace(name)).Scan(&t.Schema, &t.Name, &isTable, &t.Columns)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return t, fmt.Errorf("the table %q does not exist; give it as SCHEMA.TABLE, in the database that has the outbox schema", name)
	case err != nil:
		return t, fmt.Errorf("look for the table %q: %w", name, err)
	case !isTable:
		return t, fmt.Errorf("%s is not a table; name the table that Debezium reads", pgx.Identifier{t.Schema, t.Name}.Sanitize())
	case t.Schema == db.schema && t.Name == "messages":
		return t, fmt.Errorf("%s.messages is the relay's own table; name the table that Debezium reads", migrate.Shown(db.schema))
	}
	err = conn.QueryRow(ctx, statement("adopt/rows"), pgx.Identifier{t.Schema, t.Name}.Sanitize()).Scan(&t.Heirs, &t.Unlogged, &t.Publications)
	return t, err
}

// Trigger holds pieces of SQL, with every name and literal already quoted.
type Trigger struct {
	Table, Name, Function, Body                                  string
	ID, Destination, Topic, Key, Payload, PayloadBinary, Headers string
	// TextID and Route are set if each row needs that column checked.
	TextID, Route string
}

//go:embed sql/adopt/trigger.sql.tmpl
var triggerTemplate string

// TriggerScript returns the SQL that installs a trigger, for someone to read and run.
func (db *DB) TriggerScript(g Trigger) (string, error) {
	// A line break would end a comment, and an escape would reach the terminal.
	for _, sql := range []string{g.Table, g.ID, g.Destination, g.Topic, g.Key, g.Payload, g.PayloadBinary, g.Headers} {
		if !utf8.ValidString(sql) || strings.ContainsFunc(sql, func(r rune) bool { return !unicode.IsGraphic(r) }) {
			return "", fmt.Errorf("a name in %q has a character that cannot be printed; rename it", sql)
		}
	}
	templates := template.Must(template.New("script").Parse(db.bind(triggerTemplate)))
	var body, script strings.Builder
	if err := templates.ExecuteTemplate(&body, "body", g); err != nil {
		return "", err
	}
	quote := "$body$"
	for strings.Contains(body.String(), quote) {
		quote = "$_" + quote[1:]
	}
	g.Body = quote + body.String() + quote
	err := templates.Execute(&script, g)
	return script.String(), err
}
