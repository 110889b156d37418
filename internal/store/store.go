// Package store holds all SQL on the outbox.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// Lanes is how many lanes a destination has. The schema fixes it.
const Lanes = 32

const (
	applicationName = "outbox-relay"
	connectTimeout  = 5 * time.Second

	// The first half of every advisory lock key, as in the schema's trigger,
	// and the second halves.
	lockSpace     = 1869968482
	lockDoorbell  = 1
	lockSchedule  = 2
	lockRetention = 3
)

// Address says how to reach the database.
type Address struct {
	URL           string
	BeforeConnect func(context.Context, *pgx.ConnConfig) error // optional
}

// parse returns the address with the settings that every connection needs.
func (a Address) parse() (*pgxpool.Config, error) {
	config, err := pgxpool.ParseConfig(a.URL)
	if err != nil {
		// pgx quotes the address, and cannot always find the password in a malformed one.
		return nil, errors.New("the database address is not a valid PostgreSQL URL or keyword string, or names a file that cannot be read")
	}
	conn := config.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, connectTimeout)
	conn.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	conn.RuntimeParams["client_encoding"] = "UTF8"
	if conn.DefaultQueryExecMode != pgx.QueryExecModeCacheStatement {
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return config, nil
}

func (a Address) beforeConnect(ctx context.Context, conn *pgx.ConnConfig) error {
	if a.BeforeConnect == nil {
		return nil
	}
	return a.BeforeConnect(ctx, conn)
}

// Validate checks the address without connecting.
func (a Address) Validate() error {
	_, err := a.parse()
	return err
}

// Store is one destination's view of the outbox.
type Store struct {
	pool        *pgxpool.Pool
	destination string
}

// ApplicationName is how the connections of a destination's relays begin their
// names in pg_stat_activity. Eight hex digits follow, which tell relays apart.
func ApplicationName(destination string) string {
	// The server keeps 63 bytes, and its versions differ on those outside ASCII.
	name := url.PathEscape(destination)
	return applicationName + " " + name[:min(len(name), 40)] + " "
}

// Open makes a store with at most conns connections. It does not connect.
func Open(address Address, destination string, conns int) (*Store, error) {
	config, err := address.parse()
	if err != nil {
		return nil, err
	}
	config.ConnConfig.RuntimeParams["application_name"] = fmt.Sprintf("%s%08x", ApplicationName(destination), rand.Uint32())
	config.MaxConns = int32(conns)
	config.PingTimeout = connectTimeout / 2

	var known, pooled atomic.Bool
	config.BeforeConnect = func(ctx context.Context, conn *pgx.ConnConfig) error {
		if err := address.beforeConnect(ctx, conn); err != nil {
			return err
		}
		if !known.Load() {
			behind, err := behindPooler(ctx, conn)
			if err != nil {
				return err
			}
			pooled.Store(behind)
			known.Store(true)
		}
		if pooled.Load() {
			conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
		}
		return nil
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	if err != nil {
		return nil, err
	}
	return &Store{pool: pool, destination: destination}, nil
}

// behindPooler reports whether named prepared statements may be unsafe: a
// pooler greets its clients with a process id of its own making.
func behindPooler(ctx context.Context, config *pgx.ConnConfig) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, config.ConnectTimeout*time.Duration(2+len(config.Fallbacks)))
	defer cancel()
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return false, err
	}
	defer func() { _ = conn.Close(ctx) }()
	var pid uint32
	err = conn.QueryRow(ctx, `SELECT pg_backend_pid()`, pgx.QueryExecModeSimpleProtocol).Scan(&pid)
	return pid != conn.PgConn().PID(), err
}

// Close waits for connections in use, and closes all.
func (s *Store) Close() { s.pool.Close() }

// Prepare checks the schema, and adds the destination's lanes and the epoch
// token where they are missing. It writes nothing when they are there.
func (s *Store) Prepare(ctx context.Context) error {
	if err := migrate.Check(ctx, s.pool, "outbox"); err != nil {
		return s.failed(err)
	}
	return s.transact(ctx, func(b *pgx.Batch) {
		b.Queue(`INSERT INTO outbox.epoch SELECT WHERE NOT EXISTS (SELECT FROM outbox.epoch) ON CONFLICT DO NOTHING`)
		b.Queue(`
			INSERT INTO outbox.lanes (destination, lane)
			SELECT $1::text, n FROM generate_series(0, $2::int - 1) n
			WHERE NOT EXISTS (SELECT FROM outbox.lanes WHERE destination = $1::text AND lane = n)
			ON CONFLICT DO NOTHING`, s.destination, Lanes)
	})
}

// A queue's statistics are nearly always wrong: it is empty when analysed and
// full when it matters. These settings leave the planner only the ordered
// index scans that the statements here are written for.
const settingsSQL = `
	SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
	       set_config('enable_sort', 'off', true), set_config('jit', 'off', true),
	       set_config('max_parallel_workers_per_gather', '0', true),
	       set_config('plan_cache_mode', 'force_generic_plan', true),
	       set_config('statement_timeout', $1, true),
	       set_config('idle_in_transaction_session_timeout', $1, true)`

// begin starts a batch with a transaction that the server, too, gives up on
// after limit.
func begin(limit time.Duration) *pgx.Batch {
	b := &pgx.Batch{}
	b.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	b.Queue(settingsSQL, millis(limit))
	return b
}

func millis(d time.Duration) string { return fmt.Sprintf("%dms", max(1, d.Milliseconds())) }

// timeLeft is the time to the context's deadline, or a minute without one.
func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return time.Minute
}

// transact runs the queued statements as one transaction in one round trip.
func (s *Store) transact(ctx context.Context, queue func(*pgx.Batch)) error {
	tx, err := s.open(ctx, timeLeft(ctx), func(b *pgx.Batch) {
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
	store *Store
	conn  *pgxpool.Conn
}

// open begins a transaction and runs the queued statements with it. Unless it
// fails, the caller must call End.
func (s *Store) open(ctx context.Context, limit time.Duration, queue func(*pgx.Batch)) (*transaction, error) {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	tx := &transaction{store: s, conn: conn}
	b := begin(limit)
	queue(b)
	if err := tx.send(ctx, b); err != nil {
		tx.End(ctx)
		return nil, err
	}
	return tx, nil
}

func (tx *transaction) send(ctx context.Context, b *pgx.Batch) error {
	return tx.store.failed(tx.conn.SendBatch(ctx, b).Close())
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
func (s *Store) failed(err error) error {
	if err == nil {
		return nil
	}
	const readOnly, unloggedOnStandby = "25006", "0A000"
	pgErr, fromServer := errors.AsType[*pgconn.PgError](err)
	if !fromServer || pgErr.Code == readOnly || pgErr.Code == unloggedOnStandby {
		s.pool.Reset()
	}
	return err
}

// eachRow scans every row of a queued statement into dest and calls fn.
func eachRow(q *pgx.QueuedQuery, dest []any, fn func()) {
	q.Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, dest, func() error { fn(); return nil })
		return err
	})
}

// oneRow scans the only row of a queued statement into dest.
func oneRow(q *pgx.QueuedQuery, dest ...any) {
	q.QueryRow(func(row pgx.Row) error { return row.Scan(dest...) })
}
