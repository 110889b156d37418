package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// readStatusAcross finds the outboxes anew, and leaves no connection open.
func readStatusAcross(ctx context.Context, t *target, destination string) (s databaseStatus, err error) {
	found, closeAll, err := t.find(ctx)
	if err != nil {
		return s, err
	}
	all := admin.NewAcross(found, t.connections)
	if s.Overview, err = all.Status(ctx, destination); err == nil && len(s.Destinations) == 0 {
		err = checkDestinationAcross(ctx, all, destination)
	} else if err == nil {
		err = s.Watch(ctx)
		slices.SortStableFunc(s.Destinations, admin.WorstFirst)
	}
	closeAll()
	s.Outboxes, s.Unread = all.Read(), all.Unread
	if err != nil || destination != "" || t.name != "" {
		return s, err
	}

	own, err := t.Address.Database()
	// Where the inbox's database has failed to answer, it is named already.
	if err != nil || slices.ContainsFunc(found, func(o outboxes.Outbox) bool {
		return o.Err != nil && !errors.Is(o.Err, outboxes.ErrAbsent) && o.Shard == "" && (o.Database == own || o.Database == "*")
	}) {
		return s, err
	}
	pool, err := t.Address.CommandPool("relay command")
	if err != nil {
		return s, err
	}
	defer pool.Close()
	if s.Inbox, err = readInbox(ctx, pool); err != nil {
		u := admin.Diagnose("", err)
		u.Outbox = outboxes.Place{Database: own, Schema: "inbox"}.Name()
		s.Unread = append(s.Unread, u)
	}
	return s, nil
}

// mostRows is how many fit on a screen.
const mostRows = 20

// printStatusAcross begins with a tally of all, since it shows only the worst unless it is told otherwise.
func printStatusAcross(w io.Writer, s databaseStatus) {
	var states []string
	tally, listed := map[string]int{}, map[string]bool{}
	count := func(outbox, state string) {
		if !listed[outbox] { // its worst comes first
			if listed[outbox], tally[state] = true, tally[state]+1; tally[state] == 1 {
				states = append(states, state)
			}
		}
	}
	for _, u := range s.Unread {
		count(u.Outbox, unreadState(u))
	}
	for _, d := range s.Destinations {
		count(d.Outbox, stateOf(d))
	}
	for _, name := range s.Outboxes {
		count(name, "unused")
	}
	for i, state := range states {
		states[i] = fmt.Sprint(tally[state], " ", state)
	}
	fmt.Fprintf(w, "Outboxes: %s\n\n", strings.Join(states, ", "))

	shown, unread := *s.Overview, s.Unread
	if !s.all {
		shown.Destinations, unread = shown.Destinations[:min(len(shown.Destinations), mostRows)], unread[:min(len(unread), mostRows)]
	}
	if len(shown.Destinations)+len(unread) == 0 {
		fmt.Fprintln(w, "No outbox has a message, and no relay has started. Try `relay run`, then `relay enqueue`.")
		return
	}
	flow := term.NewTable(w, append([]any{"OUTBOX"}, flowHeadings...)...)
	for _, u := range unread {
		flow.Row(append([]any{term.Word(u.Outbox), "", unreadState(u)}, slices.Repeat([]any{""}, len(flowHeadings)-2)...)...)
	}
	for _, d := range shown.Destinations {
		flow.Row(append([]any{term.Word(d.Outbox)}, flowRow(d)...)...)
	}
	flow.Flush()
	if rest := len(s.Destinations) + len(s.Unread) - len(shown.Destinations) - len(unread); rest > 0 {
		fmt.Fprintf(w, "and %s: add --all, or name one with --outbox.\n", term.Plural(rest, "more row"))
	}
	for _, u := range unread {
		printProblems(w, term.Word(u.Outbox), []admin.Problem{u.Problem})
	}
	printDetails(w, &shown, len(shown.Destinations) > 0 && (s.all || len(listed) == 1))
}

func unreadState(u admin.Unread) string { return kindState(u.Kind) }

// printIncomplete ends the answer of list or trace.
func printIncomplete(w io.Writer, unread []admin.Unread) {
	if len(unread) == 0 {
		return
	}
	fmt.Fprint(w, "\nThis answer is incomplete, since these could not be read:\n")
	for _, u := range unread[:min(len(unread), mostRows)] {
		printProblems(w, term.Word(u.Outbox), []admin.Problem{u.Problem})
	}
	if len(unread) > mostRows {
		fmt.Fprintf(w, "\nand %d more, which `relay status --all` names.\n", len(unread)-mostRows)
	}
}
