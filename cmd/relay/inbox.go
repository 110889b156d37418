package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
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
	cmd.AddCommand(inboxListCommand(), inboxShowCommand(), inboxRetryCommand(), inboxDiscardCommand(), inboxExpireCommand())
	for _, sub := range cmd.Commands() {
		addJSONFlag(sub)
	}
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
	for word := range strings.FieldsFuncSeq(strings.Join(args, " "), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		id, err := strconv.ParseInt(word, 10, 64)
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
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		filter.Reason = strings.ReplaceAll(strings.ToLower(strings.TrimSpace(filter.Reason)), "-", "_")
		if cmd.Flags().Changed("reason") && !slices.Contains(inboxdb.Reasons, filter.Reason) {
			return fmt.Errorf("--reason is %.80q: expected one of %s", filter.Reason, strings.Join(inboxdb.Reasons, ", "))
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
			if len(args) > 0 && (filter.Reason != "" || filter.Consumer != "") {
				return errors.New("give either ids or --reason and --consumer, not both")
			}
			if filter.Reason == "" {
				if filter.IDs, err = parkedIDs(args); err != nil {
					return fmt.Errorf("%w, or give --reason", err)
				}
			}
			return reportInbox(cmd, func(s inboxdb.Store) (inboxdb.Retried, error) { return s.Retry(cmd.Context(), filter) }, printRetried)
		},
	}
	addParkedFilter(cmd, &filter)
	return cmd
}

func printRetried(w io.Writer, r inboxdb.Retried) {
	fmt.Fprintf(w, "Made %s due, for a running consumer to pick up.\n", term.Plural(r.Retried, "message"))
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
		Long:  "Delete the claims that are older than inbox.settings.retention, in small batches.\nGo consumers do this by themselves. For others, run it daily.",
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
