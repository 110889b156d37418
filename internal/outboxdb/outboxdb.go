// Package outboxdb holds all SQL on an outbox. The long statements are in sql/.
// They call the schema "outbox", so that they can be pasted into psql, and get
// its real name when they are sent.
package outboxdb

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

const (
	// DefaultSchema is where `relay migrate` puts the outbox.
	DefaultSchema = pgschema.Default
	// Lanes is how many lanes a destination has. The schema fixes it.
	Lanes = 32

	// The second halves of advisory lock keys. The first is the schema's: see pgschema.LockSpace.
	lockDoorbell    = 1
	lockSchedule    = 2
	lockRetention   = 3
	lockLanesWanted = 4
)

// DB is one outbox. It is safe for concurrent use.
type DB struct {
	schema    string
	bind      func(sql string) string // puts the schema's name into a statement
	lockSpace int32

	acquire     func(context.Context) (conn *pgx.Conn, release func(), err error)
	reset       func()
	lockTimeout time.Duration             // unless zero, for every statement
	answered    atomic.Pointer[time.Time] // when the server last did
}

// New binds to the outbox in a schema. It does not connect.
func New(pool *pgxpool.Pool, schema string) *DB {
	return newDB(schema, pool.Reset, func(ctx context.Context) (*pgx.Conn, func(), error) {
		conn, err := pool.Acquire(ctx)
		if err != nil {
			return nil, nil, err
		}
		return conn.Conn(), conn.Release, nil
	})
}

func newDB(schema string, reset func(), acquire func(context.Context) (*pgx.Conn, func(), error)) *DB {
	return &DB{schema: schema, bind: pgschema.Binder(schema), lockSpace: pgschema.LockSpace(schema), acquire: acquire, reset: reset}
}

// Schema returns the name of the outbox's schema.
func (db *DB) Schema() string { return db.schema }

// WithConn lends a connection to the outbox's database.
func (db *DB) WithConn(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, release, err := db.acquire(ctx)
	if err != nil {
		return err
	}
	defer release()
	return use(conn)
}

// Gated returns the same outbox for a use that must leave connections for others.
// Each connection that it holds takes a place in the gate.
func (db *DB) Gated(gate chan struct{}) *DB {
	gated := newDB(db.schema, db.reset, func(ctx context.Context) (*pgx.Conn, func(), error) {
		select {
		case gate <- struct{}{}:
		case <-ctx.Done():
			return nil, nil, ctx.Err()
		}
		conn, release, err := db.acquire(ctx)
		if err != nil {
			<-gate
			return nil, nil, err
		}
		return conn, func() { release(); <-gate }, nil
	})
	gated.lockTimeout = db.lockTimeout
	return gated
}

//go:embed sql
var files embed.FS

var comments, includes = regexp.MustCompile(`(?m)^ *--.*\n`), regexp.MustCompile(`\{\{\w+\}\}`)

// statement returns the file sql/NAME.sql, in which {{other}} stands for the file of that name.
func statement(name string) string {
	text, err := files.ReadFile("sql/" + name + ".sql")
	if err != nil {
		panic(err)
	}
	return includes.ReplaceAllStringFunc(comments.ReplaceAllString(string(text), ""), func(other string) string {
		return statement(strings.Trim(other, "{}"))
	})
}

const readCommitted = `BEGIN ISOLATION LEVEL READ COMMITTED`

var settingsSQL = statement("settings")

func millis(d time.Duration) string { return fmt.Sprintf("%dms", max(1, d.Milliseconds())) }

// timeLeft is the time to the context's deadline, or a minute without one.
func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return time.Minute
}

// transact runs the queued statements as one transaction in one round trip.
func (db *DB) transact(ctx context.Context, queue func(*pgx.Batch)) error {
	return db.atOnce(ctx, readCommitted, timeLeft(ctx), queue)
}

