package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// elsewhere is what a repair's filter leaves out, though the operator may have meant it.
type elsewhere struct {
	Matches    []outboxdb.Match `json:"elsewhere,omitempty"`
	SimilarKey string           `json:"similar_key,omitempty"`
}

// lookElsewhere asks the outbox's other destinations. If the filter found nothing, it also asks the
// other outboxes, and for a key like its own. A failure is a warning, since the repair does not depend on it.
func lookElsewhere(cmd *cobra.Command, a *admin.Admin, verb outboxdb.Verb, f outboxdb.Filter, foundNothing bool) (e elsewhere) {
	ctx := cmd.Context()
	warn := func(where string, err error) {
		if err != nil && ctx.Err() == nil {
			cmd.PrintErrln("relay: warning: could not look for matches in", where+":", term.Line(err.Error()))
		}
	}
	progress := term.StartProgress(cmd.ErrOrStderr(), "Looking in other destinations")
	defer progress.Stop()
	var err error
	e.Matches, err = a.Elsewhere(ctx, verb, f)
	warn("other destinations", err)
	if !foundNothing {
		return e
	}
	if f.Key != nil && err == nil {
		e.SimilarKey, err = admin.SimilarKey(ctx, a, *f.Key, "")
		warn("similar keys", err)
	}
	if a.Outbox != "" {
		matches, err := inOtherOutboxes(ctx, cmd, a.Outbox, verb, f)
		e.Matches = append(e.Matches, matches...)
		warn("other outboxes", err)
	}
	return e
}

func inOtherOutboxes(ctx context.Context, cmd *cobra.Command, outbox string, verb outboxdb.Verb, f outboxdb.Filter) ([]outboxdb.Match, error) {
	t, err := readTarget(cmd)
	if err != nil {
		return nil, err
	}
	t.name, t.warn = "", func(string) {}
	found, closeAll, err := t.find(ctx)
	if err != nil {
		return nil, err
	}
	defer closeAll()
	all := admin.NewAcross(found, t.connections)
	matches, err := all.Elsewhere(ctx, outbox, verb, f)
	if err == nil && len(all.Unread) > 0 {
		var names []string
		for _, u := range all.Unread {
			names = append(names, u.Outbox)
		}
		err = fmt.Errorf("%s could not be read", someNames(names))
	}
	return matches, err
}

func (e elsewhere) print(w io.Writer) {
	const most = 20
	for _, m := range e.Matches[:min(len(e.Matches), most)] {
		flags := "--destination " + term.Word(m.Destination)
		if m.Outbox != "" {
			flags += " --outbox " + term.Word(m.Outbox)
		}
		place := "The destination " + term.Word(m.Destination) + inOutbox(m.Outbox)
		if m.Count.N == 0 {
			fmt.Fprintf(w, "%s has no match among its newest messages. For the older ones, use %s\n", place, flags)
		} else {
			fmt.Fprintf(w, "%s has %s matching. For those, use %s\n", place, m.Count, flags)
		}
	}
	if rest := len(e.Matches) - most; rest > 0 {
		fmt.Fprintf(w, "And %s, which --json names.\n", term.Plural(rest, "more destination"))
	}
	if e.SimilarKey != "" {
		fmt.Fprintf(w, "No message has exactly that key. Did you mean --key %s?\n", term.Word(e.SimilarKey))
	}
}
