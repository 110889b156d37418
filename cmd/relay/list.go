package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/dustin/go-humanize"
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
		group   string
	)
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "Find messages by status, topic, key or time",
		Long:    "List the unfinished messages, then the finished ones, each newest first. A key's go by seq alone.\nSeveral outboxes take turns by name.\n\n" + timeHelp,
		Example: "  relay list --key order-42\n  relay list --status dead,retrying\n  relay list --group error --error NO_ROUTE\n  relay list --topic orders.paid --since 2h --until 1h",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if blocked && (hasFilter(cmd) || after != "" || group != "") {
				return errors.New("--blocked lists keys: it goes only with --destination and --limit")
			} else if group != "" {
				return listGroups(cmd, filter, group, after, limit)
			}
			t, err := loadTarget(cmd)
			if err != nil {
				return err
			}
			var keys blockedKeys
			var page messagePage
			unread, err := t.look(cmd.Context(), filter.Destination, func(r reader) (err error) {
				if blocked {
					keys.Keys, keys.Total, err = r.BlockedKeys(cmd.Context(), filter.Destination, limit)
					keys.More = keys.Total > int64(len(keys.Keys))
					return err
				}
				if page.ofKey = filter.Key != nil; page.ofKey {
					if page.SimilarKey, err = admin.SimilarKey(cmd.Context(), r, *filter.Key, filter.Destination); err != nil {
						return err
					}
				}
				// A script may go on to change what it lists, so JSON keeps to the key that was given.
				if page.SimilarKey != "" && !wantsJSON(cmd) {
					filter.Key = &page.SimilarKey
				}
				page.Page, err = r.List(cmd.Context(), filter, after, limit)
				return err
			})
			if err != nil {
				return err
			}
			if keys.Unread, page.Unread = unread, unread; blocked {
				err = report(cmd, keys, printBlocked)
			} else {
				err = report(cmd, page, printPage)
			}
			return cmp.Or(err, attentionIf(len(unread) > 0))
		},
	}
	addFilterFlags(cmd, &filter, outboxdb.Statuses...)
	cmd.Flags().StringVar(&filter.Destination, "destination", "", "only this destination")
	cmd.Flags().IntVar(&limit, "limit", 50, "the most to list, up to 1000")
	cmd.Flags().StringVar(&after, "after", "", "go on from the `place` that the page before gave")
	cmd.Flags().BoolVar(&blocked, "blocked", false, "list the keys that have held messages, and what holds each")
	cmd.Flags().StringVar(&group, "group", "", "count one outbox's dead or retrying messages by reason, or by exact error")
	_ = cmd.RegisterFlagCompletionFunc("group", cobra.FixedCompletions([]string{"reason", "error"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

type messagePage struct {
	*outboxdb.Page
	Unread []admin.Unread `json:"unread,omitempty"`
	// SimilarKey has messages, while the key that was given has none.
	SimilarKey string `json:"similar_key,omitempty"`
	ofKey      bool
}

// whereRead keeps an answer of "none" from speaking for outboxes that could not be read.
func whereRead(unread []admin.Unread) string {
	if len(unread) > 0 {
		return " in the outboxes that could be read"
	}
	return ""
}

func printPage(w io.Writer, page messagePage) {
	defer printIncomplete(w, page.Unread)
	if page.SimilarKey != "" {
		fmt.Fprintf(w, "No message has exactly that key. This lists the key %s.\n\n", term.Word(page.SimilarKey))
	}
	if len(page.Messages) == 0 {
		fmt.Fprintf(w, "No messages found%s.\n", whereRead(page.Unread))
	} else {
		printMessages(w, page.Messages, page.ofKey)
	}
	switch {
	case !page.SearchedTo.IsZero():
		fmt.Fprintf(w, "\nThe search stopped at %s. Narrow it with --key or --until, or go on with --after %s\n", term.Time(page.SearchedTo), page.Next)
	case page.Next != "":
		fmt.Fprintf(w, "\nFor more, add --after %s\n", page.Next)
	}
}

// printMessages adds to a key's messages what their order rests on.
func printMessages(w io.Writer, messages []outboxdb.Message, ofKey bool) {
	headings := []any{"ID", "DESTINATION", "STATUS", "TIME", "TOPIC", "KEY", "LAST ERROR"}
	if ofKey {
		headings = slices.Insert(headings, 3, "SEQ", "WRITTEN")
	}
	table := term.NewTable(w, outboxHeadings(messages[0].Outbox, headings...)...)
	for _, m := range messages {
		cells := []any{m.ID, term.Cut(m.Destination, 30), m.State(), term.Time(m.Time), term.Cut(m.Topic, 40), keyText(m.Key, 40), term.Cut(m.LastError, 100)}
		if ofKey {
			cells = slices.Insert(cells, 3, any(m.Seq), any(term.Time(m.CreatedAt)))
		}
		table.Row(withOutboxColumn(m.Outbox, cells...)...)
	}
	table.Flush()
}

type blockedKeys struct {
	Keys   []outboxdb.BlockedKey `json:"keys"`
	Total  int64                 `json:"total"`
	More   bool                  `json:"more"`
	Unread []admin.Unread        `json:"unread,omitempty"`
}

func printBlocked(w io.Writer, blocked blockedKeys) {
	defer printIncomplete(w, blocked.Unread)
	if len(blocked.Keys) == 0 {
		fmt.Fprintf(w, "No key is blocked%s.\n", whereRead(blocked.Unread))
		return
	}
	table := term.NewTable(w, outboxHeadings(blocked.Keys[0].Outbox, "KEY", "DESTINATION", "HELD", "SINCE", "BEHIND", "STATUS", "LAST ERROR")...)
	for _, k := range blocked.Keys {
		blocker := outboxdb.Message{Status: "being freed"}
		if k.Blocker != nil {
			blocker = *k.Blocker
		}
		table.Row(withOutboxColumn(k.Outbox, keyText(&k.Key, 40), term.Cut(k.Destination, 30), k.Held, term.Time(k.Since),
			blocker.ID, blocker.Status, term.Cut(blocker.LastError, 100))...)
	}
	table.Flush()
	if blocked.More {
		fmt.Fprintf(w, "\nThere are more blocked keys: these are the longest blocked of %s.\n", humanize.Comma(blocked.Total))
	}
}