func (db *DB) atOnce(ctx context.Context, begin string, limit time.Duration, queue func(*pgx.Batch)) error {
	tx, err := db.open(ctx, begin, limit, func(b *pgx.Batch) {
		queue(b)
		b.Queue(`COMMIT`)
	})
	if err == nil {
		tx.End(ctx)
	}
	return err
}

// transaction is an open transaction that sends statements in batches.
type transaction struct {
	db      *DB
	conn    *pgx.Conn
	release func()
}

// open begins a transaction that the server gives up on after limit, and runs
// the queued statements with it. Unless it fails, the caller must call End.
func (db *DB) open(ctx context.Context, begin string, limit time.Duration, queue func(*pgx.Batch)) (*transaction, error) {
	conn, release, err := db.acquire(ctx)
	if err != nil {
		return nil, err
	}
	tx, b := &transaction{db: db, conn: conn, release: release}, &pgx.Batch{}
	if db.lockTimeout == 0 {
		b.Queue(begin)
	} else {
		// Apart from the batch, whose statements take their locks as they are prepared, before any runs.
		_, err = conn.Exec(ctx, begin+`; SET LOCAL lock_timeout = '`+millis(db.lockTimeout)+`'`)
	}
	b.Queue(settingsSQL, millis(limit))
	queue(b)
	if err != nil {
		err = db.failed(err)
	} else {
		err = tx.send(ctx, b)
	}
	if err != nil {
		tx.End(ctx)
		return nil, err
	}
	return tx, nil
}

func (tx *transaction) send(ctx context.Context, b *pgx.Batch) error {
	for _, query := range b.QueuedQueries {
		query.SQL = tx.db.bind(query.SQL)
	}
	return tx.db.failed(tx.conn.SendBatch(ctx, b).Close())
}

func (tx *transaction) commit(ctx context.Context, b *pgx.Batch) error {
	b.Queue(`COMMIT`)
	return tx.send(ctx, b)
}

// End rolls back unless the transaction has committed. If that fails, the pool
// closes the connection, which rolls back as well.
func (tx *transaction) End(ctx context.Context) {
	if tx.conn.PgConn().TxStatus() != 'I' {
		_, _ = tx.conn.Exec(ctx, `ROLLBACK`)
	}
	tx.release()
}

// failed drops the pool's connections after an error that the others would
// meet as well: the link is gone or frozen, or leads to a read-only server.
// A deadline of our own shows that only if no connection has had an answer for long.
func (db *DB) failed(err error) error {
	const readOnly, unloggedOnStandby = "25006", "0A000"
	switch state, answered := SQLState(err), db.answered.Load(); {
	case err == nil:
		db.answered.Store(new(time.Now()))
	case errors.Is(err, context.Canceled):
	case errors.Is(err, context.DeadlineExceeded) && db.lockTimeout != 0: // other outboxes' connections may have had one
	case errors.Is(err, context.DeadlineExceeded) && answered != nil && time.Since(*answered) < connectTimeout:
	case state == "" || state == readOnly || state == unloggedOnStandby:
		db.reset()
	}
	return pgerr.Explain(err)
}

// SQLState returns the server's code for an error, or "" if it is not the server's.
func SQLState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

// IsLockTimeout reports whether someone else's open transaction has changed or
// locked a row that a statement needed.
func IsLockTimeout(err error) bool { return SQLState(err) == "55P03" }

// eachRow scans every row of a queued statement into dest and calls fn.
func eachRow(q *pgx.QueuedQuery, dest []any, fn func()) {
	q.Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, dest, func() error { fn(); return nil })
		return err
	})
}

// countRows adds the number of rows that a queued statement changed to n.
func countRows(q *pgx.QueuedQuery, n *int) {
	q.Exec(func(tag pgconn.CommandTag) error {
		*n += int(tag.RowsAffected())
		return nil
	})
}

// oneRow scans the row of a queued statement into dest, if there is one.
func oneRow(q *pgx.QueuedQuery, dest ...any) { eachRow(q, dest, func() {}) }
