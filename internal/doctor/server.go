package doctor

import (
	"context"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

func (e *exam) durability(ctx context.Context, x outboxdb.Exam) error {
	d, err := x.Durability(ctx)
	if err != nil {
		return err
	}
	const turnOn, undone = "Set %s = on in the server's configuration, and reload it.", "can undo a commit whose message was already sent"
	if !d.Fsync {
		e.warn(fmt.Sprintf(turnOn, "fsync"), "fsync is off, so a power cut can lose or corrupt committed rows")
	}
	if !d.FullPageWrites {
		e.warn(fmt.Sprintf(turnOn, "full_page_writes"), "full_page_writes is off, so a power cut can corrupt rows unless the storage writes pages whole")
	}
	if d.AsynchronousCommit {
		e.warn(fmt.Sprintf(turnOn, "synchronous_commit"), "synchronous_commit is off, so a crash %s", undone)
	}
	for _, owner := range d.AsynchronousFor {
		e.warn("If it writes to the outbox: ALTER "+owner+" SET synchronous_commit = on;", "synchronous_commit is off for %s, so a crash %s", owner, undone)
	}
	if d.Unlogged {
		e.warn("ALTER TABLE outbox.messages SET LOGGED;", "outbox.messages is unlogged, so a crash empties it")
	}
	if d.AsynchronousStandby {
		e.warn("If you fail over to it, name it in synchronous_standby_names, with synchronous_commit = on.",
			"commits do not wait for any standby, so a failover %s", undone)
	}
	e.fine("commits wait for the disk")
	return nil
}

func (e *exam) transactions(ctx context.Context, x outboxdb.Exam) error {
	holders, err := x.VacuumHolders(ctx, e.limits.transactionTime, e.limits.transactionAge)
	if err != nil {
		return err
	}
	for _, h := range holders {
		length := term.Plural(h.Age, "transaction")
		if h.Open > 0 {
			length = term.Duration(h.Open)
		}
		e.warn(h.Fix, "%s has held back vacuum for %s, so the outbox grows", h.What, length)
	}
	if x.SeesAll {
		e.fine("none has been open for over %s", term.Duration(e.limits.transactionTime))
	} else {
		e.fine("none is over %s old; with pg_read_all_stats, this role would see other roles' times too",
			term.Plural(e.limits.transactionAge, "transaction"))
	}
	return nil
}

func (e *exam) bloat(ctx context.Context, x outboxdb.Exam) error {
	b, err := x.Bloat(ctx)
	if err != nil {
		return err
	}
	if !b.ServerVacuums {
		e.warn("Set autovacuum = on and track_counts = on in the server's configuration, and reload it.",
			"autovacuum is off, so the outbox grows without end")
	}
	if !b.TableVacuums {
		e.warn("ALTER TABLE outbox.messages RESET (autovacuum_enabled);", "autovacuum is off for outbox.messages, so it grows without end")
	}
	size := humanize.IBytes(uint64(b.Bytes))
	// Large values are stored apart, so a page has room for about four rows at least.
	const page = 8192
	switch {
	case b.Dead > e.limits.deadRows && b.Dead > b.Live/5:
		e.warn("End any long transaction, then run: VACUUM outbox.messages;",
			"vacuum is behind: about %s, beside %s", term.Plural(b.Dead, "old row version"), term.Plural(b.Live, "row"))
	case b.Bytes > e.limits.tableBytes && b.Bytes > (b.Live+b.Dead)*page:
		e.warn("New rows reuse the space. To get it back, use pg_repack, or VACUUM FULL outbox.messages, which stops writers while it runs.",
			"the table is mostly empty: %s for about %s", size, term.Plural(b.Live, "row"))
	}
	e.fine("%s for about %s and %s", size, term.Plural(b.Live, "row"), term.Plural(b.Dead, "old row version"))
	return nil
}
