package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// databaseStatus is what `relay status` shows: an outbox, an inbox, or both.
type databaseStatus struct {
	*admin.Overview
	Inbox     []admin.ConsumerStatus `json:"inbox,omitempty"`
	inboxOnly bool
}

func (s databaseStatus) troubled() bool {
	return slices.ContainsFunc(s.Destinations, func(d admin.Status) bool { return len(d.Problems) > 0 }) ||
		slices.ContainsFunc(s.Inbox, func(c admin.ConsumerStatus) bool { return len(c.Problems) > 0 })
}

// readStatus leaves out an inbox beside an outbox if it is not migrated, if this
// role may not read it, or if a destination is named.
func readStatus(ctx context.Context, pool *pgxpool.Pool, destination string) (s databaseStatus, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	if s.inboxOnly, err = migrate.OnlyInbox(ctx, pool); err != nil {
		return s, err
	}
	if s.inboxOnly {
		s.Overview = &admin.Overview{At: time.Now(), Destinations: []admin.Status{}}
	} else if s.Overview, err = admin.New(outboxdb.New(pool, outboxdb.DefaultSchema)).Status(ctx, destination); err != nil || destination != "" {
		return s, err
	}
	if err = migrate.Check(ctx, pool, "inbox"); err == nil {
		s.Inbox, err = admin.InboxStatus(ctx, inboxdb.New(pool, inboxdb.DefaultSchema))
	}
	if !s.inboxOnly && (inboxdb.NoGrant(err) || errors.Is(err, migrate.ErrOutdated)) {
		s.Inbox, err = nil, nil
	}
	return s, err
}

func printDatabaseStatus(w io.Writer, s databaseStatus) {
	switch {
	case !s.inboxOnly:
		if printStatus(w, s.Overview); len(s.Inbox) == 0 {
			return
		}
		fmt.Fprintln(w)
	case len(s.Inbox) == 0:
		fmt.Fprintln(w, "No message is waiting or parked in the inbox.")
		return
	}
	table := term.NewTable(w, "CONSUMER", "WAITING", "RETRYING", "HELD", "PARKED", "OLDEST")
	for _, c := range s.Inbox {
		table.Row(term.Word(c.Consumer), humanize.Comma(c.Waiting), humanize.Comma(c.Retrying), humanize.Comma(c.Held), humanize.Comma(c.Parked),
			seconds(max(c.OldestWaitingSeconds, c.OldestRetryingSeconds, c.OldestParkedSeconds)))
	}
	table.Flush()
	for _, c := range s.Inbox {
		printProblems(w, c.Consumer, c.Problems)
	}
}
