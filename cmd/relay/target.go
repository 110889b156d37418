package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// target is the outboxes that a command means: the environment's, narrowed by --outbox.
type target struct {
	outboxes.Selection
	database    databaseSettings
	name        string        // from --outbox
	connections int           // for each server
	patience    time.Duration // with a server or database, while looking for outboxes
	warn        func(doubt string)
}

func addOutboxFlag(cmd *cobra.Command) {
	cmd.Flags().String("outbox", "", "the outbox, if there are several: its full `name`, or a schema, database or shard that only it has")
	_ = cmd.RegisterFlagCompletionFunc("outbox", completeOutboxes)
	cmd.PreRunE = refuseEmptyFlags("outbox")
}

// readTarget does not connect. Beside an error, the target has at most its Address.
func readTarget(cmd *cobra.Command) (*target, error) {
	t := &target{patience: 5 * time.Second, warn: func(doubt string) { cmd.PrintErrln("relay: warning:", doubt) }}
	t.name, _ = cmd.Flags().GetString("outbox")
	var settings outboxSettings
	err := config.Load(&t.database, &settings)
	selection, _ := settings.selection(&t.database) // Load has reported this error
	if t.Address = selection.Address; err == nil {
		t.Selection = selection
		t.connections = min(outboxes.CommandConnections, cmp.Or(settings.MaxConnections.Value, outboxes.CommandConnections))
	}
	return t, err
}

// loadTarget also starts the log, and so warns of unknown variables.
func loadTarget(cmd *cobra.Command) (*target, error) {
	_, logErr := startLog()
	t, err := readTarget(cmd)
	return t, mistakes(err, logErr)
}

// namesAnOutbox is false where a database with only an inbox may be what is meant.
func (t *target) namesAnOutbox() bool {
	return t.name != "" || t.Shards != nil || len(t.Databases) > 0 || slices.ContainsFunc(t.Schemas, func(s string) bool { return s != outboxdb.DefaultSchema })
}

var errNoOutbox = errors.New("no outbox matches")

// find is for a selection that is Several. It returns at least one outbox, or an error.
func (t *target) find(ctx context.Context) (found []outboxes.Outbox, closeAll func(), err error) {
	found, closeAll, err = t.Open(ctx, outboxes.Search{Command: "relay command", Connections: t.connections, Patience: t.patience, Name: t.name})
	if err != nil {
		return nil, nil, err
	}
	switch {
	case ctx.Err() != nil:
		err = errors.New("interrupted")
	case len(found) == 0:
		err = fmt.Errorf("%w %s; correct that, or create one with `relay migrate` under its full name", errNoOutbox, t.describe())
	case t.name != "":
		found, err = t.pick(found)
	default:
		t.warnOfPatterns(found)
	}
	if err != nil {
		closeAll()
		return nil, nil, err
	}
	return found, closeAll, nil
}

func (t *target) describe() string {
	text := "RELAY_SCHEMA=" + term.Word(strings.Join(t.Schemas, ","))
	if len(t.Databases) > 0 {
		text += " in RELAY_DATABASES=" + term.Word(strings.Join(t.Databases, ","))
	}
	return text
}

func (t *target) warnOfPatterns(found []outboxes.Outbox) {
	warn := func(variable string, patterns []string) {
		for _, pattern := range patterns {
			t.warn(term.Word(pattern) + " in " + variable + " matches no outbox")
		}
	}
	databases, schemas := t.Unmatched(found)
	warn("RELAY_DATABASES", databases)
	warn("RELAY_SCHEMA", schemas)
}

// pick returns the one that --outbox names, then the places that could not be looked at and may have such a one too.
func (t *target) pick(all []outboxes.Outbox) ([]outboxes.Outbox, error) {
	matches, hidden := outboxes.Pick(all, t.name)
	if len(matches) > 1 {
		return nil, fmt.Errorf("--outbox %s could mean %s: give a full name", term.Word(t.name), someNames(namesOf(matches)))
	} else if len(matches)+len(hidden) > 0 {
		return slices.Concat(matches, hidden), nil
	}
	names := namesOf(all)
	next := "the selection has " + someNames(names)
	for _, o := range all {
		names = append(names, o.ShortNames()...)
	}
	if nearest := admin.Nearest(t.name, names); nearest != "" {
		next = "did you mean " + term.Word(nearest) + "?"
	}
	return nil, exitError{exitNotFound, fmt.Errorf("no outbox is called %s; %s", term.Word(t.name), next)}
}

// one returns the only outbox that is meant, and does not guess.
func (t *target) one(ctx context.Context) (outboxes.Place, error) {
	if !t.Several() {
		place, err := t.Only()
		if err == nil && t.name != "" {
			_, err = t.pick([]outboxes.Outbox{{Place: place}})
		}
		return place, err
	}
	found, closeAll, err := t.find(ctx)
	if err != nil {
		return outboxes.Place{}, err
	}
	closeAll()
	switch o := found[0]; {
	case len(found) > 1 && t.name == "":
		err = fmt.Errorf("there are several outboxes, so name one with --outbox: %s", someNames(namesOf(found)))
	case o.Err != nil:
		u := admin.Diagnose(o.Name(), o.Err)
		err = fmt.Errorf("%s: %s\nNext: %s", term.Word(u.Outbox), u.Text, u.Next)
	case len(found) > 1:
		err = fmt.Errorf("%s could not be looked at, and may have a %s too; if you mean %s, give that full name",
			someNames(namesOf(found[1:])), term.Word(t.name), term.Word(o.Name()))
	}
	return found[0].Place, err
}

func namesOf(all []outboxes.Outbox) (names []string) {
	for _, o := range all {
		names = append(names, o.Name())
	}
	return names
}

// someNames lists the first few, and counts the rest.
func someNames(names []string) string {
	const most = 8
	var words []string
	for _, name := range names[:min(len(names), most)] {
		words = append(words, term.Word(name))
	}
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(words, ", "), len(names)-most)
	}
	return strings.Join(words, ", ")
}

func completeOutboxes(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	var found []outboxes.Outbox
	if t, err := readTarget(cmd); err == nil {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		found, _ = t.Find(ctx, "relay command", t.connections)
	}
	return completions(namesOf(slices.DeleteFunc(found, func(o outboxes.Outbox) bool { return o.Err != nil })))
}
