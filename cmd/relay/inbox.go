package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pasted"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

func inboxCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inbox",
		Short: "Look after a consumer's parked messages and claims",
		Long:  "Look after the parked messages and claims in the consumer's database, at RELAY_DATABASE_URL.",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(inboxListCommand(), inboxShowCommand(), inboxRetryCommand(), inboxDiscardCommand(), inboxEraseCommand(), inboxExpireCommand())
	for _, sub := range cmd.Commands() {
		addJSONFlag(sub)
	}
	cmd.AddCommand(inboxDashboardCommand())
	return cmd
}

// reportInbox makes one call on the inbox, and shows its result as text or as JSON.
func reportInbox[T any](cmd *cobra.Command, call func(inboxdb.Store) (T, error), show func(io.Writer, T)) error {
	return withDatabase(cmd.Context(), "inbox", func(pool *pgxpool.Pool) error {
		result, err := call(inboxdb.New(pool, inboxdb.DefaultSchema))
		if errors.Is(err, inboxdb.ErrNotFound) {
			return exitError{exitNotFound, fmt.Errorf("%w; see `relay inbox list`", err)}
		} else if err != nil {
			return err
		}
		return report(cmd, result, show)
	})
}

// parkedIDs takes ids apart at spaces and commas, as they come when pasted.
func parkedIDs(args []string) ([]int64, error) {
	var ids []int64
	for _, word := range pasted.Words(strings.Join(args, " ")) {
		id, err := strconv.ParseInt(strings.TrimPrefix(word, "#"), 10, 64)
		if err != nil {
			return nil, fmt.Errorf("%.80q is not a number from the ID column of `relay inbox list`", word)
		}
		ids = append(ids, id)
	}
	if len(ids) == 0 {
		return nil, errors.New("name a message by its number in the ID column of `relay inbox list`")
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

func addParkedFilter(cmd *cobra.Command, filter *inboxdb.Filter) {
	cmd.Flags().StringVar(&filter.Consumer, "consumer", "", "only this consumer's messages")
	cmd.Flags().StringVar(&filter.Reason, "reason", "", "only those parked as one of: "+strings.Join(inboxdb.Reasons, ", "))
	cmd.Flags().StringVar(&filter.State, "state", "", "only those that are parked for an operator, retrying, or waiting")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		filter.Reason = strings.ReplaceAll(strings.ToLower(strings.TrimSpace(filter.Reason)), "-", "_")
		if cmd.Flags().Changed("reason") && !slices.Contains(inboxdb.Reasons, filter.Reason) {
			return fmt.Errorf("--reason is %.80q: expected one of %s", filter.Reason, strings.Join(inboxdb.Reasons, ", "))
		}
		if filter.State = strings.ToLower(strings.TrimSpace(filter.State)); cmd.Flags().Changed("state") && !slices.Contains(inboxdb.States, filter.State) {
			return fmt.Errorf("--state is %.80q: expected one of %s", filter.State, strings.Join(inboxdb.States, ", "))
		}
		if cmd.Flags().Changed("consumer") && filter.Consumer == "" {
			return errors.New("--consumer is empty: name one, or leave the flag out for all")
		}
		return nil
	}
}

func inboxRetryCommand() *cobra.Command {
	var filter inboxdb.Filter
	cmd := &cobra.Command{
		Use:   "retry {ID... | --reason REASON}",
		Short: "Have a consumer run parked messages again",
		Long: "Make parked messages due now, with no attempts counted. A running consumer picks them up.\n" +
			"It does not check their age or their body again, so a too_old or conflict message can have a second effect.",
		Example: "  relay inbox retry 17 18\n  relay inbox retry --reason failed --consumer billing",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) > 0 && (filter.Reason != "" || filter.Consumer != "" || filter.State != "") {
				return errors.New("give either ids or --reason and --consumer, not both")
			}
			if filter.Reason == "" {
				if filter.IDs, err = parkedIDs(args); err != nil {
					return fmt.Errorf("%w, or give --reason", err)
				}
			}
			return reportInbox(cmd, func(s inboxdb.Store) (r inboxRetried, err error) {
				if r.Retried, err = s.Retry(cmd.Context(), filter); err == nil && r.Retried.Retried == 0 && filter.Consumer != "" {
					r.Elsewhere, err = s.OtherConsumers(cmd.Context(), filter)
				}
				return r, err
			}, printRetried)
		},
	}
	addParkedFilter(cmd, &filter)
	return cmd
}

type inboxRetried struct {
	inboxdb.Retried
	Elsewhere []inboxdb.Share `json:"elsewhere,omitempty"`
}

func printRetried(w io.Writer, r inboxRetried) {
	fmt.Fprintf(w, "Made %s due, for a running consumer to pick up.\n", term.Plural(r.Retried.Retried, "message"))
	for _, other := range r.Elsewhere {
		fmt.Fprintf(w, "The consumer %[1]s has %[2]d matching. For those, use --consumer %[1]s\n", term.Word(other.Consumer), other.Messages)
	}
	if r.Behind > 0 {
		fmt.Fprintf(w, "%d of them must first wait for an earlier parked message of the same key; see `relay inbox list`.\n", r.Behind)
	}
}

func inboxDiscardCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "discard ID...",
		Short: "Delete parked messages, and let their keys go on",
		Long: "Delete parked messages for good, and let the later messages of their keys go on.\n" +
			"Later copies count as done, except those of a conflict, corrupt or no_id message.\n" +
			"To keep a record, first save the output of `relay inbox show ID --json`.",
		RunE: func(cmd *cobra.Command, args []string) error {
			ids, err := parkedIDs(args)
			if err != nil {
				return err
			}
			return reportInbox(cmd, func(s inboxdb.Store) (inboxdb.Discarded, error) { return s.Discard(cmd.Context(), ids) }, printDiscarded)
		},
	}
}

func printDiscarded(w io.Writer, discarded inboxdb.Discarded) {
	for _, d := range discarded.Messages {
		copies := "A later copy is treated as a new arrival."
		if d.CopiesDone {
			copies = "Later copies count as done."
		}
		fmt.Fprintf(w, "Discarded %d (%s). %s\n", d.ID, d.Reason, copies)
	}
}

func inboxExpireCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "expire",
		Short: "Delete the claims that are older than the window",
		Long:  "Delete the claims that are older than inbox.settings.retention, in small batches.\nGo consumers and `relay receive` do this by themselves. For others, run it daily.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return reportInbox(cmd, func(s inboxdb.Store) (inboxdb.Expired, error) {
				expired, err := s.Expire(cmd.Context())
				if err != nil {
					err = fmt.Errorf("after deleting %s: %w", term.Plural(expired.Deleted, "claim"), err)
				}
				return expired, err
			}, printExpired)
		},
	}
}

func printExpired(w io.Writer, e inboxdb.Expired) {
	fmt.Fprintf(w, "Deleted %s older than %s.\n", term.Plural(e.Deleted, "claim"), term.Duration(time.Duration(e.RetentionSeconds)*time.Second))
}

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
