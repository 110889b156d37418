package doctor

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// connect chooses among several hosts as the relay does.
func (e *exam) connect(ctx context.Context) bool {
	e.check = "database"
	pool, err := pgxpool.ParseConfig(e.Database.URL)
	if err != nil {
		e.fail("Correct RELAY_DATABASE_URL.", "the address is not valid") // pgx would quote it
		return false
	}
	config := pool.ConnConfig
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, connectTimeout)
	config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	config.RuntimeParams["application_name"], config.RuntimeParams["client_encoding"] = "relay doctor", "UTF8"
	if e.conn, err = pgx.ConnectConfig(ctx, config); err != nil {
		e.fail(connectFix(err), "%s", oneLine(err))
	}
	return err == nil
}

func connectFix(err error) string {
	const noSuchDatabase, tooManyConnections, loginClass = "3D000", "53300", "28"
	switch state := sqlState(err); {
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

func (e *exam) version(ctx context.Context, tx pgx.Tx) error {
	var major int
	var database, role string
	err := tx.QueryRow(ctx, `SELECT current_setting('server_version_num')::int / 10000, current_database(), current_user`).Scan(&major, &database, &role)
	if err != nil {
		return err
	}
	if major < 15 {
		e.fail("Upgrade to PostgreSQL 15 or later.", "PostgreSQL %d is too old", major)
	}
	e.fine("PostgreSQL %d, database %q, role %q", major, database, role)
	return nil
}

// A pooler greets its clients with a process id of its own making.
func (e *exam) pooler(ctx context.Context, tx pgx.Tx) error {
	var pid uint32
	if err := tx.QueryRow(ctx, `SELECT pg_backend_pid()`).Scan(&pid); err != nil {
		return err
	}
	if pid == e.conn.PgConn().PID() {
		e.fine("none: the connection is direct")
	} else {
		e.fine("a pooler is in between, so the relay uses no named prepared statements")
	}
	return nil
}

// listen runs the relay's own test, on a channel that nobody else hears.
func (e *exam) listen(ctx context.Context) {
	e.check = "listen"
	if e.PollOnly {
		e.fine("not used, since RELAY_NOTIFY is false")
		return
	}
	const slower = "the relay only polls, so a message can wait for RELAY_POLL_INTERVAL: %s"
	switch err := e.tryListening(ctx); {
	case err == nil:
		e.fine("a test notification arrived")
	case errors.Is(err, outboxdb.ErrCannotListen) && strings.Contains(err.Error(), "max_prepared_transactions"):
		e.warn("Set max_prepared_transactions = 0 if nothing uses two-phase commit, or accept polling with RELAY_NOTIFY=false.", slower, err)
	default:
		e.warn("Set RELAY_LISTEN_DATABASE_URL to a direct address of the same database, or accept polling with RELAY_NOTIFY=false.", slower, oneLine(err))
	}
}

func (e *exam) tryListening(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	pool, err := e.Database.Pool(e.Destination, 1)
	if err != nil {
		return err
	}
	defer pool.Close()
	listener, err := outboxdb.New(pool, outboxdb.DefaultSchema).Listen(ctx, outboxdb.Address{URL: cmp.Or(e.ListenURL, e.Database.URL)}, checkTimeout)
	if err == nil {
		listener.Close(ctx)
	}
	return err
}
