package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pasted"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// mostErasedListed is how many messages the text shows.
const mostErasedListed = 50

// eraseFlags are shared by the outbox's command and the inbox's.
type eraseFlags struct {
	key string
	by  outboxdb.Operator
	yes bool
}

func (f *eraseFlags) addTo(cmd *cobra.Command) *cobra.Command {
	cmd.Use = "erase {ID... | --key KEY}"
	cmd.Long += "\n\nIt cannot be undone, so it only shows what matches, until you add --yes.\ndocs/commands.md says where copies remain."
	cmd.Flags().StringVar(&f.key, "key", "", "all messages with exactly this `key`")
	cmd.Flags().BoolVarP(&f.yes, "yes", "y", false, "erase all that matches")
	addOperatorFlags(cmd, &f.by)
	return cmd
}

func (f *eraseFlags) check(cmd *cobra.Command, args []string, ids int) error {
	switch byKey := cmd.Flags().Changed("key"); {
	case byKey && f.key == "":
		return errors.New("--key is empty: give it a value, or name the messages by id")
	case byKey && len(args)+ids > 0:
		return errors.New("give either ids or --key, not both")
	case !byKey && ids == 0:
		return fmt.Errorf("give message ids or --key; see `%s --help`", cmd.CommandPath())
	}
	return named(f.by).Check(outboxdb.Erase)
}

// eraseStatus is the end of an erasure, given what came of applying it.
func eraseStatus(err error, pending, leftOut bool) error {
	if errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	switch {
	case err != nil:
		return fmt.Errorf("%w\nThe erasure is not complete; the same command takes up what is left", err)
	case pending:
		return exitError{exitNeedsYes, errors.New("nothing has changed yet; add --yes to erase, which cannot be undone")}
	case leftOut:
		return exitError{exitNotFound, nil}
	}
	return nil
}

func printLeftOut(w io.Writer, refused []admin.Refusal, alreadyErased int) {
	for _, refusal := range refused {
		fmt.Fprintf(w, "Cannot erase %s: %s.\n", term.Line(refusal.ID), refusal.Why)
	}
	if alreadyErased > 0 {
		fmt.Fprintf(w, "Left out %s erased before.\n", term.Plural(alreadyErased, "message"))
	}
}

// printSome lists the first few messages.
func printSome[T any](w io.Writer, messages []T, headings []any, cells func(T) []any) {
	if len(messages) == 0 {
		return
	}
	fmt.Fprint(w, "\n")
	table := term.NewTable(w, headings...)
	for _, m := range messages[:min(len(messages), mostErasedListed)] {
		table.Row(cells(m)...)
	}
	table.Flush()
	if rest := len(messages) - mostErasedListed; rest > 0 {
		fmt.Fprintf(w, "(and %s more, which --json lists)\n", humanize.Comma(int64(rest)))
	}
	fmt.Fprint(w, "\n")
}

// eraseOutcome is what `relay erase --json` prints.
type eraseOutcome struct {
	Outbox string `json:"outbox,omitempty"`
	*admin.Erasure
	Applied   bool              `json:"applied"`
	Elsewhere []admin.Elsewhere `json:"elsewhere,omitempty"`
	Unread    []admin.Unread    `json:"unread,omitempty"`
	byKey     bool
}

func eraseCommand() *cobra.Command {
	var flags eraseFlags
	return flags.addTo(&cobra.Command{
		Short: "Delete a person's data from messages, for good",
		Long: "Empty messages of any status, in every destination, and take their keys out of earlier actions.\n" +
			"They can never be sent or replayed. Their keys go on, and a repeat of a dedup_key still adds nothing.",
		Example: "  relay erase --key customer-42 --reason 'request 1187' --yes",
		RunE: func(cmd *cobra.Command, args []string) error {
			filter := outboxdb.Filter{IDs: pasted.IDs(args)}
			if err := flags.check(cmd, args, len(filter.IDs)); err != nil {
				return err
			} else if flags.key != "" {
				filter.Key = &flags.key
			}
			t, err := loadTarget(cmd)
			if err != nil {
				return err
			}
			outcome := eraseOutcome{byKey: filter.Key != nil}
			var failure error
			if err := t.withOne(cmd.Context(), func(o *openOutbox) (err error) {
				outcome.Outbox = o.Outbox
				if outcome.Erasure, err = o.PreviewErasure(cmd.Context(), filter); err == nil && flags.yes && outcome.hasWork() {
					outcome.Applied, failure = true, outcome.apply(cmd, o.Admin, named(flags.by))
				}
				return err
			}); err != nil {
				return err
			}
			if failure == nil && t.Several() {
				outcome.lookElsewhere(cmd.Context(), *t, filter)
			}
			return cmp.Or(report(cmd, outcome, printErasure),
				eraseStatus(failure, !flags.yes && outcome.hasWork(), len(outcome.Refused)+len(outcome.Elsewhere) > 0), attentionIf(len(outcome.Unread) > 0))
		},
	})
}

