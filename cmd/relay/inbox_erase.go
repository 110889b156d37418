package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pasted"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// inboxEraseOutcome is what `relay inbox erase --json` prints.
type inboxEraseOutcome struct {
	*admin.InboxErasure
	Applied bool `json:"applied"`
	byKey   bool
}

func inboxEraseCommand() *cobra.Command {
	var flags eraseFlags
	var who inboxdb.Subject
	cmd := flags.addTo(&cobra.Command{
		Short: "Delete a person's data from the inbox, for good",
		Long: "Delete messages from every consumer's inbox, with the digests of their bodies and keys. Their keys go on,\n" +
			"and later copies are neither run nor stored. An ID is a number from `relay inbox list`, or a message's own id.",
		Example: "  relay inbox erase --key customer-42 --reason 'request 1187' --yes",
		RunE: func(cmd *cobra.Command, args []string) error {
			addInboxIDs(&who, args)
			if err := flags.check(cmd, args, len(who.Numbers)+len(who.MessageIDs)); err != nil {
				return err
			} else if flags.key != "" {
				who.Key = []byte(flags.key)
			}
			var status error
			err := reportInbox(cmd, func(s inboxdb.Store) (o inboxEraseOutcome, err error) {
				if o.InboxErasure, err = admin.PreviewInboxErasure(cmd.Context(), s, who); err != nil {
					return o, err
				}
				hasWork := o.Total > 0 || o.Digests > 0
				if o.byKey, o.Applied = who.Key != nil, flags.yes && hasWork; o.Applied {
					err = o.Apply(cmd.Context(), named(flags.by))
				}
				status = cmp.Or(eraseStatus(err, hasWork && !flags.yes, len(o.Refused) > 0), attentionIf(len(o.Parked) > 0))
				return o, nil
			}, printInboxErasure)
			return cmp.Or(err, status)
		},
	})
	cmd.Flags().StringArrayVar(&who.MessageIDs, "message-id", nil, "a message's own `id`, taken exactly, even if it is a number")
	return cmd
}

// addInboxIDs tells numbers in inbox.parked from messages' own ids.
func addInboxIDs(who *inboxdb.Subject, args []string) {
	for _, word := range pasted.Words(strings.Join(args, " ")) {
		if number, err := strconv.ParseInt(strings.TrimPrefix(word, "#"), 10, 64); err == nil {
			who.Numbers = append(who.Numbers, number)
		} else {
			who.MessageIDs = append(who.MessageIDs, word)
		}
	}
	slices.Sort(who.Numbers)
	slices.Sort(who.MessageIDs)
	who.Numbers, who.MessageIDs = slices.Compact(who.Numbers), slices.Compact(who.MessageIDs)
}

func printInboxErasure(w io.Writer, o inboxEraseOutcome) {
	printLeftOut(w, o.Refused, o.AlreadyErased)
	defer printSetApart(w, o.Parked)
	switch {
	case !o.Applied:
		fmt.Fprintf(w, "Found %s to erase.\n", term.Plural(o.Total, "message"))
	case o.Changed < o.Total:
		fmt.Fprintf(w, "Erased %d of %s.\n", o.Changed, term.Plural(o.Total, "message"))
		return
	default:
		fmt.Fprintf(w, "Erased %s.\n", term.Plural(o.Changed, "message"))
	}
	if o.Digests > 0 {
		fmt.Fprintf(w, "That includes %s of the key in inbox.ready.\n", term.Plural(o.Digests, "digest"))
	}
	processed, nameless := 0, 0
	for _, m := range o.Messages {
		if m.Processed {
			processed++
		}
		if m.MessageID == "" {
			nameless++
		}
	}
	printSome(w, o.Messages, []any{"ID", "CONSUMER", "MESSAGE", "REASON", "ALREADY RUN"}, func(m inboxdb.Erasable) []any {
		cells := []any{"", term.Cut(m.Consumer, 24), term.Cut(m.MessageID, 36), m.Reason, "no"}
		if m.ID != 0 {
			cells[0] = m.ID
		}
		if m.Processed {
			cells[4] = "yes"
		}
		return cells
	})
	if processed > 0 {
		fmt.Fprintf(w, "%s had already run or been discarded. What a handler stored is the application's to erase.\n", term.Plural(processed, "message"))
	}
	if nameless > 0 {
		fmt.Fprintf(w, "%s had no id, so a later copy would be stored again.\n", term.Plural(nameless, "message"))
	}
	if o.byKey && o.Total == 0 {
		fmt.Fprintln(w, keysMatchExactly)
	}
	if o.byKey {
		fmt.Fprintln(w, "A message that has run keeps no key, only its id and a digest of its body: erase those by id.")
	}
	if o.Applied {
		fmt.Fprintln(w, oldVersionsRemain)
	}
}

func printSetApart(w io.Writer, numbers []int64) {
	if len(numbers) > 0 {
		fmt.Fprintf(w, "\n! Parked as a conflict: %s with the id of an erased one. Later messages of the same key wait.\n"+
			"  Next: to let them run, under ids of their own: relay inbox retry %s\n",
			term.Plural(len(numbers), "other message"), strings.Trim(fmt.Sprint(numbers), "[]"))
	}
}
