package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// groupList is what `relay list --group` prints.
type groupList struct {
	*outboxdb.GroupPage
	Next string `json:"next"`
	by   string
}

func listGroups(cmd *cobra.Command, f outboxdb.Filter, by, after string, limit int) error {
	if by != "reason" && by != "error" {
		return fmt.Errorf("--group is %.60q: expected reason or error", by)
	}
	skip, err := strconv.ParseUint(cmp.Or(after, "0"), 10, 31)
	if err != nil {
		return fmt.Errorf("%.60q does not continue a list: expected the value that the page before gave", after)
	}
	return withAdmin(cmd, f.Destination, func(ctx context.Context, a *admin.Admin) error {
		page, err := a.Groups(ctx, f, by == "error", int(skip), limit)
		if err != nil {
			return err
		}
		list := groupList{GroupPage: page, by: by}
		if shown := int64(skip) + int64(len(page.Groups)); shown < page.Total.Groups {
			list.Next = fmt.Sprint(shown)
		}
		return report(cmd, list, printGroupList)
	})
}

func printGroupList(w io.Writer, list groupList) {
	if len(list.Groups) == 0 {
		fmt.Fprintln(w, "No messages found.")
		return
	}
	second, last, next := "ERRORS", "REASON", "To split a reason, use --group error --error TEXT."
	if list.by == "error" {
		second, last, next = "ERROR ID", "ERROR", "To list, retry or discard those of one error, use --error-id."
	}
	table := term.NewTable(w, "MESSAGES", second, "OLDEST", last)
	for _, g := range list.Groups {
		table.Row(g.Count, cmp.Or(g.ErrorID, humanize.Comma(g.Errors)), term.Time(g.Oldest), g.Text())
	}
	table.Flush()
	fmt.Fprintf(w, "\nIn all, %s with %s. %s\n", term.Plural(list.Total.Messages, "message"), term.Plural(list.Total.Groups, list.by), next)
	if list.Next != "" {
		fmt.Fprintf(w, "For more, add --after %s\n", list.Next)
	}
}
