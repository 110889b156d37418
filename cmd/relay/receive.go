package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/kafka"
	"github.com/outboxrelay/outbox-relay/inbox/rabbitmq"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/kafkaauth"
	"github.com/outboxrelay/outbox-relay/internal/receiver"
	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

func receiveCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "receive",
		Short: "Read a queue or topics into the inbox until stopped",
		Long: "Read a RabbitMQ queue or Kafka topics into the inbox, for workers that call inbox.take.\n" +
			"It acknowledges only what is committed there. The broker's address, TLS and login are set as for its sink:\n" +
			"see `relay run --help`, which also has the variables of HTTP, the dashboard and the log.\n" +
			config.Help(config.Section{Title: "Database", Group: &databaseSettings{}}, config.Section{Title: "Source", Group: &receiveSettings{}}),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return receive(cmd.Context()) },
	}
}

func receive(ctx context.Context) error {
	var database databaseSettings
	var settings receiveSettings
	var board dashboardSettings
	var web httpSettings
	log, logErr := startLog()
	settingsErr := config.Load(&database, &settings, &board, &web)
	from, sourceErr := settings.source(log)
	if err := mistakes(settingsErr, sourceErr, logErr); err != nil {
		return err
	}
	address, err := databaseAddress(&database.URL)
	if err != nil {
		return err
	}
	pool, err := address.ReceiverPool()
	if err != nil {
		return err
	}
	consumer := settings.Consumer.Value
	r := receiver.New(receiver.Config{
		DB: inboxdb.NewReceiver(pool, inboxdb.DefaultSchema, consumer), MaxWaiting: settings.MaxWaiting.Value, Log: log.With("consumer", consumer),
	})

	log.Info("starting", "version", readBuild().Version, "source", settings.Source.Value, "consumer", consumer)
	if web.Addr.Value != "" {
		pages, err := board.inboxPages(&database, r, consumer, log)
		if err != nil {
			return err
		}
		stop, err := serve(ctx, &web.Addr, routes(pages, scrapesOf(r.Collectors(consumer)...)), log)
		if err != nil {
			return err
		}
		defer stop()
	}
	defer context.AfterFunc(ctx, func() { log.Info("stopping once what is in flight is done; signal again to stop at once") })()
	return from.consume(ctx, r)
}

type receiveSettings struct {
	Source     config.Choice `envconfig:"RELAY_SOURCE" needed:"true" oneof:"rabbitmq,kafka" desc:"The broker to read."`
	Consumer   config.Text   `envconfig:"RELAY_CONSUMER" needed:"true" expect:"a name" max:"255" desc:"The name under which workers take the messages."`
	Queue      config.Text   `envconfig:"RELAY_RABBITMQ_QUEUE" expect:"a name" max:"255" desc:"An existing queue, required with rabbitmq. One receiver reads it, and the others stand by."`
	Topics     config.List   `envconfig:"RELAY_KAFKA_TOPICS" expect:"topic names" desc:"Required with kafka."`
	Group      config.Text   `envconfig:"RELAY_KAFKA_GROUP" expect:"a name" max:"255" desc:"The consumer group; unset, the consumer's name. A new one starts at the earliest offset."`
	MaxWaiting config.Int    `envconfig:"RELAY_MAX_WAITING" default:"100000" min:"1" max:"100000000" desc:"Reading stops while the consumer has this many messages in the inbox, in any state."`
}

func (s *receiveSettings) Check() error {
	switch {
	case !inboxdb.IsText(s.Consumer.Value):
		return fmt.Errorf("%s is not UTF-8", s.Consumer.Name())
	case s.Source.Value == "rabbitmq" && !s.Queue.IsSet():
		return fmt.Errorf("%s is not set: expected the name of a queue", s.Queue.Name())
	case s.Source.Value == "kafka" && len(s.Topics.Value) == 0:
		return fmt.Errorf("%s is not set: expected topic names, separated by commas", s.Topics.Name())
	}
	return nil
}

// source is a broker to read.
type source struct {
	consume func(context.Context, inbox.Processor) error
	inspect func(context.Context) (string, error)
}

// source loads the named broker's variables, and does not connect. For an unknown
// name it returns nothing, since loading RELAY_SOURCE has reported that.
func (s *receiveSettings) source(log *slog.Logger) (source, error) {
	switch s.Source.Value {
	case "rabbitmq":
		return s.fromRabbitMQ(log)
	case "kafka":
		return s.fromKafka(log)
	}
	return source{}, nil
}

func (s *receiveSettings) fromRabbitMQ(log *slog.Logger) (source, error) {
	var broker rabbitMQSettings
	if err := config.Load(&broker); err != nil {
		return source{}, err
	}
	urls, urlErr := broker.urls()
	tlsConfig, tlsErr := config.TLS(&broker.CAFile, &broker.CertFile, &broker.KeyFile)
	c := rabbitmq.Config{
		URLs: urls, RefreshURLs: broker.urls, TLS: tlsConfig, Queue: s.Queue.Value,
		Workers: receiver.Concurrency, Prefetch: receiver.Concurrency, Logger: log,
	}
	return source{
		consume: func(ctx context.Context, p inbox.Processor) error { return rabbitmq.Consume(ctx, c, p) },
		inspect: func(ctx context.Context) (string, error) { return receiver.InspectQueue(ctx, c.URLs, c.TLS, c.Queue) },
	}, errors.Join(urlErr, tlsErr)
}

// kafkaSession is how long the partitions of a receiver that died stay unread.
const kafkaSession = 10 * time.Second

func (s *receiveSettings) fromKafka(log *slog.Logger) (source, error) {
	var broker kafkaSettings
	if err := config.Load(&broker); err != nil {
		return source{}, err
	}
	login, loginErr := broker.login()
	options, optionsErr := login.Options()
	c := kafka.Config{
		Brokers: broker.Brokers.Value, Topics: s.Topics.Value, Group: cmp.Or(s.Group.Value, s.Consumer.Value),
		Workers: receiver.Concurrency, Options: append(options, kgo.SessionTimeout(kafkaSession)), Logger: log,
	}
	return source{
		consume: func(ctx context.Context, p inbox.Processor) error { return kafka.Consume(ctx, c, p) },
		inspect: func(ctx context.Context) (string, error) {
			found, err := receiver.InspectTopics(ctx, c.Brokers, c.Options, c.Topics)
			return found, remedy.With(err, kafkaauth.Fix(login.Mechanism, err))
		},
	}, errors.Join(loginErr, optionsErr)
}
