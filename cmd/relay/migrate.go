package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

func migrateCommand() *cobra.Command {
	var printOnly, inbox bool
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Create or upgrade the outbox schema, or the inbox schema",
		Long: "Create or upgrade the outbox schema in the database at RELAY_DATABASE_URL.\n" +
			"With --inbox, do that for the inbox schema instead, which belongs in a consumer's database.\n" +
			"It is safe to repeat, to run from several places at once, and to run beside writers.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			schema := "outbox"
			if inbox {
				schema = "inbox"
			}
			if printOnly {
				return migrate.Print(cmd.OutOrStdout(), schema)
			}
			return applySchema(cmd.Context(), cmd.OutOrStdout(), schema)
		},
	}
	cmd.Flags().BoolVar(&printOnly, "print", false, "print the SQL and do not connect")
	cmd.Flags().BoolVar(&inbox, "inbox", false, "migrate the inbox schema, and not the outbox schema")
	return cmd
}

func applySchema(ctx context.Context, out io.Writer, schema string) error {
	var database databaseSettings
	log, err := loadSettings(&database)
	if err != nil {
		return err
	}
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

	applied, err := migrate.Apply(ctx, conn.Conn(), schema, log)
	for _, name := range applied {
		_, _ = fmt.Fprintln(out, "Applied", name)
	}
	if err == nil {
		err = migrate.Check(ctx, conn, schema) // the schema may be ahead of this build
	}
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "The %s schema is up to date.\n", schema)
	return err
}
