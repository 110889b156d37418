package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/outbox"
)

func enqueueCommand() *cobra.Command {
	var (
		message   = outbox.Message{Headers: map[string]string{}}
		payload   string
		tombstone bool
	)
	cmd := &cobra.Command{
		Use:     "enqueue --topic TOPIC",
		Short:   "Write one message to the outbox, and print its id",
		Long:    "Write one message to the outbox, and print its id. The body is --payload, or else all of standard input.",
		Example: "  relay enqueue --topic orders.test --key order-42 --payload '{\"test\": true}'\n  relay enqueue --topic files.added < report.pdf",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if message.Destination, err = ownDestination(message.Destination); err != nil {
				return err
			}
			switch {
			case message.Topic == "":
				return errors.New("give a --topic; see `relay enqueue --help`")
			case cmd.Flags().Changed("payload"):
				message.Payload = []byte(payload)
			case !tombstone:
				if message.Payload, err = readPayload(cmd.InOrStdin()); err != nil {
					return err
				}
			}
			id, err := enqueueOne(cmd.Context(), message)
			if err != nil {
				return err
			}
			return report(cmd, map[string]string{"id": id, "destination": message.Destination}, func(w io.Writer) error {
				_, err := fmt.Fprintln(w, id)
				return err
			})
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&message.Topic, "topic", "", "the Kafka topic or RabbitMQ routing key")
	flags.StringVar(&message.Key, "key", "", "the ordering key")
	flags.StringVar(&payload, "payload", "", "the body")
	flags.BoolVar(&tombstone, "tombstone", false, "send no body")
	flags.Func("header", "a header as `name=value`; repeat it for more", func(text string) error {
		name, value, found := strings.Cut(text, "=")
		if !found || strings.TrimSpace(name) == "" {
			return errors.New("expected name=value")
		}
		message.Headers[strings.TrimSpace(name)] = value
		return nil
	})
	flags.StringVar(&message.Type, "type", "", "the kind of event")
	flags.StringVar(&message.ContentType, "content-type", "", "the body's format")
	flags.StringVar(&message.Destination, "destination", "", "which relays send it "+ownDestinationHelp)
	flags.StringVar(&message.Exchange, "exchange", "", "the RabbitMQ exchange, in place of the relay's")
	flags.StringVar(&message.DedupKey, "dedup-key", "", "derive the id from this, so that a repeat adds nothing")
	flags.Func("deliver-at", "not before this `time`, or this long from now", timeFlag(&message.DeliverAt, 1))
	flags.Func("expires-at", "not after this `time`, or this long from now", timeFlag(&message.ExpiresAt, 1))
	cmd.MarkFlagsMutuallyExclusive("payload", "tombstone")
	return cmd
}

func readPayload(stdin io.Reader) ([]byte, error) {
	const most = 64 << 20 // as in the schema
	if term.IsTerminal(stdin) {
		return nil, errors.New("give a body with --payload or on standard input, or none with --tombstone")
	}
	payload, err := io.ReadAll(io.LimitReader(stdin, most+1))
	if len(payload) > most {
		return nil, errors.New("standard input has over 64 MiB, which is the limit for a body")
	}
	return payload, err
}

func enqueueOne(ctx context.Context, message outbox.Message) (id string, err error) {
	pool, err := connectDatabase(ctx, "outbox")
	if err != nil {
		return "", err
	}
	defer pool.Close()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		ids, err := outbox.Enqueue(ctx, tx, message)
		if err == nil {
			id = ids[0]
		}
		return err
	})
	return id, err
}
