package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

const mostParkedListed, mostBodyShown = 1000, 4096

func inboxListCommand() *cobra.Command {
	var (
		filter inboxdb.Filter
		after  int64
		limit  int
	)
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List parked messages, oldest first",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if limit < 1 || limit > mostParkedListed {
				return fmt.Errorf("--limit is %d: expected 1 to %d, and --after for the next page", limit, mostParkedListed)
			}
			return reportInbox(cmd, func(s inboxdb.Store) (inboxdb.Page, error) { return s.List(cmd.Context(), filter, after, limit) }, printParkedPage)
		},
	}
	addParkedFilter(cmd, &filter)
	cmd.Flags().IntVar(&limit, "limit", 50, "the most messages to list")
	cmd.Flags().Int64Var(&after, "after", 0, "start after this ID")
	return cmd
}

func printParkedPage(w io.Writer, page inboxdb.Page) {
	if len(page.Messages) == 0 {
		fmt.Fprintln(w, "No parked messages found.")
		return
	}
	table := term.NewTable(w, "ID", "CONSUMER", "REASON", "NEXT", "PARKED", "MESSAGE", "KEY", "ERROR")
	for _, m := range page.Messages {
		firstLine, _, _ := strings.Cut(m.Error, "\n")
		table.Row(m.ID, term.Cut(m.Consumer, 24), m.Reason, parkedNext(m), term.Time(m.ParkedAt),
			term.Cut(m.MessageID, 36), term.Cut(m.Key.String(), 24), term.Cut(firstLine, 60))
	}
	table.Flush()
	if page.NextAfter != nil {
		fmt.Fprintf(w, "There are more: add --after %d\n", *page.NextAfter)
	}
}

// parkedNext says who or what a message is waiting for.
func parkedNext(m inboxdb.Summary) string {
	switch {
	case m.RunAfter == nil:
		return "operator"
	case m.Behind != nil:
		return fmt.Sprint("after ", *m.Behind)
	}
	return "consumer"
}

func inboxShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "show ID",
		Short: "Show a parked message with its error, headers and body",
		RunE: func(cmd *cobra.Command, args []string) error {
			ids, err := parkedIDs(args)
			if err != nil {
				return err
			} else if len(ids) > 1 {
				return errors.New("show takes one id")
			}
			return reportInbox(cmd, func(s inboxdb.Store) (inboxdb.Message, error) { return s.Get(cmd.Context(), ids[0]) }, printParked)
		},
	}
}

func printParked(w io.Writer, m inboxdb.Message) {
	table := term.NewTable(w)
	table.Row("id", m.ID)
	table.Row("consumer", m.Consumer)
	table.Row("reason", m.Reason)
	table.Row("next", parkedNext(m.Summary))
	table.Row("parked", term.Time(m.ParkedAt))
	table.Row("attempts", m.Attempts)
	table.Row("message", m.MessageID)
	table.Row("topic", m.Topic)
	table.Row("key", m.Key)
	table.Row("type", m.Type)
	table.Row("content type", m.ContentType)
	table.Row("headers", string(m.Headers))
	table.Flush()
	// Indented, so that their lines cannot pass for fields.
	indent := func(text string) string { return "  " + strings.ReplaceAll(term.Block(text), "\n", "\n  ") + "\n" }
	fmt.Fprint(w, "\nerror\n"+indent(m.Error))
	switch {
	case m.Body == nil:
		fmt.Fprint(w, "\nno body\n")
	case len(m.Body) > mostBodyShown:
		fmt.Fprintf(w, "\nbody, the first %d of %d bytes (--json has all)\n%s", mostBodyShown, len(m.Body), indent(m.Body[:mostBodyShown].String()))
	default:
		fmt.Fprint(w, "\nbody, "+term.Plural(len(m.Body), "byte")+"\n"+indent(m.Body.String()))
	}
}
