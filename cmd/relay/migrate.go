package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

// migration is one run of `relay migrate`.
type migration struct {
	namespace      *string // nil without the flag
	create, rebind bool
	out            io.Writer
	log            *slog.Logger
}

func migrateCommand() *cobra.Command {
	var (
		m                migration
		printOnly, inbox bool
		namespace        string
	)
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Create or upgrade the outbox schema, or the inbox schema",
		Long: "Create or upgrade each outbox that RELAY_SCHEMA, RELAY_DATABASES and RELAY_SHARDS_FILE select.\n" +
			"A pattern takes only those that exist. It goes on past one that fails, and ends with a list of what is left.\n" +
			"With --inbox, migrate the inbox schema at RELAY_DATABASE_URL instead, which belongs in a consumer's database.\n" +
			"It is safe to repeat, to run from several places at once, and to run beside writers.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			m.out = cmd.OutOrStdout()
			if cmd.Flags().Changed("id-namespace") {
				if len(namespace) > 255 || !utf8.ValidString(namespace) || strings.ContainsFunc(strings.TrimSpace(namespace), unicode.IsControl) {
					return errors.New("--id-namespace: expected at most 255 bytes of UTF-8, with no control character")
				}
				m.namespace = new(strings.TrimSpace(namespace))
			}
			switch {
			case inbox && printOnly:
				return migrate.Print(m.out, migrate.Inbox)
			case inbox:
				return m.inbox(cmd.Context())
			case printOnly:
				return m.print()
			}
			return m.outboxes(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&printOnly, "print", false, "print the SQL and do not connect")
	flags.BoolVar(&inbox, "inbox", false, "migrate the inbox schema, and not the outbox schema")
	flags.BoolVar(&m.create, "create", false, "also create an outbox in each database that matches a pattern and has none")
	flags.BoolVar(&m.rebind, "rebind", false, "make the functions and triggers of a copied or renamed schema act on that schema")
	flags.StringVar(&namespace, "id-namespace", "", "mix this `name` into the ids that one outbox derives from a dedup_key; '' for none")
	for _, pair := range [][]string{{"inbox", "create"}, {"inbox", "rebind"}, {"inbox", "id-namespace"}, {"print", "create"}, {"print", "rebind"}} {
		cmd.MarkFlagsMutuallyExclusive(pair...)
	}
	return cmd
}

var errOneNamespace = errors.New("--id-namespace is for one outbox, since those that share a namespace derive the same ids; " +
	"name one in RELAY_SCHEMA, with at most one database in RELAY_DATABASES and no RELAY_SHARDS_FILE")

func (m migration) inbox(ctx context.Context) (err error) {
	var database databaseSettings
	if m.log, err = loadSettings(&database); err != nil {
		return err
	}
	var ignored outboxSettings
	_ = config.Load(&ignored) // a mistake in them is no concern of the inbox
	if ignored.Databases.IsSet() || ignored.ShardsFile.IsSet() {
		m.log.Warn("RELAY_DATABASES and RELAY_SHARDS_FILE select only outboxes; the inbox goes into the database of RELAY_DATABASE_URL")
	}
	return m.inOwnDatabase(ctx, &database, migrate.Inbox)
}

func (m migration) print() error {
	var settings outboxSettings
	log, err := loadSettings(&settings)
	if err != nil {
		return err
	}
	schemas := slices.Compact(slices.Sorted(slices.Values(settings.Schemas.Value)))
	switch {
	case slices.ContainsFunc(schemas, func(name string) bool { return strings.Contains(name, "*") }):
		return errors.New("--print does not connect, so RELAY_SCHEMA must have full names, and no *")
	case m.namespace != nil && len(schemas) > 1:
		return errOneNamespace
	case m.namespace == nil && (settings.ShardsFile.IsSet() || settings.Databases.IsSet() && slices.Contains(schemas, pgschema.Default)):
		log.Warn("--print does not know which database or shard its SQL is for; give each an --id-namespace, or their ids may be equal")
	}
	for _, schema := range schemas {
		if err := (migrate.Target{Schema: schema, Namespace: m.namespace}).Print(m.out); err != nil {
			return err
		}
	}
	return nil
}

func (m migration) outboxes(ctx context.Context) (err error) {
	var (
		database databaseSettings
		settings outboxSettings
		logErr   error
	)
	m.log, logErr = startLog()
	if err := mistakes(config.Load(&database, &settings), logErr); err != nil {
		return err
	}
	selection, err := settings.selection(&database)
	switch selection.Create = m.create; {
	case err != nil:
		return err
	case selection.Several() && m.namespace != nil:
		return errOneNamespace
	case m.create && !slices.ContainsFunc(selection.Schemas, func(name string) bool { return !strings.Contains(name, "*") }):
		return errors.New("--create needs a schema's full name in RELAY_SCHEMA")
	case !selection.Several() && len(selection.Databases) == 0:
		return m.inOwnDatabase(ctx, &database, selection.Schemas[0])
	}
	connections := outboxes.CommandConnections
	if settings.MaxConnections.IsSet() {
		connections = min(connections, settings.MaxConnections.Value)
	}
	return m.selected(ctx, selection, connections, time.Minute)
}

func (m migration) inOwnDatabase(ctx context.Context, database *databaseSettings, schema string) error {
	pool, err := newPool(&database.URL, "relay migrate")
	if err != nil {
		return err
	}
	defer pool.Close()
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return fmt.Errorf("%s: %w", database.URL.Source(), err)
	}
	defer conn.Release()
	return m.only(ctx, conn.Conn(), migrate.Target{Schema: schema})
}

// only migrates a schema when no other waits for its turn.
func (m migration) only(ctx context.Context, conn *pgx.Conn, target migrate.Target) error {
	done, err := m.apply(ctx, conn, target, migrate.Tries)
	for _, line := range done {
		_, _ = fmt.Fprintln(m.out, line)
	}
	if err == nil {
		_, err = fmt.Fprintf(m.out, "The %s schema is up to date.\n", migrate.Shown(target.Schema))
	}
	return err
}

// apply returns a line for each change, also beside an error.
func (m migration) apply(ctx context.Context, conn *pgx.Conn, target migrate.Target, tries int) (done []string, err error) {
	if m.rebind {
		if changed, err := migrate.Rebind(ctx, conn, target.Schema); err != nil {
			return nil, err
		} else if changed {
			done = append(done, "Rebound the functions and triggers")
		}
	}
	target.Namespace = m.namespace
	applied, err := target.Apply(ctx, conn, tries, m.log)
	for _, name := range applied {
		done = append(done, "Applied "+name)
	}
	if err == nil {
		err = migrate.Check(ctx, conn, target.Schema) // the schema may be ahead of this build
	}
	if err != nil || m.namespace == nil {
		return done, err
	}
	old, err := migrate.SetNamespace(ctx, conn, target.Schema, *m.namespace)
	if err == nil && old != *m.namespace {
		done = append(done, fmt.Sprintf("Changed the id namespace from %q to %q. A dedup_key that was used before gives another id, "+
			"so its repeat is sent, and handled, as a new message.", old, *m.namespace))
	}
	return done, err
}
