// Command billing captures the payment of each paid order at a card processor,
// and records it. With the inbox that happens once; with -naive, once for each
// delivery. See ../README.md.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/kafka"
	"github.com/outboxrelay/outbox-relay/inbox/rabbitmq"
)

var (
	name     = flag.String("name", "billing", "the name of the consumer, and of its queue or consumer group")
	instance = flag.String("instance", "", "on Kafka, a name that lets a restarted process take its partitions back at once")
	cardsURL = flag.String("cards", "http://127.0.0.1:8402/shop", "the merchant's address at the card processor")
	isNaive  = flag.Bool("naive", false, "use neither the inbox nor an idempotency key")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	database, rabbitURLs, kafkaBrokers := os.Getenv("DATABASE_URL"), os.Getenv("RABBITMQ_URL"), os.Getenv("KAFKA_BROKERS")
	if database == "" || (rabbitURLs == "") == (kafkaBrokers == "") {
		return errors.New("set DATABASE_URL, and either RABBITMQ_URL or KAFKA_BROKERS")
	}
	pool, err := pgxpool.New(ctx, database)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := createTable(ctx, pool); err != nil {
		return err
	}

	b := billing{cards: cards{*cardsURL}}
	var processor inbox.Processor = naive{pool, b.capture}
	if !*isNaive {
		if processor, err = inbox.New(pool, inbox.Config{Consumer: *name}, b.capture); err != nil {
			return err
		}
	}

	if rabbitURLs != "" {
		return rabbitmq.Consume(ctx, rabbitmq.Config{URLs: strings.Split(rabbitURLs, ","), Queue: *name}, processor)
	}
	config := kafka.Config{Brokers: strings.Split(kafkaBrokers, ","), Topics: []string{"orders"}, Group: *name}
	if *instance != "" {
		config.Options = []kgo.Opt{kgo.InstanceID(*instance)}
	}
	return kafka.Consume(ctx, config, processor)
}
