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
)

const (
	// DefaultSchema is where `relay migrate` puts the outbox.
	DefaultSchema = "outbox"
	// Lanes is how many lanes a destination has. The schema fixes it.
	Lanes = 32

	// The first half of every advisory lock key, as in the schema's trigger,
	// and the second halves.
	lockSpace       = 1869968482
	lockDoorbell    = 1
	lockSchedule    = 2
	lockRetention   = 3
	lockLanesWanted = 4
)

// DB is one outbox. It is safe for concurrent use.
type DB struct {
	pool     *pgxpool.Pool
	schema   string
	naming   *strings.Replacer
	answered atomic.Pointer[time.Time] // when the server last did
}

// New binds to the outbox in a schema. It does not connect.
func New(pool *pgxpool.Pool, schema string) *DB {
	name := pgx.Identifier{schema}.Sanitize()
	inLiteral := "'" + strings.ReplaceAll(name, "'", "''")
	return &DB{pool: pool, schema: schema, naming: strings.NewReplacer("'outbox.", inLiteral+".", "outbox.", name+".")}
}

// bind puts the schema's name into a statement.
func (db *DB) bind(sql string) string {
	if db.schema == DefaultSchema {
		return sql
	}
	return db.naming.Replace(sql)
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
	db   *DB
	conn *pgxpool.Conn
}

// open begins a transaction that the server gives up on after limit, and runs
// the queued statements with it. Unless it fails, the caller must call End.
func (db *DB) open(ctx context.Context, begin string, limit time.Duration, queue func(*pgx.Batch)) (*transaction, error) {
	conn, err := db.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	tx, b := &transaction{db: db, conn: conn}, &pgx.Batch{}
	b.Queue(begin)
	b.Queue(settingsSQL, millis(limit))
	queue(b)
	if err := tx.send(ctx, b); err != nil {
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
	if tx.conn.Conn().PgConn().TxStatus() != 'I' {
		_, _ = tx.conn.Exec(ctx, `ROLLBACK`)
	}
	tx.conn.Release()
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
	case errors.Is(err, context.DeadlineExceeded) && answered != nil && time.Since(*answered) < connectTimeout:
	case state == "" || state == readOnly || state == unloggedOnStandby:
		db.pool.Reset()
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
