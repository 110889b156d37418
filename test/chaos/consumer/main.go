// Consumer is the inbox consumer of a chaos run. It notes each delivery in a
// file before the inbox sees it, and its effect is a row in a table that has
// no constraint against repeats.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/kafka"
	"github.com/outboxrelay/outbox-relay/inbox/rabbitmq"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	workers = 16
	// One attempt in so many fails after it has written its effect.
	failOneIn = 300
)

var (
	databaseURL = flag.String("database", "", "the URL of the consumer's database")
	sink        = flag.String("sink", "", "rabbitmq or kafka")
	brokers     = flag.String("brokers", "", "the broker's nodes, separated by commas")
	source      = flag.String("source", "", "the queue or topic")
	journal     = flag.String("journal", "", "the file of deliveries, shared by all consumers")
)

func main() {
	flag.Parse()
	if err := consume(); err != nil {
		log.Fatal(err)
	}
}

func consume() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	file, err := os.OpenFile(*journal, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	pool, err := pgxpool.New(ctx, fmt.Sprint(*databaseURL, "&pool_max_conns=", workers))
	if err != nil {
		return err
	}
	box, err := inbox.New(pool, inbox.Config{Consumer: "chaos", Timeout: 5 * time.Second}, handle)
	if err != nil {
		return err
	}
	processor, nodes := witness{box, file}, strings.Split(*brokers, ",")
	if *sink == "rabbitmq" {
		return rabbitmq.Consume(ctx, rabbitmq.Config{URLs: nodes, Queue: *source, Workers: workers}, processor)
	}
	return kafka.Consume(ctx, kafka.Config{
		Brokers: nodes, Topics: []string{*source}, Group: *source, Workers: workers,
		// Short enough that a frozen member loses its partitions and wakes as a rival.
		Options: []kgo.Opt{kgo.SessionTimeout(6 * time.Second), kgo.HeartbeatInterval(time.Second)},
	}, processor)
}

func handle(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
	if _, err := tx.Exec(ctx, `INSERT INTO effects (id) VALUES ($1)`, m.ID); err != nil {
		return err
	}
	if rand.IntN(failOneIn) == 0 {
		return errors.New("a passing failure, on purpose")
	}
	return nil
}

// witness appends with one write, so the file has one order across processes
// and loses nothing to a kill.
type witness struct {
	inbox.Processor
	file *os.File
}

func (w witness) Process(ctx context.Context, m inbox.Message) error {
	_, err := fmt.Fprintf(w.file, "%d %t %q %q %q %x\n",
		time.Now().UnixNano(), m.Redelivered, m.ID, m.Key, m.Headers[sinks.HeaderReplay], sha256.Sum256(m.Body))
	if err != nil {
		return err
	}
	return w.Processor.Process(ctx, m)
}
