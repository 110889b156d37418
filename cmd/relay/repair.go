package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pasted"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// repair is a retry, a discard or a replay.
type repair struct {
	verb      outboxdb.Verb
	done      string // the verb's past tense
	filter    outboxdb.Filter
	by        outboxdb.Operator
	yes       bool
	rate      int
	outbox    string // if there are several
	elsewhere elsewhere
}

func retryCommand() *cobra.Command {
	r := &repair{verb: outboxdb.Retry, done: "Retried"}
	return r.command(&cobra.Command{
		Short: "Give dead or retrying messages a fresh start",
		Long: "Make dead or retrying messages due now, with no attempts counted. Each keeps its place in its\n" +
			"key's order. A message past its expires_at is left alone.",
		Example: "  relay retry 0195d2f4-6c1e-7b3a-9f10-3c5a8e21d7b4\n  relay retry --error NO_ROUTE --yes",
	}, "dead", "retrying")
}

func discardCommand() *cobra.Command {
	r := &repair{verb: outboxdb.Discard, done: "Discarded"}
	return r.command(&cobra.Command{
		Short: "Give up on messages, and let their keys go on",
		Long: "Give up on unfinished messages for good, and let the later messages of their keys go on.\n" +
			"A filter without --status takes only dead messages. The rows stay until retention removes them.",
		Example: "  relay discard 0195d2f4-6c1e-7b3a-9f10-3c5a8e21d7b4 --reason 'too large; sent again as a link'",
	}, "pending", "scheduled", "retrying", "held", "dead")
}

func replayCommand() *cobra.Command {
	r := &repair{verb: outboxdb.Replay, done: "Replayed"}
	cmd := r.command(&cobra.Command{
		Short: "Send retained messages again",
		Long: "Have the relays send retained messages again, in each key's order and with the same ids.\n" +
			"Consumers that do not deduplicate will act on them again. Expired messages are left out.",
		Example: "  relay replay --topic orders.paid --since '2026-03-01 09:00' --until '2026-03-01 10:00' --yes",
	})
	cmd.Flags().IntVar(&r.rate, "rate", 500, "the most messages a second")
	return cmd
}

func (r *repair) command(cmd *cobra.Command, statuses ...string) *cobra.Command {
	cmd.Use = string(r.verb) + " {ID... | filter flags}"
	cmd.Long += "\n\nWith a filter it only shows what matches, until you add --yes.\n" + timeHelp
	cmd.RunE = r.run
	addFilterFlags(cmd, &r.filter, statuses...)
	addOperatorFlags(cmd, &r.by)
	cmd.Flags().StringVar(&r.filter.Destination, "destination", "", "where a filter looks "+ownDestinationHelp)
	cmd.Flags().BoolVarP(&r.yes, "yes", "y", false, "change all that the filter matches")
	return cmd
}

// repairOutcome is what a repair prints with --json.
type repairOutcome struct {
	Outbox string `json:"outbox,omitempty"`
	*admin.Plan
	elsewhere
	admin.Result
	Applied bool `json:"applied"`
	// Problems say why the messages that were retried will not move.
	Problems []admin.Problem `json:"problems,omitempty"`
}

