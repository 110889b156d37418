package outboxdb

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// ErrCannotListen means that notifications are of no use on this database or
// through this address, and that trying again soon will not change that.
var ErrCannotListen = errors.New("notifications are unavailable")

const (
	doorbellChannel = "outbox"
	releasedPayload = "released"
	selfTestTimeout = 3 * time.Second
)

// Holder says who has the doorbell's lock. Writers notify only while a relay does.
type Holder string

// The answers of Arm.
const (
	HeldByMe     Holder = "me"
	HeldByPeer   Holder = "peer"
	HeldByWriter Holder = "writer" // an open transaction that will not notify
)

// Heard is what arrived on the doorbell's channel.
type Heard struct {
	Ring    bool // a writer committed
	Release bool // a relay let go of the lock
}

// Listener is a connection of its own for the doorbell. It is not safe for
// concurrent use.
type Listener struct {
	conn   *pgx.Conn
	heard  Heard
	echoed bool
}

// Listen connects, proves that notifications arrive, and subscribes. The
// server ends the connection once it has been silent for limit.
func (db *DB) Listen(ctx context.Context, address Address, limit time.Duration) (*Listener, error) {
	config, err := address.primary(connectTimeout)
	if err != nil {
		return nil, err
	}
	if err := address.beforeConnect(ctx, config.ConnConfig); err != nil {
		return nil, err
	}
	l := &Listener{}
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	// Flags, because pgx's own queue of notifications has no bound.
	config.ConnConfig.OnNotification = func(_ *pgconn.PgConn, n *pgconn.Notification) {
		switch {
		case n.Channel != doorbellChannel:
			l.echoed = true
		case n.Payload == releasedPayload:
			l.heard.Release = true
		default:
			l.heard.Ring = true
		}
	}
	if l.conn, err = pgx.ConnectConfig(ctx, config.ConnConfig); err != nil {
		return nil, err
	}
	if err = db.selfTest(ctx, l); err == nil {
		_, err = l.conn.Exec(ctx, fmt.Sprintf(`
			SET idle_session_timeout = '%[1]s'; SET tcp_user_timeout = '%[1]s';
			SET application_name = '%[2]s doorbell %[1]s'; LISTEN %[3]s`, millis(limit), applicationName, doorbellChannel))
	}
	if err != nil {
		l.Close(ctx)
		return nil, err
	}
	return l, nil
}

// selfTest comes before any setting, and uses a channel of its own, so that
// nothing that matters stays behind on a pooler's shared connection.
func (db *DB) selfTest(ctx context.Context, l *Listener) error {
	var prepared int
	if err := l.conn.QueryRow(ctx, `SELECT current_setting('max_prepared_transactions')::int`).Scan(&prepared); err != nil {
		return err
	}
	if prepared > 0 {
		return fmt.Errorf("%w: max_prepared_transactions is above 0, and a transaction that notifies cannot be prepared", ErrCannotListen)
	}
	channel := "outbox_test_" + strings.ToLower(rand.Text())
	if _, err := l.conn.Exec(ctx, `LISTEN `+channel); err != nil {
		return err
	}
	if err := db.transact(ctx, func(b *pgx.Batch) { b.Queue(`SELECT pg_notify($1, '')`, channel) }); err != nil {
		return err
	}
	wait, cancel := context.WithTimeout(ctx, selfTestTimeout)
	defer cancel()
	if err := l.conn.PgConn().WaitForNotification(wait); err != nil && wait.Err() == nil {
		return err
	}
	// Read this first: a pooler may deliver the echo along with the next statement.
	echoed := l.echoed
	if _, err := l.conn.Exec(ctx, `UNLISTEN `+channel); err != nil {
		return err
	}
	if !echoed {
		return fmt.Errorf("%w: a test notification did not arrive; behind a transaction pooler, "+
			"give a direct address in RELAY_LISTEN_DATABASE_URL", ErrCannotListen)
	}
	return nil
}

// Arm tries the lock. It never waits for it, because writers would notify for
// as long as it waited. Do not call it while holding the lock.
func (l *Listener) Arm(ctx context.Context) (holder Holder, err error) {
	err = l.conn.QueryRow(ctx, `
		SELECT CASE WHEN pg_try_advisory_lock($1::int, $2::int) THEN 'me'
		            WHEN pg_try_advisory_xact_lock_shared($1::int, $2::int) THEN 'writer'
		            ELSE 'peer' END`, lockSpace, lockDoorbell).Scan(&holder)
	return holder, err
}

// Disarm lets go of the lock, and tells the relays that were relying on it.
func (l *Listener) Disarm(ctx context.Context) error {
	_, err := l.conn.Exec(ctx, `SELECT pg_advisory_unlock($1::int, $2::int), pg_notify($3, $4)`,
		lockSpace, lockDoorbell, doorbellChannel, releasedPayload)
	return err
}

// Wait returns what has arrived since the last call, waiting for something
// until the context ends. That is no error, and the connection stays usable.
func (l *Listener) Wait(ctx context.Context) (Heard, error) {
	if l.heard == (Heard{}) {
		if err := l.conn.PgConn().WaitForNotification(ctx); err != nil && (ctx.Err() == nil || l.conn.IsClosed()) {
			return Heard{}, err
		}
	}
	heard := l.heard
	l.heard = Heard{}
	return heard, nil
}

// Ping shows both sides that the other is still there.
func (l *Listener) Ping(ctx context.Context) error { return l.conn.Ping(ctx) }

// Close ends the connection, and with it the lock.
func (l *Listener) Close(ctx context.Context) { _ = l.conn.Close(ctx) }
