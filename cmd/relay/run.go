package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/tracing"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/cloudevents"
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
	var where outboxSettings
	var board dashboardSettings
	var web httpSettings
	log, logErr := startLog()
	databaseErr := config.Load(&database, &where)
	destinations, destinationsErr := loadDestinations()
	opened, closeSinks, sinksErr := openSinks(destinations, log)
	defer closeSinks()
	if err := mistakes(databaseErr, destinationsErr, config.Load(&board, &web), sinksErr, logErr); err != nil {
		return err
	}
	for _, doubt := range destinationDoubts(destinations) {
		log.Warn(doubt)
	}

	traced, flush := tracing.Start(ctx, readBuild().Version, log)
	defer flush()
	var configs []engine.Config
	for i, d := range destinations {
		c, configErr := d.engineConfig(&database)
		sink, formatErr := d.formatted(opened[i])
		if err := errors.Join(configErr, formatErr); err != nil {
			return err
		}
		c.Sink, c.Logger = traced(sink, d.Sink.Value, c.Destination), log
		c.BatchSize = d.batchSizeFor(opened[i])
		configs = append(configs, c)
	}
	selection, err := where.selection(&database)
	if err != nil {
		return err
	}
	plan := runPlan{&database, &board, destinations, configs, log}
	var relay *runner
	if selection.Several() || len(selection.Databases) > 0 || where.MaxConnections.IsSet() || len(configs) > 1 {
		relay, err = plan.many(selection, where.MaxConnections.Value)
	} else {
		relay, err = plan.one(selection.Schemas[0])
	}
	if err != nil {
		return err
	}
	defer relay.close()

	for _, d := range destinations {
		log.Info("starting", "version", readBuild().Version, "sink", d.Sink.Value, "destination", d.Destination.Value)
	}
	if web.Addr.Value != "" {
		pages, err := relay.pages(ctx)
		if err != nil {
			return err
		}
		stop, err := serve(ctx, &web.Addr, routes(pages, relay.scrapes), log)
		if err != nil {
			return err
		}
		defer stop()
	}
	defer context.AfterFunc(ctx, func() { log.Info("stopping once what is in flight is done; signal again to stop at once") })()
	return relay.run(ctx)
}

type runSettings struct {
	Sink        config.Choice `envconfig:"RELAY_SINK" needed:"true" desc:"Where messages go. It has no default, so that a stray start cannot drain an outbox."`
	Destination config.Text   `envconfig:"RELAY_DESTINATION" scope:"process" default:"default" expect:"a name" max:"255" desc:"The relay sends the rows whose destination column is exactly this."`

	Format      config.Choice `envconfig:"RELAY_FORMAT" default:"raw" oneof:"raw,cloudevents,cloudevents-json" desc:"Send the payload alone, or a CloudEvent in binary or structured mode."`
	EventSource config.Text   `envconfig:"RELAY_CLOUDEVENTS_SOURCE" default:"/outbox" expect:"a URI reference" max:"1024" desc:"The source attribute of CloudEvents."`

	Notify       config.Bool     `envconfig:"RELAY_NOTIFY" default:"true" desc:"Wake on LISTEN/NOTIFY. When false, the relay only polls."`
	ListenURL    config.Secret   `envconfig:"RELAY_LISTEN_DATABASE_URL" scope:"process" form:"postgres" expect:"a PostgreSQL URL or keyword=value string" desc:"A direct address for LISTEN, when RELAY_DATABASE_URL is a pooler."`
	PollInterval config.Duration `envconfig:"RELAY_POLL_INTERVAL" default:"1s" min:"1ms" max:"1d" desc:"The longest idle wait, with or without notifications."`

	Workers    config.Int  `envconfig:"RELAY_WORKERS" default:"4" min:"1" max:"32" desc:"Batches in flight at once. Each uses a database connection."`
	BatchSize  config.Int  `envconfig:"RELAY_BATCH_SIZE" default:"1000" min:"1" max:"100000" desc:"The most rows in a batch."`
	BatchBytes config.Size `envconfig:"RELAY_BATCH_BYTES" default:"4MiB" min:"1KiB" max:"1GiB" desc:"The most bytes in a batch. A larger row goes alone."`
	RateLimit  config.Int  `envconfig:"RELAY_RATE_LIMIT" default:"0" min:"0" max:"100000000" desc:"The most messages that each relay publishes in a second, or 0 for no limit."`

	Delivery    config.Choice   `envconfig:"RELAY_DELIVERY" scope:"own" default:"at-least-once" oneof:"at-least-once,at-most-once" desc:"With at-most-once a row has one try, and any failure loses it. The destination default refuses that."`
	MaxAttempts config.Int      `envconfig:"RELAY_MAX_ATTEMPTS" default:"20" min:"1" max:"1000000000" desc:"Refusals that make a message dead. An outage costs none."`
	RetryMin    config.Duration `envconfig:"RELAY_RETRY_MIN" default:"1s" min:"1ms" max:"30d" desc:"The wait after a first refusal. It then doubles, with jitter."`
	RetryMax    config.Duration `envconfig:"RELAY_RETRY_MAX" default:"5m" min:"1ms" max:"30d" desc:"The longest wait between attempts."`
	OnDead      config.Choice   `envconfig:"RELAY_ON_DEAD" default:"hold" oneof:"hold,skip" desc:"Whether a key waits behind its dead message, or goes on and gives up their order."`

	ClaimTimeout    config.Duration `envconfig:"RELAY_CLAIM_TIMEOUT" default:"30s" min:"1s" max:"1h" desc:"How long a frozen relay can keep work from the others."`
	ShutdownTimeout config.Duration `envconfig:"RELAY_SHUTDOWN_TIMEOUT" default:"8s" min:"1ms" max:"1h" desc:"How long the relay may take to finish what is in flight after a signal."`
	Retention       config.Duration `envconfig:"RELAY_RETENTION" default:"7d" min:"1ms" max:"36500d" words:"forever,none" desc:"How long rows stay once they are final. With none, a confirm deletes the row."`
}

