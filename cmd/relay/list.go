package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

func listCommand() *cobra.Command {
	var (
		filter  outboxdb.Filter
		after   string
		limit   int
		blocked bool
	)
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "Find messages by status, topic, key or time",
		Long:    "List the unfinished messages, then the finished ones, each newest first.\n\n" + timeHelp,
		Example: "  relay list --key order-42\n  relay list --status dead,retrying\n  relay list --topic orders.paid --since 2h --until 1h",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if blocked && (hasFilter(cmd) || after != "") {
				return errors.New("--blocked lists keys: it goes only with --destination and --limit")
			}
			return withAdmin(cmd.Context(), filter.Destination, func(ctx context.Context, a *admin.Admin) error {
				if blocked {
					keys, more, err := a.BlockedKeys(ctx, filter.Destination, limit)
					if err != nil {
						return err
					}
					return report(cmd, blockedKeys{keys, more}, printBlocked)
				}
				page, err := a.List(ctx, filter, after, limit)
				if err != nil {
					return err
				}
				return report(cmd, page, printPage)
			})
		},
	}
	addFilterFlags(cmd, &filter, outboxdb.Statuses...)
	cmd.Flags().StringVar(&filter.Destination, "destination", "", "only this destination")
	cmd.Flags().IntVar(&limit, "limit", 50, "the most to list, up to 1000")
	cmd.Flags().StringVar(&after, "after", "", "go on from the `place` that the page before gave")
	cmd.Flags().BoolVar(&blocked, "blocked", false, "list the keys that have held messages, and what holds each")
	return cmd
}

func printPage(w io.Writer, page *outboxdb.Page) {
	if len(page.Messages) == 0 {
		fmt.Fprint(w, "No messages found.\n")
	} else {
		table := term.NewTable(w, "ID", "DESTINATION", "STATUS", "TIME", "TOPIC", "KEY", "LAST ERROR")
		for _, m := range page.Messages {
			table.Row(m.ID, term.Cut(m.Destination, 30), m.Status, term.Time(m.Time), term.Cut(m.Topic, 40), keyText(m.Key, 40), term.Cut(m.LastError, 100))
		}
		table.Flush()
	}
	switch {
	case !page.SearchedTo.IsZero():
		fmt.Fprintf(w, "\nThe search stopped at %s. Narrow it with --key or --until, or go on with --after %s\n", term.Time(page.SearchedTo), page.Next)
	case page.Next != "":
		fmt.Fprintf(w, "\nFor more, add --after %s\n", page.Next)
	}
}

type blockedKeys struct {
	Keys []outboxdb.BlockedKey `json:"keys"`
	More bool                  `json:"more"`
}

func printBlocked(w io.Writer, blocked blockedKeys) {
	if len(blocked.Keys) == 0 {
		fmt.Fprintln(w, "No key is blocked.")
		return
	}
	table := term.NewTable(w, "KEY", "DESTINATION", "HELD", "SINCE", "BEHIND", "STATUS", "LAST ERROR")
	for _, k := range blocked.Keys {
		blocker := outboxdb.Message{Status: "being freed"}
		if k.Blocker != nil {
			blocker = *k.Blocker
		}
		table.Row(keyText(&k.Key, 40), term.Cut(k.Destination, 30), k.Held, term.Time(k.Since), blocker.ID, blocker.Status, term.Cut(blocker.LastError, 100))
	}
	table.Flush()
	if blocked.More {
		fmt.Fprintln(w, "\nThere are more blocked keys.")
	}
}
