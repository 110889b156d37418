package adopt

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

type table struct{ outboxdb.Table }

type column outboxdb.Column

func (t table) String() string { return pgx.Identifier{t.Schema, t.Name}.Sanitize() }

// column finds the column for a purpose, and checks its type. Case counts only
// where it tells two columns apart.
func (t table) column(name, purpose string, types []string) (column, error) {
	name = unquote(name)
	var names []string
	var matches []column
	for _, c := range t.Columns {
		names = append(names, c.Name)
		if c.Name == name {
			matches = []column{column(c)}
			break
		} else if strings.EqualFold(c.Name, name) {
			matches = append(matches, column(c))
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
