package main

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

type traceSettings struct {
	ConsumerURL config.Secret `envconfig:"RELAY_CONSUMER_DATABASE_URL" form:"postgres" expect:"a PostgreSQL URL or keyword=value string" desc:"A database with an inbox, in which to look for who processed or parked the message."`
}

// story is what `relay trace --json` prints.
type story struct {
	ID       string        `json:"id"`
	Messages []admin.Trace `json:"messages"` // one for each outbox and destination
	// Consumers stands apart too, since an inbox can outlast the outbox's row.
	Consumers []admin.Event  `json:"consumers"`
	Unread    []admin.Unread `json:"unread,omitempty"`
	several   bool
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
			id, err := outboxdb.ParseID(args[0])
			if err != nil {
				return fmt.Errorf("%w; if it is a key, try `relay list --key %s`", err, term.Word(args[0]))
			}
			var settings traceSettings
			if err := mistakes(config.Load(&settings)); err != nil {
				return err
			}
			t, err := loadTarget(cmd)
			if err != nil {
				return err
			}
			s := story{ID: id, several: t.Several() && t.name == ""}
			s.Unread, err = t.look(cmd.Context(), "", func(r reader) (err error) {
				s.Messages, err = r.Trace(cmd.Context(), id, destination)
				return err
			})
			if err != nil {
				return err
			}
			// The outbox's half is worth printing even if the consumer's database is down.
			consumerErr := s.askConsumers(cmd.Context(), &settings.ConsumerURL)
			if !withBody {
				for i := range s.Messages {
					s.Messages[i].Body, s.Messages[i].Headers = nil, nil
				}
			}
			err = cmp.Or(report(cmd, s, func(w io.Writer, s story) { s.print(w, withBody) }), consumerErr, attentionIf(len(s.Unread) > 0))
			if err == nil && len(s.Messages) == 0 {
				return exitError{exitNotFound, nil}
			}
			return err
		},
	}
	cmd.Flags().StringVar(&destination, "destination", "", "only this destination")
	cmd.Flags().BoolVar(&withBody, "body", false, "also show the headers, and the first 64 KiB of the body")
	return cmd
}

func (s *story) askConsumers(ctx context.Context, url *config.Secret) error {
	events := []admin.Event{{Step: "consumed", Text: "set RELAY_CONSUMER_DATABASE_URL to ask a consumer's inbox"}}
	if url.IsSet() {
		err := withSchema(ctx, url, "inbox", func(inbox *pgxpool.Pool) (err error) {
			events, err = admin.ConsumerEvents(ctx, inbox, s.ID)
			return blame(url.Source(), err)
		})
		if err != nil {
			return err
		}
		s.Consumers = events
	}
	for i := range s.Messages {
		timeline := &s.Messages[i].Timeline
		*timeline = append(slices.DeleteFunc(*timeline, func(e admin.Event) bool { return e.Step == "consumed" }), events...)
	}
	return nil
}

func (s *story) print(w io.Writer, withBody bool) {
	defer printIncomplete(w, s.Unread)
	if len(s.Messages) == 0 {
		const causes = "Its transaction rolled back or is still open, it is in another database or destination, or retention has removed it.\n"
		switch {
		case len(s.Unread) > 0:
			fmt.Fprintf(w, "The message %s may be in an outbox that could not be read.\n", s.ID)
		case s.several:
			fmt.Fprintf(w, "No outbox has the message %s.\n"+causes, s.ID)
		default:
			fmt.Fprintf(w, "The outbox has no message %s.\n"+causes, s.ID)
		}
		if len(s.Consumers) > 0 {
			printTimeline(w, s.Consumers)
		}
	}
	for i := range s.Messages {
		if i > 0 {
			fmt.Fprint(w, "\n")
		}
		printTrace(w, &s.Messages[i], withBody)
	}
	if slices.ContainsFunc(s.Consumers, func(e admin.Event) bool { return e.Step == "parked" }) {
		fmt.Fprint(w, "\nNext: `relay inbox list`, with the consumer's database as RELAY_DATABASE_URL\n")
	}
}

func printTrace(w io.Writer, t *admin.Trace, withBody bool) {
	m := &t.Message
	facts := term.NewTable(w)
	fact := func(name, value string) {
		if value != "" {
			facts.Row(name, value)
		}
	}
	fact("Message", m.ID)
	fact("Outbox", t.Outbox)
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
	fact("Not before", term.Time(m.DeliverAt))
	fact("Expires", term.Time(m.ExpiresAt))
	if t.HeldBy != nil {
		fact("Held by", fmt.Sprintf("%s (%s): %s", t.HeldBy.ID, t.HeldBy.Status, t.HeldBy.LastError))
	}
	if t.Holds.N > 0 {
		fact("Holds", t.Holds.String()+" of its key")
	}
	if withBody {
		fact("Headers", string(t.Headers))
	}
	facts.Flush()
	printTimeline(w, t.Timeline)
	if t.Next != "" {
		fmt.Fprintf(w, "\nNext: %s\n", term.Line(t.Next))
	}
	if withBody {
		printBody(w, t)
	}
}

func printTimeline(w io.Writer, events []admin.Event) {
	fmt.Fprint(w, "\n")
	table := term.NewTable(w, "WHEN", "STEP", "EVIDENCE")
	for _, e := range events {
		if !e.Evidence {
			e.Text = "NONE: " + e.Text
		}
		table.Row(term.Time(e.At), e.Step, e.Text)
	}
	table.Flush()
}

func printBody(w io.Writer, t *admin.Trace) {
	switch {
	case t.Body == nil:
		fmt.Fprint(w, "\nIt has no body: it is a tombstone.\n")
	case t.Binary:
		fmt.Fprint(w, "\nBody:\n"+hex.Dump(t.Body))
	default:
		fmt.Fprint(w, "\nBody:\n"+strings.TrimSuffix(term.Block(string(t.Body)), "\n")+"\n")
	}
	if rest := t.BodyBytes - len(t.Body); rest > 0 {
		fmt.Fprintf(w, "(and %s more)\n", term.Plural(rest, "byte"))
	}
}