func (o *eraseOutcome) hasWork() bool { return o.Total > 0 || o.Records > 0 }

func (o *eraseOutcome) apply(cmd *cobra.Command, a *admin.Admin, by outboxdb.Operator) error {
	describe := func() string {
		return fmt.Sprintf("Erased %s of %s", humanize.Comma(o.Changed), humanize.Comma(o.Total))
	}
	progress := term.StartProgress(cmd.ErrOrStderr(), describe())
	defer progress.Stop()
	return a.Erase(cmd.Context(), o.Erasure, by, func() { progress.Set(describe()) })
}

// lookElsewhere asks the outboxes that --outbox leaves out. A failure must not hide what was erased.
func (o *eraseOutcome) lookElsewhere(ctx context.Context, t target, filter outboxdb.Filter) {
	t.name, t.warn = "", func(string) {}
	found, closeAll, err := t.find(ctx)
	if err == nil {
		defer closeAll()
		all := admin.NewAcross(found, t.connections)
		o.Elsewhere, err = all.ErasableElsewhere(ctx, filter, o.Outbox)
		o.Unread = all.Unread
	}
	if err != nil {
		o.Unread = append(o.Unread, admin.Diagnose("*", err))
	}
}

func printErasure(w io.Writer, o eraseOutcome) {
	printLeftOut(w, o.Refused, o.AlreadyErased)
	whole := o.Changed+o.Skipped == o.Total
	switch {
	case !o.Applied:
		fmt.Fprintf(w, "Found %s to erase%s.\n", term.Plural(o.Total, "message"), inOutbox(o.Outbox))
	case !whole:
		fmt.Fprintf(w, "Erased %s of %s%s.\n", humanize.Comma(o.Changed), term.Plural(o.Total, "message"), inOutbox(o.Outbox))
		return
	default:
		fmt.Fprintf(w, "Erased %s%s.\n", term.Plural(o.Changed, "message"), inOutbox(o.Outbox))
	}
	if o.byKey && o.Total == 0 {
		fmt.Fprintln(w, keysMatchExactly)
	}
	if o.Skipped > 0 {
		fmt.Fprintf(w, "%s more had been removed or erased meanwhile.\n", humanize.Comma(o.Skipped))
	}
	if o.Records > 0 {
		fmt.Fprintf(w, "That includes the key or the reason in the record of %s.\n", term.Plural(o.Records, "earlier action"))
	}

	// Those that have left come first, since they need more from the operator.
	count, messages := map[string]int{}, slices.Clone(o.Messages)
	slices.SortStableFunc(messages, func(x, y outboxdb.Erasable) int { return cmp.Compare(x.Delivery, y.Delivery) })
	for _, m := range messages {
		count[m.Delivery]++
	}
	sent := map[string]string{"sent": "yes", "tried": "perhaps", "unsent": "no"}
	printSome(w, messages, []any{"ID", "DESTINATION", "STATUS", "ALREADY SENT"}, func(m outboxdb.Erasable) []any {
		return []any{m.ID, term.Cut(m.Destination, 30), m.Status, sent[m.Delivery]}
	})
	if n := count["sent"]; n > 0 {
		fmt.Fprintf(w, "%s had already been sent, so brokers and consumers keep their copies.\n", term.Plural(n, "message"))
	}
	if n := count["tried"]; n > 0 {
		fmt.Fprintf(w, "%s had an attempt that may have arrived.\n", term.Plural(n, "message"))
	}
	if o.Applied {
		fmt.Fprintln(w, oldVersionsRemain, "For a consumer's inbox, run `relay inbox erase`.")
	}
	for _, e := range o.Elsewhere {
		fmt.Fprintf(w, "Another outbox has %s and %s to erase: run this again with --outbox %s\n",
			term.Plural(e.Messages, "message"), term.Plural(e.Records, "earlier action"), term.Word(e.Outbox))
	}
	printIncomplete(w, o.Unread)
}

const (
	oldVersionsRemain = "Old versions of the rows remain until vacuum, and in WAL and backups."
	keysMatchExactly  = "A key must match in full, and in upper and lower case."
)
