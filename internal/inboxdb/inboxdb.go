// Package inboxdb holds all SQL on the inbox. A Consumer runs the statements of
// the library, and a Store those of an operator's commands.
//
// Statements spell the schema as "inbox.", so that they can be pasted into
// psql. The real name takes its place before they run.
package inboxdb

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// DefaultSchema is where `relay migrate --inbox` puts the inbox.
const DefaultSchema = "inbox"

// storeTimeout bounds one call of a Store, which may have to wait for a running handler.
const storeTimeout = time.Minute

func inSchema(schema, statement string) string {
	return strings.ReplaceAll(statement, DefaultSchema+".", pgx.Identifier{schema}.Sanitize()+".")
}

// Store is an operator's view of one inbox, across its consumers.
type Store struct {
	pool   *pgxpool.Pool
	schema string
}

// New makes a Store. It does not connect.
func New(pool *pgxpool.Pool, schema string) Store { return Store{pool, schema} }

// collect reads a statement's rows into structs whose fields are in the order of its columns.
func collect[T any](ctx context.Context, s Store, statement string, args ...any) ([]T, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	rows, _ := s.pool.Query(ctx, inSchema(s.schema, statement), args...)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[T])
}

func (s Store) transact(ctx context.Context, work func(context.Context, pgx.Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	err := pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error { return work(ctx, tx) })
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("gave up after %s, perhaps waiting for a consumer that is running the message; try again: %w", storeTimeout, err)
	}
	return err
}
