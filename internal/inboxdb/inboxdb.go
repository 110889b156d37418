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

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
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
	seen   map[int64]string // see AsSeen
}

// New makes a Store. It does not connect.
func New(pool *pgxpool.Pool, schema string) Store { return Store{pool: pool, schema: schema} }

// collect reads a statement's rows into structs whose fields are in the order of its columns.
func collect[T any](ctx context.Context, s Store, statement string, args ...any) (found []T, err error) {
	err = s.transact(ctx, func(ctx context.Context, tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, inSchema(s.schema, statement), args...)
		found, err = pgx.CollectRows(rows, pgx.RowToStructByPos[T])
		return err
	})
	return found, err
}

// skipped is what the SQL function inbox.raise_skipped says.
func skipped(command, table string) error {
	return fmt.Errorf("%s on inbox.%s changed fewer rows than it should; drop the trigger or rule that skips them, which `relay doctor` lists", command, table)
}

// prepare refuses to work on a part of the rows, and leaves the planner one way
// to run each statement, as migrations/inbox/0002_checks.sql explains.
const prepare = `
	SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
	SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_custom_plan;
	SELECT inbox.require_every_row('inbox.parked', 'inbox.claims', 'inbox.settings')`

func (s Store) transact(ctx context.Context, work func(context.Context, pgx.Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	err := pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, inSchema(s.schema, prepare)); err != nil {
			return err
		}
		return work(ctx, tx)
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("gave up after %s, perhaps waiting for a consumer that is running the message; try again: %w", storeTimeout, err)
	}
	return pgerr.Explain(err)
}
