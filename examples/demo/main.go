// Command demo runs the payments example on throwaway servers: orders, outbox,
// relay, broker, billing and a card processor. It kills the relay and billing
// mid-stream, and compares the messages and the charges with what the order
// service committed. Run it with make demo.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func main() {
	sink := flag.String("sink", "rabbitmq", "the broker: rabbitmq or kafka")
	language := flag.String("billing", "go", "the careful billing service: go, or python behind relay receive")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, strings.ToLower(strings.TrimSpace(*sink)), *language); err != nil {
		err = cmp.Or(context.Cause(ctx), err) // an interrupt is the real reason
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, sink, language string) error {
	if language != "go" && language != "python" {
		return fmt.Errorf("unknown billing %q: expected go or python", language)
	}
	startBroker, known := brokers[sink]
	if !known {
		return fmt.Errorf("unknown sink %q: expected rabbitmq or kafka", sink)
	}
	// Installing comes first and alone, as it may ask for a password.
	for _, server := range []string{"postgres", sink} {
		if err := testenv.Install(ctx, server); err != nil && !errors.Is(err, testenv.ErrStandIn) {
			return err
		}
	}

	fmt.Printf("Building the programs, and starting postgres and %s on loopback\n", sink)
	d := demo{inPython: language == "python"}
	defer d.close()
	group, starting := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		d.programs, err = testenv.Build(starting, "cmd/relay", "examples/orders", "examples/payments/billing", "examples/payments/cards")
		return err
	})
	group.Go(func() (err error) { d.postgres, err = testenv.StartPostgres(starting); return })
	group.Go(func() (err error) { d.broker, err = startBroker(starting); return })
	if err := group.Wait(); err != nil {
		return err
	}

	result, err := d.play(ctx)
	if err != nil {
		return err
	}
	fmt.Print("\n", result, "\n")
	if d.broker.standIn {
		fmt.Println("The broker was kfake, a stand-in: Apache Kafka could not be installed.")
	}
	if err := result.failure(); err != nil {
		return err
	}
	fmt.Println("Nothing was lost, and each order's messages arrived in sequence.")
	fmt.Printf("The naive consumer made %d double charges. With the inbox, each paid order was charged once.\n", result.naive.charges.double)
	return nil
}