func newRunSettings() *runSettings {
	s := &runSettings{}
	for _, kind := range sinkKinds {
		s.Sink.Options = append(s.Sink.Options, kind.name)
	}
	return s
}

func (s *runSettings) Check() (err error) {
	if s.RetryMax.Value > 0 && s.RetryMax.Value < s.RetryMin.Value {
		err = errors.Join(err, fmt.Errorf("%s is %s: expected at least %s, which is %s",
			s.RetryMax.Name(), s.RetryMax.Value, s.RetryMin.Name(), s.RetryMin.Value))
	}
	if _, formatErr := s.formatted(nil); formatErr != nil && s.EventSource.Value != "" {
		err = errors.Join(err, fmt.Errorf("%s: %w", s.EventSource.Name(), formatErr))
	}
	return err
}

// formatted makes the sink send in the chosen format.
func (s *runSettings) formatted(sink sinks.Sink) (sinks.Sink, error) {
	if s.Format.Value == "raw" {
		return sink, nil
	}
	events := cloudevents.Config{Source: s.EventSource.Value, Structured: s.Format.Value == "cloudevents-json"}
	for _, kind := range sinkKinds {
		if kind.name == s.Sink.Value {
			events.Prefix = kind.eventPrefix
		}
	}
	return cloudevents.Wrap(sink, events)
}

func (s *runSettings) atMostOnce() bool { return s.Delivery.Value == "at-most-once" }

// retains reports whether final rows stay long enough for the dashboard to count them.
func (s *runSettings) retains() bool {
	return s.Retention.Word == "forever" || s.Retention.Value >= time.Minute
}

// engineConfig leaves the sink and the logger to the caller.
func (s *runSettings) engineConfig(database *databaseSettings) (engine.Config, error) {
	address, databaseErr := databaseAddress(&database.URL)
	listen, listenErr := databaseAddress(&s.ListenURL)
	retention := s.Retention.Value
	switch s.Retention.Word {
	case "forever":
		retention = engine.RetainForever
	case "none":
		retention = engine.RetainNone
	}
	return engine.Config{
		DatabaseURL:       address.URL,
		ListenDatabaseURL: listen.URL,
		BeforeConnect:     address.BeforeConnect,
		BeforeListen:      listen.BeforeConnect,
		Destination:       s.Destination.Value,
		PollOnly:          !s.Notify.Value,
		PollInterval:      s.PollInterval.Value,
		Workers:           s.Workers.Value,
		BatchSize:         s.BatchSize.Value,
		BatchBytes:        int64(s.BatchBytes.Value),
		RateLimit:         s.RateLimit.Value,
		AtMostOnce:        s.atMostOnce(),
		MaxAttempts:       s.MaxAttempts.Value,
		RetryMin:          s.RetryMin.Value,
		RetryMax:          s.RetryMax.Value,
		SkipDead:          s.OnDead.Value == "skip",
		ClaimTimeout:      s.ClaimTimeout.Value,
		ShutdownTimeout:   s.ShutdownTimeout.Value,
		Retention:         retention,
	}, errors.Join(databaseErr, listenErr)
}
