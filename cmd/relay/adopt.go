package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/adopt"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

func adoptCommand() *cobra.Command {
	request := adopt.Request{Router: adopt.DefaultRouter()}
	var connectorFile string
	cmd := &cobra.Command{
		Use:   "adopt-debezium --table NAME",
		Short: "Print SQL that feeds the outbox from a Debezium outbox table",
		Long: "Print SQL for a trigger that copies each insert on a Debezium outbox table into the outbox.\n" +
			"It reads the table's columns from the outbox's database, and changes nothing.\n" +
			"The defaults are those of Debezium's outbox event router. docs/debezium.md has the cut-over.",
		Example: "  relay adopt-debezium --table public.outboxevent --connector connector.json > adopt.sql",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if request.Table == "" {
				return errors.New("name the table that Debezium reads, as in --table public.outboxevent")
			}
			if cmd.Flags().Changed("connector") {
				if request.Router, err = readConnector(cmd, connectorFile); err != nil {
					return fmt.Errorf("--connector: %w", err)
				}
			}
			if !cmd.Flags().Changed("destination") {
				listed, err := listedDestination()
				if err != nil {
					return err
				}
				request.Destination = cmp.Or(listed, request.Destination)
			}
			return withOutbox(cmd, func(o *openOutbox) error {
				ctx, cancel := context.WithTimeout(cmd.Context(), time.Minute)
				defer cancel()
				script, err := adopt.SQL(ctx, o.db, request)
				if err != nil {
					return err
				}
				if o.Outbox != "" {
					script = "-- For the outbox " + term.Word(o.Outbox) + ". Run it in that database.\n" + script
				}
				_, err = fmt.Fprint(cmd.OutOrStdout(), script)
				return err
			})
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&request.Table, "table", "", "the table that Debezium reads")
	flags.StringVar(&connectorFile, "connector", "", "take the router's settings from this JSON `file` of the connector's configuration")
	flags.StringVar(&request.IDColumn, "id-column", request.IDColumn, "table.field.event.id")
	flags.StringVar(&request.KeyColumn, "key-column", request.KeyColumn, "table.field.event.key")
	flags.StringVar(&request.PayloadColumn, "payload-column", request.PayloadColumn, "table.field.event.payload")
	flags.StringVar(&request.RouteColumn, "route-column", request.RouteColumn, "route.by.field")
	flags.StringVar(&request.Topic, "topic", request.Topic, "route.topic.replacement, in single quotes")
	flags.StringArrayVar(&request.Headers, "header", nil, "send a column as a header: `COLUMN[:header:NAME]`; repeatable")
	flags.StringVar(&request.Bytea, "bytea", request.Bytea, "how to send a bytea payload: bytes, base64, base64-url-safe or hex")
	flags.BoolVar(&request.TombstoneOnEmpty, "tombstone-on-empty", false, "route.tombstone.on.empty.payload")
	flags.BoolVar(&request.TextID, "text-id", false, "accept a text id column; any id but a UUID in lower case then fails its transaction")
	flags.StringVar(&request.Destination, "destination", "default", "the destination of the messages")
	addOutboxFlag(cmd)
	for _, name := range []string{"id-column", "key-column", "payload-column", "route-column", "topic", "header", "bytea", "tombstone-on-empty"} {
		cmd.MarkFlagsMutuallyExclusive("connector", name)
	}
	return cmd
}

func readConnector(cmd *cobra.Command, path string) (adopt.Router, error) {
	file, err := os.Open(path)
	if err != nil {
		return adopt.Router{}, err
	}
	defer func() { _ = file.Close() }()
	router, warnings, err := adopt.ReadConnector(file)
	for _, warning := range warnings {
		cmd.PrintErrln("relay: warning:", warning)
	}
	return router, err
}
