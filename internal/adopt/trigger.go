package adopt

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// Request says which table to adopt, and how.
type Request struct {
	Router
	Table, Destination string
	// TextID promises that an id column of a text type holds only UUIDs in lower case.
	TextID bool
}

// Debezium writes these types as Postgres does. It has forms of its own for
// others, such as times and decimals.
var (
	idTypes     = []string{"uuid", "text", "varchar", "bpchar"}
	routeTypes  = slices.Concat(idTypes, []string{"citext", "enum"})
	scalarTypes = slices.Concat(routeTypes, []string{"json", "jsonb", "int2", "int4", "int8", "bool"})
	valueTypes  = slices.Concat(scalarTypes, []string{"bytea"})
)

// byteaAsText has the SQL for each binary.handling.mode that makes text.
var byteaAsText = map[string]string{
	"base64":          `translate(encode(%s, 'base64'), E'\n', '')`,
	"base64-url-safe": `translate(encode(%s, 'base64'), E'+/\n', '-_')`,
	"hex":             `encode(%s, 'hex')`,
}

type trigger struct{ outboxdb.Trigger }

// SQL returns a script that installs the trigger. It only reads the catalog.
func SQL(ctx context.Context, db *outboxdb.DB, r Request) (string, error) {
	found, err := db.TableToAdopt(ctx, r.Table)
	if err != nil {
		return "", err
	}
	t := table{found, r.Selection}
	destination := cmp.Or(strings.TrimSpace(r.Destination), "default")
	if len(destination) > 255 {
		return "", errors.New("the destination is over the limit of 255 bytes")
	}
	// One trigger for each table, destination and outbox, within 63 bytes.
	identity := t.Name + "\x00" + destination
	if db.Schema() != outboxdb.DefaultSchema {
		identity += "\x00" + db.Schema()
	}
	digest := sha256.Sum256([]byte(identity))
	name := fmt.Sprintf("%s_to_outbox_%x", strings.ToValidUTF8(t.Name[:min(len(t.Name), 44)], ""), digest[:4])
	g := trigger{outboxdb.Trigger{
		Table: t.String(), Name: pgx.Identifier{name}.Sanitize(), Function: pgx.Identifier{t.Schema, name}.Sanitize(),
		Destination: literal(destination), Payload: "NULL", PayloadBinary: "NULL", Headers: "NULL",
	}}
	key, keyErr := t.column(r.KeyColumn, "the key", scalarTypes)
	g.Key = key.text()
	if err := errors.Join(t.checkRows(), g.setID(t, r), g.setTopic(t, r), keyErr, g.setPayload(t, r), g.setHeaders(t, r)); err != nil {
		return "", err
	}
	return db.TriggerScript(g.Trigger)
}

func (g *trigger) setID(t table, r Request) error {
	id, err := t.column(r.IDColumn, "the id", idTypes)
	if err != nil {
		return fmt.Errorf("%w (the relay's ids are UUIDs)", err)
	}
	g.ID = id.field()
	if id.Type == "uuid" {
		return nil
	}
	if !r.TextID {
		return unmatched(fmt.Sprintf("the %s column %q as the id", id.Type, id.Name),
			"the relay's ids are UUIDs; if it holds only those, in lower case, pass --text-id")
	}
	g.ID, g.TextID = id.field()+"::text::uuid", id.text()
	return nil
}

func (g *trigger) setTopic(t table, r Request) error {
	parts, err := r.topicParts()
	if err != nil {
		return err
	}
	if len(parts) > 1 {
		route, err := t.column(r.RouteColumn, "the topic", routeTypes)
		if err != nil {
			return err
		}
		g.Route = route.text()
	}
	var terms []string
	for i, part := range parts {
		if i > 0 {
			terms = append(terms, g.Route)
		}
		if part != "" {
			terms = append(terms, literal(part))
		}
	}
	g.Topic = strings.Join(terms, " || ")
	return nil
}

func (g *trigger) setPayload(t table, r Request) error {
	mode := strings.ToLower(strings.TrimSpace(r.Bytea))
	encoding, encoded := byteaAsText[mode]
	if !encoded && mode != "bytes" {
		return unmatched(fmt.Sprintf("the bytea mode %q (binary.handling.mode)", r.Bytea), "expected bytes, base64, base64-url-safe or hex")
	}
	payload, err := t.column(r.PayloadColumn, "the payload", valueTypes)
	switch {
	case err != nil:
		return err
	case r.Delegate != "" && (payload.Type != "bytea" || encoded):
		return unmatched(delegateOption, r.Delegate+" rewrites a payload that is not sent as bytes; see docs/debezium.md")
	case payload.Type != "bytea":
		g.Payload = payload.text()
	case encoded:
		g.Payload = fmt.Sprintf(encoding, payload.field())
	default:
		// Debezium never takes bytes for empty.
		g.PayloadBinary = payload.field()
		return nil
	}
	if r.TombstoneOnEmpty {
		// Empty is what Java's trim leaves nothing of.
		g.Payload = fmt.Sprintf(`CASE WHEN %s COLLATE "C" ~ E'[^\\x01-\\x20]' THEN %[1]s END`, g.Payload)
	}
	return nil
}

func (g *trigger) setHeaders(t table, r Request) error {
	headers, err := r.headers()
	if err != nil || len(headers) == 0 {
		return err
	}
	var pairs []string
	for _, h := range headers {
		c, columnErr := t.column(h.column, "a header", scalarTypes)
		err = errors.Join(err, columnErr)
		pairs = append(pairs, literal(h.name), c.text()+` COLLATE "C"`)
	}
	g.Headers = "jsonb_object(ARRAY[" + strings.Join(pairs, ", ") + "])"
	return err
}

// literal reads the same whatever standard_conforming_strings is.
func literal(text string) string {
	quoted := "'" + strings.ReplaceAll(text, "'", "''") + "'"
	if strings.Contains(text, `\`) {
		return "E" + strings.ReplaceAll(quoted, `\`, `\\`)
	}
	return quoted
}

type table struct {
	outboxdb.Table
	Selection
}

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
	return matches[0], t.checkColumn(matches[0].Name)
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
