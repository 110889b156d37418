package outboxdb

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/internal/pgpool"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

// ErrCannotListen means that notifications are of no use on this database or
// through this address, and that trying again soon will not change that.
var ErrCannotListen = errors.New("notifications are unavailable")

const (
	releasedPayload = "released"
	testChannel     = "outbox_test_"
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

// ring wakes the outbox's relays when the transaction commits.
func (db *DB) ring(b *pgx.Batch) { b.Queue(`NOTIFY ` + pgschema.Channel(db.schema)) }

// Listener is a connection of its own for the doorbells of one database's
// outboxes. It is not safe for concurrent use.
type Listener struct {
	conn   *pgx.Conn
	heard  map[string]Heard // by channel
	echoed bool
	free   func() // its place in a budget
}

// Listen connects, proves that notifications arrive, and subscribes. The
// server ends the connection once it has been silent for limit.
func (db *DB) Listen(ctx context.Context, address Address, limit time.Duration) (*Listener, error) {
	l := &Listener{free: func() {}}
	if err := l.connect(ctx, db, address, "", limit); err != nil {
		return nil, err
	}
	if _, err := l.conn.Exec(ctx, `LISTEN `+pgschema.Channel(db.schema)); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Listen is like a DB's, within the server's budget. It subscribes to nothing until Watch.
func (d *Database) Listen(ctx context.Context, address Address, limit time.Duration) (*Listener, error) {
	free, err := d.server.pool.Reserve(ctx)
	if err != nil {
		return nil, err
	}
	l := &Listener{free: sync.OnceFunc(free)}
	if err := l.connect(ctx, d.Outbox(DefaultSchema), address, d.Name, limit); err != nil {
		l.free()
		return nil, err
	}
	if _, err := l.conn.Exec(ctx, `SET lock_timeout = '`+millis(d.server.lockTimeout)+`'`); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (l *Listener) connect(ctx context.Context, db *DB, address Address, database string, limit time.Duration) error {
	config, err := address.primary(connectTimeout)
	if err != nil {
		return err
	}
	config.ConnConfig.Database = cmp.Or(database, config.ConnConfig.Database)
	if err := address.beforeConnect(ctx, config.ConnConfig); err != nil {
		return err
	}
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	// Flags, because pgx's own queue of notifications has no bound.
	l.heard = map[string]Heard{}
	config.ConnConfig.OnNotification = func(_ *pgconn.PgConn, n *pgconn.Notification) {
		switch heard := l.heard[n.Channel]; {
		case strings.HasPrefix(n.Channel, testChannel):
			l.echoed = true
		case n.Payload == releasedPayload:
			l.heard[n.Channel] = Heard{Ring: heard.Ring, Release: true}
		default:
			l.heard[n.Channel] = Heard{Ring: true, Release: heard.Release}
		}
	}
	if l.conn, err = pgx.ConnectConfig(ctx, config.ConnConfig); err != nil {
		return err
	}
	if err = db.selfTest(ctx, l); err == nil {
		_, err = l.conn.Exec(ctx, fmt.Sprintf(`
			SET idle_session_timeout = '%[1]s'; SET tcp_user_timeout = '%[1]s';
			SET application_name = '%[2]s doorbell %[1]s'`, millis(limit), applicationName))
	}
	if err != nil {
		l.Close()
	}
	return err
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
	channel := testChannel + strings.ToLower(rand.Text())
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

// It never waits for the lock, because writers would notify for as long as it waited.
const armSQL = `
	SELECT CASE WHEN pg_try_advisory_lock($1::int, $2::int) THEN 'me'
	            WHEN pg_try_advisory_xact_lock_shared($1::int, $2::int) THEN 'writer'
	            ELSE 'peer' END`

// Arm tries an outbox's lock. Do not call it while holding that.
func (l *Listener) Arm(ctx context.Context, schema string) (holder Holder, err error) {
	err = l.conn.QueryRow(ctx, armSQL, pgschema.LockSpace(schema), lockDoorbell).Scan(&holder)
	return holder, err
}

// Disarm lets go of the lock, and tells the relays that were relying on it.
func (l *Listener) Disarm(ctx context.Context, schema string) error {
	_, err := l.conn.Exec(ctx, `SELECT pg_advisory_unlock($1::int, $2::int), pg_notify($3, $4)`,
		pgschema.LockSpace(schema), lockDoorbell, pgschema.Channel(schema), releasedPayload)
	return err
}

// Watch subscribes to an outbox's channel, or ends that.
func (l *Listener) Watch(ctx context.Context, schema string, on bool) error {
	verb := `UNLISTEN `
	if on {
		verb = `LISTEN `
	}
	_, err := l.conn.Exec(ctx, verb+pgschema.Channel(schema))
	return err
}

// Stamp is Database.Stamps for one outbox.
func (l *Listener) Stamp(ctx context.Context, o Installed) (s Stamp, err error) {
	err = l.conn.QueryRow(ctx, stampsSQL, pgx.QueryExecModeCacheStatement,
		[]uint32{o.sequence}, []uint32{o.messages}, []uint32{o.pauses}).Scan(&s.LastSeq, &s.Writes)
	return s, err
}

// Wait returns what has arrived since the last call, by channel, waiting for something until
// the context ends or there is a signal on kick. That is no error, and the connection stays usable.
func (l *Listener) Wait(ctx context.Context, kick <-chan struct{}) (heard map[string]Heard, kicked bool, err error) {
	if len(l.heard) == 0 {
		ctx, cancel := context.WithCancel(ctx)
		result := make(chan bool)
		go func() {
			select {
			case <-kick:
				cancel()
				result <- true
			case <-ctx.Done():
				result <- false
			}
		}()
		if err = l.conn.PgConn().WaitForNotification(ctx); ctx.Err() != nil && !l.conn.IsClosed() {
			err = nil
		}
		cancel()
		kicked = <-result
	}
	heard, l.heard = l.heard, map[string]Heard{}
	return heard, kicked, err
}

// Ping shows both sides that the other is still there.
func (l *Listener) Ping(ctx context.Context) error { return l.conn.Ping(ctx) }

// Close ends the connection, and with it the locks.
func (l *Listener) Close() {
	pgpool.Close(l.conn)
	l.free()
}
