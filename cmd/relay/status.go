package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

func statusCommand() *cobra.Command {
	var (
		destination string
		watch, all  bool
		interval    time.Duration
	)
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each destination's backlog, rates, relays and problems",
		Long: "Show each destination's backlog, rates, relays and problems, and what each consumer has in the inbox.\n" +
			"The exit status is 3 if there is a problem.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if interval < 100*time.Millisecond {
				return errors.New("--interval is too short: expected at least 100ms")
			}
			t, err := loadTarget(cmd)
			if err != nil {
				return err
			}
			show := func(read statusReader) error {
				if watch {
					return watchStatus(cmd, read, interval)
				}
				status, err := read(cmd.Context())
				if err != nil {
					return err
				}
				return cmp.Or(report(cmd, status, printDatabaseStatus), attentionIf(status.troubled()))
			}
			if !t.Several() {
				return withStatusOfOne(cmd.Context(), t, destination, show)
			}
			return show(func(ctx context.Context) (databaseStatus, error) {
				status, err := readStatusAcross(ctx, t, destination)
				status.all = all
				return status, err
			})
		},
	}
	cmd.Flags().StringVar(&destination, "destination", "", "only this destination")
	cmd.Flags().BoolVar(&all, "all", false, "with several outboxes, show every row and its counts, not only the worst")
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "repeat until interrupted")
	cmd.Flags().DurationVar(&interval, "interval", 2*time.Second, "the wait between looks, with --watch")
	return cmd
}

// watchStatus outlasts a database's outage, since that is when people watch.
func watchStatus(cmd *cobra.Command, read statusReader, interval time.Duration) error {
	printFrame := func(w io.Writer, status databaseStatus) {
		if term.IsTerminal(cmd.OutOrStdout()) {
			fmt.Fprint(w, "\x1b[H\x1b[2J") // clear the screen
		}
		fmt.Fprintf(w, "%s\n\n", term.Time(status.At))
		printDatabaseStatus(w, status)
		fmt.Fprintln(w)
	}
	for ctx := cmd.Context(); ctx.Err() == nil; {
		started := time.Now()
		switch status, err := read(ctx); {
		case ctx.Err() != nil:
		case errors.Is(err, outboxdb.ErrInvalid):
			return err
		case err != nil:
			explain(cmd.ErrOrStderr(), err)
		default:
			if err := report(cmd, status, printFrame); err != nil {
				return err
			}
		}
		_ = wait.For(ctx, max(interval, 4*time.Since(started))) // a slow database gets longer rests
	}
	return nil
}

func printStatus(w io.Writer, overview *admin.Overview) {
	if len(overview.Destinations) == 0 {
		fmt.Fprintln(w, "The outbox is empty, and no relay has started. Try `relay run`, then `relay enqueue`.")
		return
	}
	flow := term.NewTable(w, flowHeadings...)
	for _, s := range overview.Destinations {
		flow.Row(flowRow(s)...)
	}
	flow.Flush()
	printDetails(w, overview, true)
}

var flowHeadings = []any{"DESTINATION", "STATE", "RELAYS", "BACKLOG", "OLDEST", "IN/S", "OUT/S", "DRAINS IN", "BLOCKED KEYS"}

func flowRow(s admin.Status) []any {
	oldest, drain := "", ""
	if s.Backlog.N > 0 {
		oldest = seconds(s.OldestSeconds)
	}
	if s.DrainSeconds == nil {
		drain = "never"
	} else if s.Counts["pending"].N > 0 {
		drain = seconds(*s.DrainSeconds)
	}
	in, out := rateText(s.InPerSecond, s.RatesEstimated), rateText(s.OutPerSecond, s.RatesEstimated)
	if isUntraced(s) {
		in, out = "", ""
	}
	return []any{term.Word(s.Destination), stateOf(s), s.Relays, s.Backlog, oldest, in, out, drain, s.BlockedKeys}
}

