package main

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pasted"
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
	// LookedFor ends with what was found, if anything was.
	LookedFor []admin.Reading `json:"looked_for"`
	// Matches is set in place of Messages when several ids fit. More says that it is not all of them.
	Matches []outboxdb.Message `json:"matches,omitempty"`
	More    bool               `json:"more,omitempty"`
	several bool
}

func traceCommand() *cobra.Command {
	var destination string
	var withBody bool
	cmd := &cobra.Command{
		Use:   "trace {ID | START OF AN ID | KEY}",
		Short: "Tell one message's story",
		Long: "Tell one message's story, and say which steps have evidence and which have none.\n" +
			"Set RELAY_CONSUMER_DATABASE_URL to see who processed or parked it. If several messages fit, it lists them.",
		RunE: func(cmd *cobra.Command, args []string) error {
			// Spaces within a paste reach a command as several arguments.
			text := strings.Join(args, " ")
			if strings.TrimSpace(text) == "" {
				return errors.New("expected one message id, the start of one, or a key")
			} else if _, isOne := pasted.ID(text); !isOne && len(args) > 1 && len(pasted.IDsWithin(text)) > 1 {
				return errors.New("expected one message id: run the command once for each")
			} else if err := outboxdb.CheckText(text); err != nil {
				return err
			}
			var settings traceSettings
			if err := mistakes(config.Load(&settings)); err != nil {
				return err
			}
			t, err := loadTarget(cmd)
			if err != nil {
				return err
			}
			s := story{Messages: []admin.Trace{}, several: t.Several() && t.name == ""}
			s.Unread, err = t.look(cmd.Context(), "", func(r reader) error { return s.find(cmd.Context(), r, text, destination) })
			if err != nil {
				return err
			}
			// The outbox's half is worth printing even if the consumer's database is down.
			consumerErr := s.askConsumers(cmd.Context(), &settings.ConsumerURL)
			if !withBody {
				for i := range s.Messages {
					s.Messages[i].Body, s.Messages[i].Headers, s.Messages[i].Properties = nil, nil, nil
				}
			}
			err = cmp.Or(report(cmd, s, func(w io.Writer, s story) { s.print(w, withBody) }), consumerErr, attentionIf(len(s.Unread) > 0))
			if err == nil && len(s.Messages) == 0 && !s.listsAKey() {
				return exitError{exitNotFound, nil}
			}
			return err
		},
	}
	cmd.Flags().StringVar(&destination, "destination", "", "only this destination")
	cmd.Flags().BoolVar(&withBody, "body", false, "also show the headers, the properties, and the first 64 KiB of the body")
	return cmd
}

// find takes the first reading of a text that a message has.
func (s *story) find(ctx context.Context, r reader, text, destination string) (err error) {
	_, isID := pasted.ID(text)
	for _, reading := range admin.Readings(text) {
		s.LookedFor = append(s.LookedFor, reading)
		id := reading.Text
		if reading.Kind != "id" {
			found, page, err := admin.Search(ctx, r, []admin.Reading{reading}, destination, 0)
			// Among too many destinations, only an id can be found.
			if err != nil && (!isID || !errors.Is(err, outboxdb.ErrInvalid)) {
				return err
			} else if found.Kind == "" {
				continue
			}
			if len(page.Messages) == 0 || page.Next != "" && found.Kind != "id_end" ||
				slices.ContainsFunc(page.Messages, func(m outboxdb.Message) bool { return m.ID != page.Messages[0].ID }) {
				s.ID, s.Matches, s.More = "", page.Messages, page.Next != ""
				return nil
			}
			id = page.Messages[0].ID
		}
		// The first id stands if none is found, since an inbox may know it.
		s.ID = cmp.Or(s.ID, id)
		if s.Messages, err = r.Trace(ctx, id, destination); err != nil || len(s.Messages) > 0 {
			s.ID = id
			return err
		}
	}
	return nil
}

func (s *story) lastReading() admin.Reading { return s.LookedFor[len(s.LookedFor)-1] }

func (s *story) listsAKey() bool {
	return (len(s.Matches) > 0 || s.More) && s.lastReading().Kind == "key"
}

func (s *story) askConsumers(ctx context.Context, url *config.Secret) error {
	events := []admin.Event{{Step: "consumed", Text: "set RELAY_CONSUMER_DATABASE_URL to ask a consumer's inbox"}}
	if url.IsSet() && s.ID != "" {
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

func (s *story) printMatches(w io.Writer) {
	fmt.Fprintf(w, "Several messages have %s. Trace one by its id.\n\n", s.lastReading())
	if len(s.Matches) > 0 {
		printMessages(w, s.Matches, s.listsAKey())
	}
	if s.More && s.listsAKey() {
		fmt.Fprintf(w, "\nFor the older ones: relay list --key %s\n", term.Word(s.lastReading().Text))
	} else if s.More {
		fmt.Fprint(w, "\nMore may match. Give more of the id: those made at about the same time start alike.\n")
	}
}

func (s *story) printNothing(w io.Writer) {
	what := cmp.Or(s.ID, "with that id or key")
	switch {
	case len(s.Unread) > 0:
		fmt.Fprintf(w, "The message %s may be in an outbox that could not be read.\n", what)
	case s.several:
		fmt.Fprintf(w, "No outbox has the message %s.\n", what)
	default:
		fmt.Fprintf(w, "The outbox has no message %s.\n", what)
	}
	fmt.Fprint(w, "Looked for:\n")
	for _, reading := range s.LookedFor {
		fmt.Fprintf(w, "  %s\n", reading)
	}
	fmt.Fprint(w, "Retention may have removed it, or it may be in another database or destination. A key must match in full, and in case.\n")
	if len(s.Consumers) > 0 {
		printTimeline(w, s.Consumers)
	}
}

func (s *story) print(w io.Writer, withBody bool) {
	defer printIncomplete(w, s.Unread)
	switch {
	case len(s.Matches) > 0 || s.More:
		s.printMatches(w)
	case len(s.Messages) == 0:
		s.printNothing(w)
	case s.lastReading().Kind != "id":
		fmt.Fprintf(w, "One message has %s.\n\n", s.lastReading())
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
	fact("Status", m.State())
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
	if m.ErasedAt.IsZero() {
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
		fact("Properties", string(t.Properties))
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
	case !t.Message.ErasedAt.IsZero():
		fmt.Fprint(w, "\nIts key, headers and body were erased.\n")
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
