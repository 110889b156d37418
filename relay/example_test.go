package relay_test

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/outboxrelay/outbox-relay/relay"
	"github.com/outboxrelay/outbox-relay/sinks/stdout"
)

// A service can run a relay beside its own work.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	sink := stdout.New(os.Stdout) // or rabbitmq.New, kafka.New
	defer func() { _ = sink.Close() }()

	r, err := relay.New(relay.Config{DatabaseURL: os.Getenv("DATABASE_URL"), Sink: sink})
	if err == nil {
		err = r.Run(ctx)
	}
	if err != nil {
		log.Print(err)
	}
}
