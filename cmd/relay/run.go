package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/tracing"
)

func runCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "run",
		Short: "Publish the outbox until stopped",
		Long: "Publish the outbox until SIGTERM or SIGINT, then finish what is in flight.\n" +
			"A second signal stops at once. All settings come from the environment.\n" +
			"Durations look like 500ms, 30s or 7d, and sizes like 512KiB or 4MiB.\n" + config.Help(sections()...),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return run(cmd.Context()) },
	}
}

func run(ctx context.Context) error {
	var database databaseSettings
	var board dashboardSettings
	settings := newRunSettings()
	log, logErr := startLog()
	settingsErr := config.Load(&database, settings, &board)
	sink, sinkErr := openSink(settings.Sink.Value, log)
	if sink != nil {
		defer func() { _ = sink.Close() }()
	}
	if err := mistakes(settingsErr, sinkErr, logErr); err != nil {
		return err
	}

	engineConfig, err := settings.engineConfig(&database)
	if err != nil {
		return err
	}
	formatted, err := settings.formatted(sink)
	if err != nil {
		return err
	}
	traced, flush := tracing.Start(ctx, formatted, tracing.Service{Version: readBuild().Version, Sink: settings.Sink.Value, Destination: settings.Destination.Value}, log)
	defer flush()
	engineConfig.Sink, engineConfig.Logger = traced, log
	relay, err := engine.New(engineConfig)
	if err != nil {
		return err
	}
	defer relay.Close()

	log.Info("starting", "version", readBuild().Version, "sink", settings.Sink.Value, "destination", settings.Destination.Value)
	if settings.HTTPAddr.Value != "" {
		pages, err := board.start(ctx, &database, settings, relay, log)
		if err != nil {
			return err
		}
		stop, err := serve(ctx, &settings.HTTPAddr, routes(relay, pages), log)
		if err != nil {
			return err
		}
		defer stop()
	}
	defer context.AfterFunc(ctx, func() { log.Info("stopping once what is in flight is done; signal again to stop at once") })()
	return relay.Run(ctx)
}
