package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/user"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

func operatorCommands() []*cobra.Command {
	commands := []*cobra.Command{
		statusCommand(), listCommand(), traceCommand(), retryCommand(), discardCommand(), replayCommand(), eraseCommand(),
		pauseCommand(), resumeCommand(), enqueueCommand(),
	}
	for _, cmd := range commands {
		addJSONFlag(cmd)
		addOutboxFlag(cmd)
		cmd.PreRunE = refuseEmptyFlags("outbox", "destination", "status", "topic", "error", "error-id", "group")
		cmd.ValidArgsFunction = cobra.NoFileCompletions
		_ = cmd.RegisterFlagCompletionFunc("destination", completeDestinations)
	}
	return commands
}

// withAdmin first checks that the outbox knows the destination, unless that is empty.
func withAdmin(cmd *cobra.Command, destination string, use func(context.Context, *admin.Admin) error) error {
	return withOutbox(cmd, func(o *openOutbox) error {
		if err := checkDestination(cmd.Context(), o, o.Outbox, destination); err != nil {
			return err
		}
		return use(cmd.Context(), o.Admin)
	})
}

// reader is one outbox, or several.
type reader interface {
	Destinations(ctx context.Context) (names []string, more bool, err error)
	List(ctx context.Context, f outboxdb.Filter, after string, limit int) (*outboxdb.Page, error)
	BlockedKeys(ctx context.Context, destination string, limit int) (keys []outboxdb.BlockedKey, total int64, err error)
	Trace(ctx context.Context, id, destination string) ([]admin.Trace, error)
}

// look is withAdmin for the commands that only read. It returns the outboxes that use could not see.
func (t *target) look(ctx context.Context, destination string, use func(reader) error) ([]admin.Unread, error) {
	if !t.Several() {
		return nil, t.withOne(ctx, func(o *openOutbox) error {
			if err := checkDestination(ctx, o, "", destination); err != nil {
				return err
			}
			return use(o)
		})
	}
	found, closeAll, err := t.find(ctx)
	if err != nil {
		return nil, err
	}
	defer closeAll()
	all := admin.NewAcross(found, t.connections)
	if err = checkDestinationAcross(ctx, all, destination); err == nil {
		err = use(all)
	}
	return all.Unread, err
}

// withOutboxColumn puts the outbox before a row's cells, unless it is empty because there is only one.
func withOutboxColumn(outbox string, cells ...any) []any {
	if outbox == "" {
		return cells
	}
	return append([]any{term.Word(outbox)}, cells...)
}

// outboxHeadings goes with withOutboxColumn, given any row's outbox.
func outboxHeadings(outbox string, headings ...any) []any {
	if outbox != "" {
		outbox = "OUTBOX"
	}
	return withOutboxColumn(outbox, headings...)
}

// inOutbox continues a sentence about a change.
func inOutbox(outbox string) string {
	if outbox == "" {
		return ""
	}
	return " in the outbox " + term.Word(outbox)
}

const completionTimeout = 3 * time.Second

func completeDestinations(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	var names []string
	if t, err := readTarget(cmd); err == nil {
		t.patience = completionTimeout / 2
		_, _ = t.look(ctx, "", func(r reader) (err error) {
			names, _, err = r.Destinations(ctx)
			return err
		})
	}
	return completions(names)
}

func completions(names []string) ([]string, cobra.ShellCompDirective) {
	return slices.DeleteFunc(names, func(name string) bool { return term.Line(name) != name }), cobra.ShellCompDirectiveNoFileComp
}

const ownDestinationHelp = "(default: the one in RELAY_DESTINATIONS or RELAY_DESTINATION, or else default)"

// ownDestination is the one that was named, or else the one that a relay in
// this environment would serve.
func ownDestination(named string) (string, error) {
	if named != "" {
		return named, nil
	}
	if listed, err := listedDestination(); listed != "" || err != nil {
		return listed, err
	}
	var settings struct {
		Destination config.Text `envconfig:"RELAY_DESTINATION" default:"default" expect:"a name" max:"255"`
	}
	err := mistakes(config.Load(&settings))
	return settings.Destination.Value, err
}

// listedDestination is the only one in RELAY_DESTINATIONS, or empty if that is unset.
func listedDestination() (string, error) {
	var listed destinationSettings
	err := mistakes(config.Load(&listed))
	names := listed.Names.Value
	if err == nil && len(names) > 1 {
		err = fmt.Errorf("RELAY_DESTINATIONS has several, so name one with --destination: %s", someNames(names))
	}
	return cmp.Or(names...), err
}

// checkDestinationAcross passes a name that an unread outbox may know.
func checkDestinationAcross(ctx context.Context, all *admin.Across, name string) error {
	if err := checkDestination(ctx, all, "", name); len(all.Unread) == 0 || ctx.Err() != nil {
		return err
	}
	return nil
}

// checkDestination fails for a name of which the outbox has no trace.
func checkDestination(ctx context.Context, r reader, outbox, name string) error {
	if name == "" {
		return nil
	}
	names, more, err := r.Destinations(ctx)
	if err != nil || more || slices.Contains(names, name) {
		return err
	}
	next := "`" + admin.Command(outbox, "status") + "` lists those that do"
	if nearest := admin.Nearest(name, names); nearest != "" {
		next = "did you mean " + term.Word(nearest) + "?"
	}
	return exitError{exitNotFound, fmt.Errorf("the destination %s has no messages and has never had a relay%s; %s", term.Word(name), inOutbox(outbox), next)}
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
