package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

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

func withInbox(cmd *cobra.Command, use func(context.Context, inboxdb.Store) error) error {
	pool, err := connectDatabase(cmd.Context(), "inbox")
	if err != nil {
		return err
	}
	defer pool.Close()
	err = use(cmd.Context(), inboxdb.New(pool, inboxdb.DefaultSchema))
	if errors.Is(err, inboxdb.ErrNotFound) {
		return exitWith(exitNotFound, fmt.Errorf("%w; see `relay inbox list`", err))
	}
	return err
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
			return withInbox(cmd, func(ctx context.Context, store inboxdb.Store) error {
				result, err := store.Retry(ctx, filter)
				if err != nil {
					return err
				}
				return report(cmd, result, func(w io.Writer) error {
					text := "Made " + term.Plural(result.Retried, "message") + " due, for a running consumer to pick up.\n"
					if result.Behind > 0 {
						text += fmt.Sprintf("%d of them must first wait for an earlier parked message of the same key; see `relay inbox list`.\n", result.Behind)
					}
					_, err := io.WriteString(w, text)
					return err
				})
			})
		},
	}
	addParkedFilter(cmd, &filter)
	return cmd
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
			return withInbox(cmd, func(ctx context.Context, store inboxdb.Store) error {
				discarded, err := store.Discard(ctx, ids)
				if err != nil {
					return err
				}
				return report(cmd, map[string]any{"discarded": discarded}, func(w io.Writer) error {
					for _, d := range discarded {
						copies := "A later copy is treated as a new arrival."
						if d.CopiesDone {
							copies = "Later copies count as done."
						}
						if _, err := fmt.Fprintf(w, "Discarded %d (%s). %s\n", d.ID, d.Reason, copies); err != nil {
							return err
						}
					}
					return nil
				})
			})
		},
	}
}

func inboxExpireCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "expire",
		Short: "Delete the claims that are older than the window",
		Long:  "Delete the claims that are older than inbox.settings.retention, in small batches.\nGo consumers do this by themselves. For others, run it daily.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return withInbox(cmd, func(ctx context.Context, store inboxdb.Store) error {
				result, err := store.Expire(ctx)
				if err != nil {
					return fmt.Errorf("after deleting %s: %w", term.Plural(result.Deleted, "claim"), err)
				}
				return report(cmd, result, func(w io.Writer) error {
					_, err := fmt.Fprintf(w, "Deleted %s older than %s.\n",
						term.Plural(result.Deleted, "claim"), term.Duration(time.Duration(result.RetentionSeconds)*time.Second))
					return err
				})
			})
		},
	}
}