func (r *repair) run(cmd *cobra.Command, args []string) (err error) {
	r.filter.IDs = pasted.IDs(args)
	byID := len(r.filter.IDs) > 0
	switch {
	// Without its id, the command would take all that its flags match.
	case !byID && len(args) > 0:
		return errors.New("the id is empty: give it a value, or leave it out")
	case !byID && !hasFilter(cmd):
		return fmt.Errorf("give message ids or a filter; see `relay %s --help`", r.verb)
	case r.verb == outboxdb.Discard && (byID || r.yes) && strings.TrimSpace(r.by.Reason) == "":
		return errors.New("a discard cannot be undone: say why with --reason, for the record")
	case r.verb == outboxdb.Replay && r.rate < 1:
		return errors.New("--rate must be at least 1")
	case !byID:
		if r.filter.Destination, err = ownDestination(r.filter.Destination); err != nil {
			return err
		}
	}
	return withOutbox(cmd, func(o *openOutbox) error {
		ctx, a := cmd.Context(), o.Admin
		if err := r.checkDestination(cmd, o); err != nil {
			return err
		}
		r.outbox = a.Outbox
		progress := term.StartProgress(cmd.ErrOrStderr(), "Finding the messages")
		plan, err := a.Preview(ctx, r.verb, r.filter)
		progress.Stop()
		if err != nil {
			return err
		}
		if !byID {
			r.elsewhere = lookElsewhere(cmd, a, r.verb, r.filter, plan.Total == 0)
		}
		if !wantsJSON(cmd) {
			if err := report(cmd, plan, r.printPlan); err != nil {
				return err
			}
		}

		outcome := repairOutcome{Outbox: a.Outbox, Plan: plan, elsewhere: r.elsewhere, Applied: (byID || r.yes) && plan.Total > 0}
		var failure error
		switch {
		case outcome.Applied:
			if outcome.Result, failure = r.apply(cmd, a, plan); failure == nil && r.verb == outboxdb.Retry && outcome.Changed > 0 {
				outcome.Problems, failure = a.Standstills(ctx, plan.Destinations()...)
			}
		case plan.Total > 0:
			failure = exitError{exitNeedsYes, fmt.Errorf("nothing has changed yet; add --yes to %s them\n"+
				"It selects anew: to keep to this range of time, also add %s", r.verb, sameTimes(r.filter, plan))}
		}
		if failure == nil && (len(plan.Refused) > 0 || byID && outcome.Skipped > 0) {
			failure = exitError{exitNotFound, nil}
		}
		return cmp.Or(report(cmd, outcome, r.printResult), failure)
	})
}

// checkDestination adds where the matches are to the error for an unknown one.
func (r *repair) checkDestination(cmd *cobra.Command, o *openOutbox) error {
	err := checkDestination(cmd.Context(), o, o.Outbox, r.filter.Destination)
	unknown, is := errors.AsType[exitError](err)
	if !is || len(r.filter.IDs) > 0 {
		return err
	}
	var hints strings.Builder
	lookElsewhere(cmd, o.Admin, r.verb, r.filter, true).print(&hints)
	return exitError{unknown.status, errors.New(strings.TrimSpace(err.Error() + "\n" + hints.String()))}
}

// warnOfNoRelay comes before a replay, which waits for its messages to leave. It does
// not refuse, since a pooler can hide a relay.
func warnOfNoRelay(cmd *cobra.Command, a *admin.Admin, plan *admin.Plan) error {
	for _, destination := range plan.Destinations() {
		service, err := a.Service(cmd.Context(), destination)
		if err != nil {
			return err
		} else if p := a.Standstill(destination, service); p != nil && service.Paused == nil {
			printStandstills(cmd.ErrOrStderr(), []admin.Problem{*p})
		}
	}
	return nil
}

func (r *repair) apply(cmd *cobra.Command, a *admin.Admin, plan *admin.Plan) (admin.Result, error) {
	if r.verb == outboxdb.Replay {
		if err := warnOfNoRelay(cmd, a, plan); err != nil {
			return admin.Result{}, err
		}
	}
	describe := func(result admin.Result) string {
		return fmt.Sprintf("%s %s of %s", r.done, humanize.Comma(result.Changed), humanize.Comma(plan.Total))
	}
	progress := term.StartProgress(cmd.ErrOrStderr(), describe(admin.Result{}))
	defer progress.Stop()
	result, err := a.Apply(cmd.Context(), plan, named(r.by), admin.Options{
		Rate: r.rate, Progress: func(result admin.Result) { progress.Set(describe(result)) },
	})
	if errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	if left := plan.Total - result.Changed - result.Skipped; err != nil && left > 0 && left < plan.Total {
		err = fmt.Errorf("%w\nFor the other %s, run the command again with %s", err, humanize.Comma(left), sameTimes(r.filter, plan))
	}
	return result, err
}

