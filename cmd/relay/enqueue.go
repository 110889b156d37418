package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/outbox"
)

func enqueueCommand() *cobra.Command {
	var (
		message    outbox.Message
		headers    []string
		properties string
		payload    string
		tombstone  bool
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
			if message.Headers, err = parseHeaders(headers); err != nil {
				return err
			}
			if message.Properties, err = parseProperties(properties); err != nil {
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
			return withOutbox(cmd, func(o *openOutbox) error { return enqueueOne(cmd, o, message) })
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&message.Topic, "topic", "", "the Kafka topic or RabbitMQ routing key")
	flags.StringVar(&message.Key, "key", "", "the ordering key")
	flags.StringVar(&payload, "payload", "", "the body")
	flags.BoolVar(&tombstone, "tombstone", false, "send no body")
	flags.StringArrayVar(&headers, "header", nil, "a header as `name=value`; repeat it for more")
	flags.StringVar(&properties, "properties", "", "the broker's properties, as a `JSON` object such as {\"priority\": 5}")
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

func parseHeaders(texts []string) (map[string]string, error) {
	headers := map[string]string{}
	for _, text := range texts {
		name, value, found := strings.Cut(text, "=")
		if name = strings.TrimSpace(name); !found || name == "" {
			return nil, fmt.Errorf("--header %.60q: expected name=value", text)
		}
		headers[name] = value
	}
	return headers, nil
}

// parseProperties leaves the keys for the database to check, and numbers as they were written.
func parseProperties(text string) (properties map[string]any, err error) {
	if text = strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")); text == "" {
		return nil, nil
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	if !utf8.ValidString(text) || !json.Valid([]byte(text)) || decoder.Decode(&properties) != nil {
		return nil, fmt.Errorf(`--properties %.60q: expected a JSON object, such as '{"priority": 5}'`, text)
	}
	return properties, nil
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

// warnIfStranded does not refuse, since a test may mean it.
func warnIfStranded(ctx context.Context, stderr io.Writer, a *admin.Admin, m outbox.Message) {
	if !m.ExpiresAt.IsZero() && (m.ExpiresAt.Before(time.Now()) || !m.ExpiresAt.After(m.DeliverAt)) {
		_, _ = fmt.Fprintln(stderr, "relay: warning: the message expires before it can be sent")
	}
	// A writer's role may not be allowed to look.
	if names, _, err := a.Destinations(ctx); err == nil && !slices.Contains(names, m.Destination) {
		if nearest := admin.Nearest(m.Destination, names); nearest != "" {
			_, _ = fmt.Fprintf(stderr, "relay: warning: the destination %s is new; did you mean %s?\n", term.Word(m.Destination), term.Word(nearest))
		}
	}
}

func enqueueOne(cmd *cobra.Command, o *openOutbox, message outbox.Message) error {
	ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Minute)
	defer cancel()
	warnIfStranded(ctx, cmd.ErrOrStderr(), o.Admin, message)
	var ids []string
	err := pgx.BeginFunc(ctx, o.pool, func(tx pgx.Tx) (err error) {
		ids, err = outbox.Schema(o.db.Schema()).Enqueue(ctx, tx, message)
		return err
	})
	if err != nil {
		return err
	}
	written := map[string]string{"id": ids[0], "destination": message.Destination}
	if o.Outbox != "" {
		if written["outbox"] = o.Outbox; !wantsJSON(cmd) {
			cmd.PrintErrf("Wrote 1 message%s.\n", inOutbox(o.Outbox)) // standard output has only the id, for scripts
		}
	}
	return report(cmd, written, func(w io.Writer, written map[string]string) { fmt.Fprintln(w, written["id"]) })
}
