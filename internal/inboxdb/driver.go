package inboxdb

import (
	"context"
	"database/sql"
	sqldriver "database/sql/driver"
	"errors"
	"io"
	"net"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// driver hides whether the application uses pgx or database/sql.
type driver interface {
	migrate.Querier
	// begin starts a transaction and scans its first statement into dest.
	// After an error nothing is left open.
	begin(ctx context.Context, dest any, sql string, args ...any) (Tx, error)
}

// Tx is a handler's transaction: a pgx.Tx from OnPgx, and a SQLTx from OnSQL.
type Tx interface {
	migrate.Querier
	Commit(ctx context.Context) error
	Rollback(ctx context.Context) error
}

type pgxDriver struct {
	*pgxpool.Pool
	isolation pgx.TxIsoLevel
}

// begin sends the statement along with BEGIN, so the claim costs no round trip.
func (d pgxDriver) begin(ctx context.Context, dest any, sql string, args ...any) (Tx, error) {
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
	return tx, nil
}

type sqlDriver struct {
	db        *sql.DB
	isolation sql.IsolationLevel
}

func (d sqlDriver) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return d.db.QueryRowContext(ctx, query, args...)
}

func (d sqlDriver) begin(ctx context.Context, dest any, query string, args ...any) (Tx, error) {
	tx, err := d.db.BeginTx(ctx, &sql.TxOptions{Isolation: d.isolation})
	if err != nil {
		return nil, err
	}
	if err := tx.QueryRowContext(ctx, query, args...).Scan(dest); err != nil {
		_ = tx.Rollback()
		return nil, err
	}
	return SQLTx{tx}, nil
}

// SQLTx makes a transaction of database/sql a Tx.
type SQLTx struct{ *sql.Tx }

// Commit implements Tx.
func (t SQLTx) Commit(context.Context) error { return t.Tx.Commit() }

// Rollback implements Tx.
func (t SQLTx) Rollback(context.Context) error { return t.Tx.Rollback() }

// QueryRow implements Tx.
func (t SQLTx) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return t.QueryRowContext(ctx, query, args...)
}

// Disconnected reports whether a driver's error means that it lost its connection.
func Disconnected(err error) bool {
	_, network := errors.AsType[*net.OpError](err)
	return network || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, pgconn.ErrConnClosed) || errors.Is(err, sqldriver.ErrBadConn)
}

// RefusedValue reports whether the server refused a value, as not valid or too large.
func RefusedValue(err error) bool {
	code := SQLState(err)
	return strings.HasPrefix(code, "22") || strings.HasPrefix(code, "54")
}

// SQLState returns the server's code for an error, by a method that the usual
// drivers share, or "".
func SQLState(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}