// sameTimes gives the flags that hold a later command to a plan's range of time.
// Without them a --since of 2h would move on, and new messages would match, as
// would those that a replay has sent already.
func sameTimes(f outboxdb.Filter, plan *admin.Plan) (flags string) {
	if !f.Since.IsZero() {
		flags = "--since " + f.Since.UTC().Format(time.RFC3339Nano) + " "
	}
	until := plan.At
	if !f.Until.IsZero() && f.Until.Before(until) {
		until = f.Until
	}
	return flags + "--until " + until.UTC().Format(time.RFC3339Nano)
}

func (r *repair) printPlan(w io.Writer, plan *admin.Plan) {
	for _, refusal := range plan.Refused {
		fmt.Fprintf(w, "Cannot %s %s: %s.\n", r.verb, refusal.ID+inOutbox(r.outbox), refusal.Why)
	}
	if len(r.filter.IDs) > 0 {
		return
	}
	fmt.Fprintf(w, "Found %s to %s in %s.\n", term.Plural(plan.Total, "message"), r.verb, term.Word(r.filter.Destination)+inOutbox(r.outbox))
	if plan.Expired > 0 {
		fmt.Fprintf(w, "Left out %s past expires_at.\n", term.Plural(plan.Expired, "message"))
	}
	r.elsewhere.print(w)
	if plan.Total > 0 {
		printGroups(w, plan)
		if r.verb == outboxdb.Replay {
			fmt.Fprintf(w, "At %d a second, that takes about %s.\n", r.rate, seconds(max(1, float64(plan.Total)/float64(r.rate))))
		}
	}
}

func printGroups(w io.Writer, plan *admin.Plan) {
	const mostReasons = 15
	if len(plan.Reasons) > 0 {
		fmt.Fprint(w, "\n")
		table, rest, merged := term.NewTable(w, "MESSAGES", "OLDEST", "REASON"), plan.OtherReasons, false
		for i, g := range plan.Reasons {
			text := cmp.Or(term.Cut(g.Text(), 400), "(never failed)")
			if i >= mostReasons {
				rest.Groups, rest.Messages = rest.Groups+1, rest.Messages+g.Count.N
				continue
			} else if g.Errors > 1 {
				text, merged = text+" ("+term.Plural(g.Errors, "different error")+")", true
			}
			table.Row(g.Count, term.Duration(plan.At.Sub(g.Oldest)), text)
		}
		if rest.Groups > 0 {
			table.Row(humanize.Comma(rest.Messages), "", "("+term.Plural(rest.Groups, "other reason")+")")
		}
		table.Flush()
		if merged || rest.Groups > 0 {
			fmt.Fprintln(w, "`relay list --group error` counts each exact error, and --error-id selects one.")
		}
	}
	fmt.Fprint(w, "\n")
	table := term.NewTable(w, "MESSAGES", "AGE")
	for _, g := range plan.Ages {
		if g.Messages > 0 {
			table.Row(humanize.Comma(g.Messages), g.Age)
		}
	}
	table.Flush()
	fmt.Fprint(w, "\n")
}

func (r *repair) printResult(w io.Writer, outcome repairOutcome) {
	did := fmt.Sprintf("%s %s.", r.done, term.Plural(outcome.Changed, "message")+inOutbox(r.outbox))
	if outcome.Skipped > 0 {
		fmt.Fprintf(w, "%s %s more had moved on meanwhile.\n", did, humanize.Comma(outcome.Skipped))
	} else if outcome.Changed > 0 {
		fmt.Fprintln(w, did)
	}
	for _, fate := range outcome.Left {
		fmt.Fprintln(w, term.Line(admin.Tell(r.verb, fate)))
	}
	printStandstills(w, outcome.Problems)
}
