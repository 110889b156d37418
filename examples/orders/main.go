// Command orders is a small order service. Simulated customers place orders,
// pay and have them shipped until the program is interrupted, and each change
// commits together with the message that announces it.
//
//	DATABASE_URL=postgres://localhost/shop go run ./examples/orders
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

func main() {
	customers := flag.Int("customers", 4, "how many customers order at the same time")
	pause := flag.Duration("pause", time.Second, "each customer's wait between orders")
	destination := flag.String("destination", "default", "the outbox destination of the messages")
	flag.Parse()
	if err := run(*customers, *pause, *destination); err != nil {
		log.Fatal(err)
	}
}

func run(customers int, pause time.Duration, destination string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	url := os.Getenv("DATABASE_URL")
	if url == "" {
		return errors.New("set DATABASE_URL to a database on which relay migrate has run")
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	defer pool.Close()
	shop := shop{pool: pool, destination: destination}
	if err := shop.createTable(ctx); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	for range customers {
		group.Go(func() error {
			for {
				cardIsGood := rand.IntN(10) > 0
				// An interrupt lets the order in hand finish.
				if err := shop.serve(context.WithoutCancel(ctx), cardIsGood); err != nil {
					return err
				}
				if wait.For(ctx, pause) != nil {
					return nil
				}
			}
		})
	}
	return group.Wait()
}
