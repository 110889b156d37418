package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/pgpool"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// tryTimeout ends a try whose server has stopped answering.
const tryTimeout = 2 * time.Minute

// selected tries each outbox once, and then those that were locked again, until patience runs out for all of them.
func (m migration) selected(ctx context.Context, selection outboxes.Selection, connections int, patience time.Duration) error {
	first, err := selection.Address.Server(outboxdb.Use{Pool: func(string) *pgpool.Pool { return nil }})
	if err != nil {
		return err
	}
	target := func(o *outboxes.Outbox) migrate.Target {
		return migrate.Target{Schema: o.Schema, Shard: o.Shard, OtherDatabase: o.Database != first.Own}
	}
	found, err := selection.Find(ctx, "relay migrate", connections)
	if err != nil {
		return err
	}
	var queue []*outboxes.Outbox
	for i := range found {
		if found[i].DB != nil {
			queue = append(queue, &found[i])
		}
	}
	if !selection.Several() {
		if len(queue) == 0 {
			return found[0].Err
		}
		return queue[0].DB.WithConn(ctx, func(conn *pgx.Conn) error { return m.only(ctx, conn, target(queue[0])) })
	}
	m.warnOfUnmatched(selection, found)

	var printing sync.Mutex
	var deadline time.Time
	late := func() bool { return !deadline.IsZero() && time.Now().After(deadline) }
	for len(queue) > 0 && !late() {
		outboxes.Map(queue, connections, func(o *outboxes.Outbox) (_ struct{}) {
			if late() {
				return
			}
			ctx, cancel := context.WithTimeout(ctx, tryTimeout)
			defer cancel()
			var done []string
			o.Err = o.DB.WithConn(ctx, func(conn *pgx.Conn) (err error) {
				done, err = m.apply(ctx, conn, target(o), 1)
				return err
			})
			printing.Lock()
			defer printing.Unlock()
			for _, line := range done {
				_, _ = fmt.Fprintf(m.out, "%s: %s\n", term.Line(o.Name()), line)
			}
			return
		})
		if queue = slices.DeleteFunc(queue, func(o *outboxes.Outbox) bool { return !migrate.Locked(o.Err) }); len(queue) == 0 || late() {
			break
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(patience)
		}
		m.log.Info("other transactions hold locks; trying again", "outboxes", len(queue), "first", queue[0].Name())
		if wait.For(ctx, min(time.Second, patience)) != nil {
			break
		}
	}
	return m.sumUp(found)
}

// warnOfUnmatched does not fail, since a new installation has no tenant yet.
func (m migration) warnOfUnmatched(selection outboxes.Selection, found []outboxes.Outbox) {
	var databases, schemas []string
	for _, o := range found {
		databases, schemas = append(databases, o.Database), append(schemas, o.Schema)
	}
	for _, pattern := range selection.Databases.Unmatched(databases) {
		m.log.Warn("a pattern in RELAY_DATABASES matches no database with a selected outbox; --create makes one in each that matches", "pattern", pattern)
	}
	for _, pattern := range selection.Schemas.Unmatched(schemas) {
		m.log.Warn("a pattern in RELAY_SCHEMA matches no outbox; only a full name creates one", "pattern", pattern)
	}
}

func (m migration) sumUp(found []outboxes.Outbox) error {
	var left []string
	for _, o := range found {
		if migrate.Locked(o.Err) {
			o.Err = fmt.Errorf("another transaction holds a lock; look for a long one in pg_stat_activity: %w", o.Err)
		}
		if o.Err != nil {
			left = append(left, term.Line(o.Name()+": "+strings.Join(strings.Fields(o.Err.Error()), " ")))
		}
	}
	if _, err := fmt.Fprintf(m.out, "Outboxes up to date: %d of %d.\n", len(found)-len(left), len(found)); err != nil || len(left) == 0 {
		return err
	}
	return errors.New("these are left:\n  " + strings.Join(left, "\n  "))
}
