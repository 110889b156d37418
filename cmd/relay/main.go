// Command relay publishes the rows of a PostgreSQL outbox to a message broker.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

func main() {
	if err := rootCommand().ExecuteContext(untilSignal()); err != nil {
		os.Exit(explain(os.Stderr, err))
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "relay",
		Short:         "Outbox Relay publishes the rows of a PostgreSQL outbox to a message broker",
		Version:       readBuild().Version,
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			return refuseRepeatedFlags(cmd, os.Args[1:])
		},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.AddCommand(runCommand(), receiveCommand(), migrateCommand(), versionCommand(), doctorCommand(), inboxCommand())
	root.AddCommand(operatorCommands()...)
	root.AddCommand(adoptCommand())
	return root
}

// untilSignal returns a context that the first SIGINT or SIGTERM ends. The
// second ends the process, with the status that a shell would report.
func untilSignal() context.Context {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		<-signals
		cancel()
		second, _ := (<-signals).(syscall.Signal)
		os.Exit(128 + int(second))
	}()
	return ctx
}
