package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/user"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

func operatorCommands() []*cobra.Command {
	commands := []*cobra.Command{
		statusCommand(), listCommand(), traceCommand(), retryCommand(), discardCommand(), replayCommand(),
		pauseCommand(), resumeCommand(), enqueueCommand(),
	}
	for _, cmd := range commands {
		addJSONFlag(cmd)
		cmd.PreRunE = refuseEmptyFlags
		cmd.ValidArgsFunction = cobra.NoFileCompletions
		_ = cmd.RegisterFlagCompletionFunc("destination", completeDestinations)
	}
	return commands
}

// withAdmin first checks that the outbox knows the destination, unless that is empty.
func withAdmin(ctx context.Context, destination string, use func(context.Context, *admin.Admin) error) error {
	return withDatabase(ctx, "outbox", func(pool *pgxpool.Pool) error {
		a := admin.New(outboxdb.New(pool, outboxdb.DefaultSchema))
		if err := checkDestination(ctx, a, destination); err != nil {
			return err
		}
		return use(ctx, a)
	})
}

func completeDestinations(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), 3*time.Second)
	defer cancel()
	var names []string
	_ = withAdmin(ctx, "", func(ctx context.Context, a *admin.Admin) (err error) {
		names, _, err = a.Destinations(ctx)
		return err
	})
	return slices.DeleteFunc(names, func(name string) bool { return term.Line(name) != name }), cobra.ShellCompDirectiveNoFileComp
}

const ownDestinationHelp = "(default: RELAY_DESTINATION, or else default)"

// ownDestination is the one that was named, or else the one that a relay in
// this environment would serve.
func ownDestination(named string) (string, error) {
	if named != "" {
		return named, nil
	}
	var settings struct {
		Destination config.Text `envconfig:"RELAY_DESTINATION" default:"default" expect:"a name" max:"255"`
	}
	err := mistakes(config.Load(&settings))
	return settings.Destination.Value, err
}

// checkDestination fails for a name of which the outbox has no trace.
func checkDestination(ctx context.Context, a *admin.Admin, name string) error {
	if name == "" {
		return nil
	}
	names, more, err := a.Destinations(ctx)
	if err != nil || more || slices.Contains(names, name) {
		return err
	}
	next := "`relay status` lists those that do"
	if nearest := admin.Nearest(name, names); nearest != "" {
		next = "did you mean " + term.Word(nearest) + "?"
	}
	return exitError{exitNotFound, fmt.Errorf("the destination %s has no messages and has never had a relay; %s", term.Word(name), next)}
}

func addOperatorFlags(cmd *cobra.Command, by *outboxdb.Operator) {
	cmd.Flags().StringVar(&by.Name, "by", "", "your name, for the record (default: your login)")
	cmd.Flags().StringVar(&by.Reason, "reason", "", "why, for the record")
}

// named fills in the login of an operator who gave no name.
func named(by outboxdb.Operator) outboxdb.Operator {
	login := fmt.Sprint("uid ", os.Getuid())
	if current, err := user.Current(); err == nil {
		login = current.Username
	}
	by.Name = cmp.Or(by.Name, login)
	return by
}
