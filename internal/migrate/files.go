package migrate

import (
	_ "embed"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode"

	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/migrations"
)

// Target is a schema to create or upgrade. All but Schema concern only the namespace of a new outbox.
type Target struct {
	Schema string
	// Namespace replaces the default, unless it is nil. Empty means none.
	Namespace *string
	// Shard names the server, unless that is the first.
	Shard string
	// OtherDatabase means that the database is not the one in the first server's address.
	OtherDatabase bool
}

type file struct {
	name    string // outbox/0001_outbox.sql
	version int
	sql     string
}

type folder struct {
	files  []file
	tables []string // of the first file
}

var inboxFolder, outboxFolder = embedded(Inbox), embedded(pgschema.Default)

func embedded(name string) func() folder {
	return sync.OnceValue(func() folder {
		files, err := load(migrations.FS, name)
		if err != nil {
			panic(err)
		}
		return folder{files, created(createsTable, files[0])}
	})
}

func folderOf(schema string) folder {
	if schema == Inbox {
		return inboxFolder()
	}
	return outboxFolder()
}

// load returns at least one file, in name order.
func load(fsys fs.FS, folder string) ([]file, error) {
	names, err := fs.Glob(fsys, folder+"/*.sql")
	if err != nil || len(names) == 0 {
		return nil, fmt.Errorf("there are no migrations in %q", folder)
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
	return files, nil
}

//go:embed sql/make_room.sql
var makeRoomSQL string

// files returns the SQL as it is run.
func (t Target) files() []file {
	files := slices.Clone(folderOf(t.Schema).files)
	if t.Schema == Inbox {
		files[0].sql = dropLeftovers(Inbox, files) + files[0].sql
		return files
	}
	files[0].sql = makeRoomSQL + "\n" + files[0].sql
	bind := binder(t.Schema)
	for i := range files {
		files[i].sql = bind(files[i].sql)
	}
	if namespace := t.namespace(); namespace != "" {
		files[0].sql += "\n" + setNamespace(t.Schema, namespace)
	}
	return files
}

// binder knows each way in which the files name the default schema. The Python package has its twin.
func binder(schema string) func(sql string) string {
	lock := fmt.Sprint(pgschema.LockSpace(pgschema.Default))
	return pgschema.Binder(schema,
		"to_regnamespace('outbox')", "to_regnamespace("+pgschema.RegName(schema)+")",
		"CREATE SCHEMA outbox", "CREATE SCHEMA "+pgschema.Identifier(schema),
		"pg_notify('outbox'", "pg_notify('"+pgschema.Channel(schema)+"'",
		" "+lock+` spells "outb".`, "",
		lock, fmt.Sprint(pgschema.LockSpace(schema)))
}

// Print is Target.Print with the defaults.
func Print(w io.Writer, schema string) error { return Target{Schema: schema}.Print(w) }

// Print writes all of the schema's SQL, in the order in which it is applied.
func (t Target) Print(w io.Writer) error {
	var all strings.Builder
	for _, f := range t.files() {
		fmt.Fprintf(&all, "-- %s\n%s\n", f.name, f.sql)
	}
	script := all.String()
	if t.Schema != Inbox && (t.Schema != pgschema.Default || t.namespace() != "") {
		script = "-- One statement, so that nothing is changed after a refusal, whatever tool runs it.\n" +
			"DO $outbox$ BEGIN\n\n" + script + "END $outbox$;\n"
	}
	if strings.ContainsFunc(script, func(r rune) bool { return r > unicode.MaxASCII }) {
		script = "SET client_encoding = 'UTF8';\n" + script
	}
	_, err := io.WriteString(w, script)
	return err
}
