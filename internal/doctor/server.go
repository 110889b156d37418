package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/outboxrelay/outbox-relay/internal/awslogin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/remedy"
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
		e.warn("ALTER TABLE "+e.table()+" SET LOGGED;", "%s is unlogged, so a crash empties it", e.table())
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
		e.warn("ALTER TABLE "+e.table()+" RESET (autovacuum_enabled);", "autovacuum is off for %s, so it grows without end", e.table())
	}
	size := humanize.IBytes(uint64(b.Bytes))
	// Large values are stored apart, so a page has room for about four rows at least.
	const page = 8192
	switch {
	case b.Dead > e.limits.deadRows && b.Dead > b.Live/5:
		e.warn("End any long transaction, then run: VACUUM "+e.table()+";",
			"vacuum is behind: about %s, beside %s", term.Plural(b.Dead, "old row version"), term.Plural(b.Live, "row"))
	case b.Bytes > e.limits.tableBytes && b.Bytes > (b.Live+b.Dead)*page:
		e.warn("New rows reuse the space. To get it back, use pg_repack, or VACUUM FULL "+e.table()+", which stops writers while it runs.",
			"the table is mostly empty: %s for about %s", size, term.Plural(b.Live, "row"))
	}
	e.fine("%s for about %s and %s", size, term.Plural(b.Live, "row"), term.Plural(b.Dead, "old row version"))
	return nil
}

func (e *exam) connectFix(err error) string {
	address := "RELAY_DATABASE_URL"
	if e.place.Shard != "" {
		address = "the shard " + term.Word(e.place.Shard) + " of RELAY_SHARDS_FILE"
	}
	const noSuchDatabase, tooManyConnections, loginClass = "3D000", "53300", "28"
	switch state := outboxdb.SQLState(err); {
	case strings.HasPrefix(state, loginClass) && awslogin.SentToken(err):
		return "Grant the user rds_iam, allow the relay's AWS identity rds-db:connect as that user, turn on the instance's IAM authentication, " +
			"and give its own endpoint in " + address + "."
	case strings.HasPrefix(state, loginClass):
		return "Correct the user and password in " + address + ", or admit them in pg_hba.conf."
	case errors.Is(err, outboxes.ErrNoDatabase), state == noSuchDatabase && e.elsewhere && e.place.Shard == "":
		return "Create the database, or correct RELAY_DATABASES."
	case state == noSuchDatabase:
		return "Correct the database's name in " + address + "."
	case state == tooManyConnections:
		return "Close idle connections, or raise max_connections or the role's CONNECTION LIMIT."
	case remedy.Of(err) != "":
		return remedy.Of(err)
	case strings.Contains(err.Error(), "read only connection"):
		return "Point " + address + " at the primary, with default_transaction_read_only off: the relay must mark what it sends."
	default:
		return "Start the database, or correct the host, port and sslmode of " + address + "."
	}
}

// oneLine is for pgx's errors, which have a line for each address tried.
func oneLine(err error) string { return strings.Join(strings.Fields(err.Error()), " ") }

func (e *exam) version(_ context.Context, x outboxdb.Exam) error {
	if x.Major < 15 {
		e.fail("Upgrade to PostgreSQL 15 or later.", "PostgreSQL %d is too old", x.Major)
	}
	e.fine("PostgreSQL %d, database %q, role %q", x.Major, x.Database, x.Role)
	return nil
}

func (e *exam) pooler(ctx context.Context, x outboxdb.Exam) error {
	pooled, err := x.Pooled(ctx)
	switch {
	case err != nil:
	case pooled:
		e.fine("a pooler is in between, so the relay uses no named prepared statements")
	default:
		e.fine("none: the connection is direct")
	}
	return err
}

// listen runs the relay's own test, on a channel that nobody else hears.
func (e *exam) listen(ctx context.Context) {
	e.check = "listen"
	if e.PollOnly {
		e.fine("not used, since RELAY_NOTIFY is false")
		return
	}
	const slower = "the relay only polls, so a message can wait for RELAY_POLL_INTERVAL: %s"
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	address := e.Listen
	if address.URL == "" {
		address = e.Database
	}
	switch listener, err := e.db.Listen(ctx, address, checkTimeout); {
	case err == nil:
		listener.Close()
		e.fine("a test notification arrived")
	case errors.Is(err, outboxdb.ErrCannotListen) && strings.Contains(err.Error(), "max_prepared_transactions"):
		e.warn("Set max_prepared_transactions = 0 if nothing uses two-phase commit, or accept polling with RELAY_NOTIFY=false.", slower, err)
	case e.place.Shard != "":
		e.warn("Give the shard a direct address in RELAY_SHARDS_FILE, or accept polling with RELAY_NOTIFY=false.", slower, oneLine(err))
	default:
		e.warn("Set RELAY_LISTEN_DATABASE_URL to a direct address of the same database, or accept polling with RELAY_NOTIFY=false.", slower, oneLine(err))
	}
}
