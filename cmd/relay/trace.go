package main

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

type traceSettings struct {
	ConsumerURL config.Secret `envconfig:"RELAY_CONSUMER_DATABASE_URL" expect:"a PostgreSQL URL or keyword=value string" desc:"A database with an inbox, in which to look for who processed or parked the message."`
}

func (s *traceSettings) Check() error {
	_, _, err := s.ConsumerURL.Postgres()
	return err
}

// story is what `relay trace --json` prints.
type story struct {
	ID       string        `json:"id"`
	Messages []admin.Trace `json:"messages"` // one for each destination
	// Consumers stands apart too, since an inbox can outlast the outbox's row.
	Consumers []admin.Event `json:"consumers"`
}

func traceCommand() *cobra.Command {
	var destination string
	var withBody bool
	cmd := &cobra.Command{
		Use:   "trace ID",
		Short: "Tell one message's story",
		Long: "Tell one message's story, and say which steps have evidence and which have none.\n" +
			"Set RELAY_CONSUMER_DATABASE_URL to see who processed or parked it. `relay list --key` finds the id.",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return fmt.Errorf("expected one message id, not %d; `relay list --key KEY` finds it", len(args))
			}
			id, err := admin.ParseID(args[0])
			if err != nil {
				return fmt.Errorf("%w; if it is a key, try `relay list --key %s`", err, term.Word(args[0]))
			}
			var settings traceSettings
			if err := mistakes(config.Load(&settings)); err != nil {
				return err
			}
			return withAdmin(cmd, func(ctx context.Context, a *admin.Admin) error {
				s := story{ID: id}
				if s.Messages, err = a.Trace(ctx, id, destination); err != nil {
					return err
				}
				// The outbox's half is worth printing even if the consumer's database is down.
				consumerErr := s.askConsumers(ctx, &settings.ConsumerURL)
				if !withBody {
					for i := range s.Messages {
						s.Messages[i].Body, s.Messages[i].Headers = nil, nil
					}
				}
				if err := report(cmd, s, func(w io.Writer) error { return s.print(w, withBody) }); err != nil {
					return err
				}
				if consumerErr == nil && len(s.Messages) == 0 {
					return exitWith(exitNotFound, nil)
				}
				return consumerErr
			})
		},
	}
	cmd.Flags().StringVar(&destination, "destination", "", "only this destination")
	cmd.Flags().BoolVar(&withBody, "body", false, "also show the headers, and the first 64 KiB of the body")
	return cmd
}

func (s *story) askConsumers(ctx context.Context, url *config.Secret) error {
	if !url.IsSet() {
		for i := range s.Messages {
			s.Messages[i].AddConsumers([]admin.Event{{Step: "consumed", Text: "set RELAY_CONSUMER_DATABASE_URL to ask a consumer's inbox"}})
		}
		return nil
	}
	inbox, err := connect(ctx, url, "inbox")
	if err != nil {
		return err
	}
	defer inbox.Close()
	if s.Consumers, err = admin.ConsumerEvents(ctx, inbox, s.ID); err != nil {
		return fmt.Errorf("%s: %w", url.Source(), err)
	}
	for i := range s.Messages {
		s.Messages[i].AddConsumers(s.Consumers)
	}
	return nil
}

func (s *story) print(w io.Writer, withBody bool) error {
	var out bytes.Buffer
	if len(s.Messages) == 0 {
		fmt.Fprintf(&out, "The outbox has no message %s.\n"+
			"Its transaction rolled back or is still open, it is in another database or destination, or retention has removed it.\n", s.ID)
		if len(s.Consumers) > 0 {
			printTimeline(&out, s.Consumers)
		}
	}
	for i := range s.Messages {
		if i > 0 {
			out.WriteString("\n")
		}
		printTrace(&out, &s.Messages[i], withBody)
	}
	if slices.ContainsFunc(s.Consumers, func(e admin.Event) bool { return e.Step == "parked" }) {
		out.WriteString("\nNext: `relay inbox list`, with the consumer's database as RELAY_DATABASE_URL\n")
	}
	_, err := out.WriteTo(w)
	return err
}

func printTrace(out *bytes.Buffer, t *admin.Trace, withBody bool) {
	m := &t.Message
	facts := term.NewTable(out)
	fact := func(name, value string) {
		if value != "" {
			facts.Row(name, value)
		}
	}
	fact("Message", m.ID)
	fact("Status", m.Status)
	fact("Destination", m.Destination)
	fact("Exchange", t.Exchange)
	fact("Topic", m.Topic)
	fact("Key", keyText(m.Key, 2048))
	fact("Type", t.Type)
	fact("Content type", t.ContentType)
	fact("Size", term.Plural(t.BodyBytes, "byte"))
	if m.Attempts > 0 {
		facts.Row("Attempts", m.Attempts)
	}
	if !m.DeliverAt.IsZero() {
		fact("Not before", term.Time(m.DeliverAt))
	}
	if !m.ExpiresAt.IsZero() {
		fact("Expires", term.Time(m.ExpiresAt))
	}
	if t.HeldBy != nil {
		fact("Held by", fmt.Sprintf("%s (%s): %s", t.HeldBy.ID, t.HeldBy.Status, t.HeldBy.LastError))
	}
	if t.Holds.N > 0 {
		fact("Holds", t.Holds.String()+" of its key")
	}
	if withBody {
		fact("Headers", string(t.Headers))
	}
	_ = facts.Flush()
	printTimeline(out, t.Timeline)
	if t.Next != "" {
		fmt.Fprintf(out, "\nNext: %s\n", term.Line(t.Next))
	}
	if withBody {
		printBody(out, t)
	}
}

func printTimeline(out *bytes.Buffer, events []admin.Event) {
	out.WriteString("\n")
	table := term.NewTable(out, "WHEN", "STEP", "EVIDENCE")
	for _, e := range events {
		when, text := "", e.Text
		if !e.At.IsZero() {
			when = term.Time(e.At)
		}
		if !e.Evidence {
			text = "NONE: " + text
		}
		table.Row(when, e.Step, text)
	}
	_ = table.Flush()
}

func printBody(out *bytes.Buffer, t *admin.Trace) {
	switch {
	case t.Body == nil:
		out.WriteString("\nIt has no body: it is a tombstone.\n")
	case t.Binary:
		out.WriteString("\nBody:\n" + hex.Dump(t.Body))
	default:
		out.WriteString("\nBody:\n" + strings.TrimSuffix(term.Block(string(t.Body)), "\n") + "\n")
	}
	if rest := t.BodyBytes - len(t.Body); rest > 0 {
		fmt.Fprintf(out, "(and %s more)\n", term.Plural(rest, "byte"))
	}
}
