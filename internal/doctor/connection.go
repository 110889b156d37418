package doctor

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func connectFix(err error) string {
	const noSuchDatabase, tooManyConnections, loginClass = "3D000", "53300", "28"
	switch state := outboxdb.SQLState(err); {
	case strings.HasPrefix(state, loginClass):
		return "Correct the user and password in RELAY_DATABASE_URL, or admit them in pg_hba.conf."
	case state == noSuchDatabase:
		return "Correct the database's name in RELAY_DATABASE_URL."
	case state == tooManyConnections:
		return "Close idle connections, or raise max_connections or the role's CONNECTION LIMIT."
	case strings.Contains(err.Error(), "read only connection"):
		return "Point RELAY_DATABASE_URL at the primary, with default_transaction_read_only off: the relay must mark what it sends."
	default:
		return "Start the database, or correct the host, port and sslmode of RELAY_DATABASE_URL."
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
	switch listener, err := e.db.Listen(ctx, outboxdb.Address{URL: cmp.Or(e.ListenURL, e.Database.URL)}, checkTimeout); {
	case err == nil:
		listener.Close(ctx)
		e.fine("a test notification arrived")
	case errors.Is(err, outboxdb.ErrCannotListen) && strings.Contains(err.Error(), "max_prepared_transactions"):
		e.warn("Set max_prepared_transactions = 0 if nothing uses two-phase commit, or accept polling with RELAY_NOTIFY=false.", slower, err)
	default:
		e.warn("Set RELAY_LISTEN_DATABASE_URL to a direct address of the same database, or accept polling with RELAY_NOTIFY=false.", slower, oneLine(err))
	}
}
