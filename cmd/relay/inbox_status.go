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
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// databaseStatus is what `relay status` shows: outboxes, an inbox, or both.
type databaseStatus struct {
	*admin.Overview
	// Outboxes has those that were read, and is nil unless the selection is of several.
	Outboxes       []string               `json:"outboxes,omitzero"`
	Unread         []admin.Unread         `json:"unread,omitempty"`
	Inbox          []admin.ConsumerStatus `json:"inbox,omitempty"`
	inboxOnly, all bool
}

func (s databaseStatus) troubled() bool {
	return len(s.Unread) > 0 || slices.ContainsFunc(s.Destinations, func(d admin.Status) bool { return len(d.Problems) > 0 }) ||
		slices.ContainsFunc(s.Inbox, func(c admin.ConsumerStatus) bool { return len(c.Problems) > 0 })
}

type statusReader func(context.Context) (databaseStatus, error)

const statusTimeout = 5 * time.Minute

// withStatusOfOne is for a selection that is not of several. Its reader leaves out an inbox beside the outbox if a destination is named.
func withStatusOfOne(ctx context.Context, t *target, destination string, show func(statusReader) error) error {
	o, err := t.open(ctx)
	if err != nil {
		return err
	}
	defer o.pool.Close()
	own := o.pool
	if len(t.Databases) > 0 {
		if own, err = t.Address.CommandPool("relay command"); err != nil {
			return err
		}
		defer own.Close()
	}
	onlyInbox := func(ctx context.Context) (bool, error) {
		if t.namesAnOutbox() {
			return false, nil
		}
		return migrate.OnlyInbox(ctx, own)
	}

	checking, cancel := context.WithTimeout(ctx, schemaTimeout)
	defer cancel()
	only, err := onlyInbox(checking)
	if only {
		err = migrate.Check(checking, own, "inbox")
	}
	if err = blame(o.source, err); err == nil && !only {
		err = o.checkSchema(ctx)
	}
	if err != nil {
		return err
	}
	return show(func(ctx context.Context) (s databaseStatus, err error) {
		ctx, cancel := context.WithTimeout(ctx, statusTimeout)
		defer cancel()
		if s.inboxOnly, err = onlyInbox(ctx); err != nil {
			return s, err
		}
		if s.inboxOnly {
			s.Overview = &admin.Overview{At: time.Now(), Destinations: []admin.Status{}}
			s.Inbox, err = admin.InboxStatus(ctx, inboxdb.New(own, inboxdb.DefaultSchema))
		} else if s.Overview, err = o.Status(ctx, destination); err == nil && destination == "" {
			s.Inbox, err = readInbox(ctx, own)
		}
		if err != nil {
			return s, err
		}
		return s, s.Watch(ctx)
	})
}

// readInbox leaves out one that is not migrated, or that this role may not read.
func readInbox(ctx context.Context, pool *pgxpool.Pool) (consumers []admin.ConsumerStatus, err error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	if err = migrate.Check(ctx, pool, "inbox"); err == nil {
		consumers, err = admin.InboxStatus(ctx, inboxdb.New(pool, inboxdb.DefaultSchema))
	}
	if inboxdb.NoGrant(err) || errors.Is(err, migrate.ErrOutdated) {
		return nil, nil
	}
	return consumers, err
}

func printDatabaseStatus(w io.Writer, s databaseStatus) {
	switch {
	case !s.inboxOnly:
		if s.Outboxes != nil {
			printStatusAcross(w, s)
		} else {
			printStatus(w, s.Overview)
		}
		if len(s.Inbox) == 0 {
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
		printProblems(w, term.Word(c.Consumer), c.Problems)
	}
}
