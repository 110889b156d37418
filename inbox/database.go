package inbox

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// database hides whether the consumer uses pgx or database/sql.
type database interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
	// begin starts a transaction and scans its first statement into dest.
	// After an error nothing is left open.
	begin(ctx context.Context, dest any, sql string, args ...any) (transaction, error)
}

type transaction interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
	handle(ctx context.Context, m Message) error
	Commit(ctx context.Context) error
	Rollback(ctx context.Context) error
}

type pgxDatabase struct {
	*pgxpool.Pool
	isolation pgx.TxIsoLevel
	handler   Handler
}

// begin sends the statement along with BEGIN, so the claim costs no round trip.
func (d pgxDatabase) begin(ctx context.Context, dest any, sql string, args ...any) (transaction, error) {
	batch := &pgx.Batch{}
	batch.BeginTx(pgx.TxOptions{IsoLevel: d.isolation})
	batch.Queue(sql, args...).QueryRow(func(row pgx.Row) error { return row.Scan(dest) })
	results := d.SendBatch(ctx, batch)
	tx := results.Tx()
	if err := results.Close(); err != nil {
		if tx != nil {
			_ = tx.Rollback(ctx)
		}
		return nil, err
	}
	return pgxTransaction{tx, d.handler}, nil
}

type pgxTransaction struct {
	pgx.Tx
	handler Handler
}

func (t pgxTransaction) handle(ctx context.Context, m Message) error { return t.handler(ctx, t.Tx, m) }

var sqlLevels = map[pgx.TxIsoLevel]sql.IsolationLevel{
	pgx.ReadCommitted:  sql.LevelReadCommitted,
	pgx.RepeatableRead: sql.LevelRepeatableRead,
	pgx.Serializable:   sql.LevelSerializable,
}

type sqlDatabase struct {
	db        *sql.DB
	isolation sql.IsolationLevel
	handler   SQLHandler
}

func (d sqlDatabase) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return d.db.QueryRowContext(ctx, query, args...)
}

func (d sqlDatabase) begin(ctx context.Context, dest any, query string, args ...any) (transaction, error) {
	tx, err := d.db.BeginTx(ctx, &sql.TxOptions{Isolation: d.isolation})
	if err != nil {
		return nil, err
	}
	if err := tx.QueryRowContext(ctx, query, args...).Scan(dest); err != nil {
		_ = tx.Rollback()
		return nil, err
	}
	return sqlTransaction{tx, d.handler}, nil
}

type sqlTransaction struct {
	tx      *sql.Tx
	handler SQLHandler
}

func (t sqlTransaction) handle(ctx context.Context, m Message) error { return t.handler(ctx, t.tx, m) }
func (t sqlTransaction) Commit(context.Context) error                { return t.tx.Commit() }
func (t sqlTransaction) Rollback(context.Context) error              { return t.tx.Rollback() }

func (t sqlTransaction) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return t.tx.QueryRowContext(ctx, query, args...)
}

// sqlState returns the server's code for an error, by a method that the usual
// drivers share, or "".
func sqlState(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}