// isUntraced reports whether a relay keeps up without leaving rows, so that a rate of 0 might be false.
func isUntraced(s admin.Status) bool {
	return s.Relays > 0 && s.Paused == nil && s.LastSentAt.IsZero() && s.OutPerSecond == 0 && s.Flow.Oldest < time.Second
}

// printDetails follows the table of flowRows.
func printDetails(w io.Writer, overview *admin.Overview, withCounts bool) {
	inexact := withCounts && printCounts(w, overview.Destinations)
	if inexact || slices.ContainsFunc(overview.Destinations, func(s admin.Status) bool { return s.RatesEstimated || s.BlockedKeys.Capped }) {
		fmt.Fprint(w, "\n~ is an estimate, and + is where counting stopped.\n")
	}
	if slices.ContainsFunc(overview.Destinations, isUntraced) {
		fmt.Fprint(w, "\nA rate is - where no sent row shows it: nothing was sent yet, or retention has removed it all.\n")
	}
	if overview.More {
		fmt.Fprint(w, "\nThere are more destinations: name one with --destination.\n")
	}
	for _, s := range overview.Destinations {
		owner := term.Word(s.Destination) + inOutbox(s.Outbox)
		for _, p := range s.Problems {
			if cause := s.Causes[p.Kind]; cause != "" {
				p.Text += ", for example after: " + cause
			}
			printProblems(w, owner, []admin.Problem{p})
		}
		next := term.Line(s.WhenStuck())
		if isWaiting(s) && s.Flow.Quiet() {
			fmt.Fprintf(w, "\n? %s: messages are pending, and nothing was sent in the last %s\n  Next: if this lasts, %s\n", owner, admin.QuietAfter, next)
		} else if s.Outage.Error != "" && !slices.ContainsFunc(s.Problems, func(p admin.Problem) bool { return p.Next == s.WhenStuck() }) {
			fmt.Fprintf(w, "\n? %s: messages wait for their destination\n  Next: if this lasts, %s\n", owner, next)
		}
	}
}

func printCounts(w io.Writer, all []admin.Status) (inexact bool) {
	fmt.Fprint(w, "\n")
	counts := term.NewTable(w, outboxHeadings(all[0].Outbox,
		"DESTINATION", "PENDING", "SCHEDULED", "RETRYING", "HELD", "DEAD", "SENT", "DISCARDED", "EXPIRED", "UNCONFIRMED")...)
	for _, s := range all {
		row := withOutboxColumn(s.Outbox, term.Word(s.Destination))
		for _, status := range outboxdb.Statuses {
			row = append(row, s.Counts[status])
			inexact = inexact || s.Counts[status].Capped || s.Counts[status].Estimated
		}
		counts.Row(row...)
	}
	counts.Flush()
	return inexact
}

// printProblems takes an owner that is safe to print.
func printProblems(w io.Writer, owner string, problems []admin.Problem) {
	for _, p := range problems {
		fmt.Fprintf(w, "\n! %s: %s\n  Next: %s\n", owner, term.Line(p.Text), term.Line(p.Next))
	}
}

func isWaiting(s admin.Status) bool {
	return len(s.Problems) == 0 && (s.Flow.Quiet() || s.Outage.Error != "")
}

func stateOf(s admin.Status) string {
	switch {
	case isWaiting(s):
		return "waiting"
	case len(s.Problems) == 0:
		return "ok"
	case s.Problems[0].Kind == "dead":
		return "DEAD LETTERS"
	}
	return kindState(s.Problems[0].Kind)
}

func kindState(kind string) string { return strings.ToUpper(strings.ReplaceAll(kind, "_", " ")) }

func seconds(s float64) string {
	const century = 100 * 365 * 24 * 3600 // a Duration holds under three
	return term.Duration(time.Duration(min(s, century) * float64(time.Second)))
}

func rateText(perSecond float64, estimated bool) string {
	text := humanize.Comma(int64(perSecond + 0.5))
	if perSecond > 0 && perSecond < 10 {
		text = strconv.FormatFloat(perSecond, 'g', 2, 64)
	}
	if estimated && perSecond > 0 {
		return "~" + text
	}
	return text
}
