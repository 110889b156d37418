package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

func pauseCommand() *cobra.Command {
	cmd := pausing(true, &cobra.Command{
		Use:   "pause [DESTINATION]",
		Short: "Stop all relays from sending a destination's messages",
		Long: "Stop all relays from sending a destination's messages, until `relay resume`. It returns once\n" +
			"the batches in flight are done. Writers go on, and the pause outlasts restarts.",
	})
	cmd.Flags().BoolP("yes", "y", false, "pause a destination that has no messages and has never had a relay")
	return cmd
}

func resumeCommand() *cobra.Command {
	return pausing(false, &cobra.Command{Use: "resume [DESTINATION]", Short: "End a pause"})
}

func pausing(pause bool, cmd *cobra.Command) *cobra.Command {
	var destination string
	var by outboxdb.Operator
	addOperatorFlags(cmd, &by)
	cmd.Flags().StringVar(&destination, "destination", "", "the destination "+ownDestinationHelp)
	cmd.Args = cobra.MaximumNArgs(1)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if len(args) == 1 {
			if destination != "" || args[0] == "" {
				return fmt.Errorf("name the destination once; see `%s --help`", cmd.CommandPath())
			}
			destination = args[0]
		}
		if destination, err = ownDestination(destination); err != nil {
			return err
		}
		return withAdmin(cmd, "", func(ctx context.Context, a *admin.Admin) error {
			// Pausing a misspelt name would leave the real one running.
			if yes, _ := cmd.Flags().GetBool("yes"); !yes {
				if err := checkDestination(ctx, a, a.Outbox, destination); pause && errors.As(err, new(exitError)) {
					return fmt.Errorf("%w\nAdd --yes to pause it all the same", err)
				} else if err != nil {
					return err
				}
			}
			change, inForce, did, same := a.Resume, a.Resumed, "Resumed %s.\n", "%s was not paused.\n"
			if pause {
				change, inForce, did, same = a.Pause, a.Paused, "Paused %s. No batch is in flight.\n", "%s was paused already.\n"
			}
			progress := term.StartProgress(cmd.ErrOrStderr(), "Waiting for the batches in flight")
			changed, err := change(ctx, destination, named(by))
			progress.Stop()
			if err != nil {
				return err
			}
			outcome := map[string]any{"destination": destination, "paused": pause, "changed": changed}
			if a.Outbox != "" {
				outcome["outbox"] = a.Outbox
			}
			var earlier *outboxdb.Action
			var problems []admin.Problem
			if !changed {
				did = same
				earlier, err = inForce(ctx, destination)
			} else if !pause {
				problems, err = a.Standstills(ctx, destination)
			}
			return cmp.Or(report(cmd, outcome, func(w io.Writer, _ map[string]any) {
				fmt.Fprintf(w, did, term.Word(destination)+inOutbox(a.Outbox))
				if earlier != nil {
					fmt.Fprintf(w, "There was %s.\n", term.Line(admin.Did(earlier)))
				}
				printStandstills(w, problems)
			}), err)
		})
	}
	return cmd
}

func printStandstills(w io.Writer, problems []admin.Problem) {
	for _, p := range problems {
		fmt.Fprintf(w, "%s. %s.\n", term.Line(p.Text), term.Line(p.Next))
	}
}
