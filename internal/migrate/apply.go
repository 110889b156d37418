package migrate

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/migrations"
)

// Apply runs the files that the database lacks, each in a transaction of its
// own, and returns their names. It is safe to repeat and to race. It keeps no
// state in the session, so conn may lead to a transaction pooler.
func Apply(ctx context.Context, conn *pgx.Conn, schema string, log *slog.Logger) ([]string, error) {
	files, err := load(migrations.FS, schema)
	if err != nil {
		return nil, err
	}
	return applier{conn: conn, schema: schema, log: log, tries: 60, pause: time.Second}.applyAll(ctx, files)
}

type applier struct {
	conn   *pgx.Conn
	schema string
	log    *slog.Logger
	tries  int           // for each file
	pause  time.Duration // between tries, while queued writers catch up
}

func (a applier) applyAll(ctx context.Context, files []file) ([]string, error) {
	var names []string
	for _, f := range files {
		applied, err := a.applyPatiently(ctx, f)
		if err != nil {
			return names, fmt.Errorf("applying %s: %w", f.name, err)
		}
		if applied {
			names = append(names, f.name)
		}
	}
	return names, nil
}

func (a applier) applyPatiently(ctx context.Context, f file) (bool, error) {
	for try := 1; ; try++ {
		applied, err := a.apply(ctx, f)
		if !hasCode(err, lockNotAvailable) && !hasCode(err, deadlockDetected) {
			return applied, err
		}
		if try == a.tries {
			return false, fmt.Errorf("another transaction held a lock through %d tries; "+
				"look for a long one in pg_stat_activity, then migrate again: %w", try, err)
		}
		a.log.Info("another transaction holds a lock; trying again", "file", f.name, "try", try)
		if err := wait.For(ctx, a.pause); err != nil {
			return false, err
		}
	}
}

// Writers queue behind a statement that waits for a table lock, hence the
// short lock_timeout. The idle timeout frees them from a frozen migrator. The
// advisory lock is in the doorbell's class, and lets one migrator in at a time.
const prepare = `
	SET LOCAL lock_timeout = '250ms';
	SET LOCAL idle_in_transaction_session_timeout = '10s';
	SELECT pg_advisory_xact_lock(1869968482, 0)`

func (a applier) apply(ctx context.Context, f file) (applied bool, err error) {
	// A stricter level would hide what the previous holder of the lock did.
	err = pgx.BeginTxFunc(ctx, a.conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		// Without arguments, Exec uses the simple protocol and prepares nothing.
		if _, err := tx.Exec(ctx, prepare); err != nil {
			return err
		}
		version, err := a.version(ctx, tx)
		if err != nil || version >= f.version {
			return err
		}
		applied = true
		_, err = tx.Exec(ctx, f.sql)
		return err
	})
	return applied && err == nil, err
}

func (a applier) version(ctx context.Context, tx pgx.Tx) (version int, err error) {
	var exists bool
	err = tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_catalog.pg_tables
		WHERE schemaname = $1 AND tablename = 'schema_migrations')`, pgx.QueryExecModeExec, a.schema).Scan(&exists)
	if err != nil || !exists {
		return 0, err
	}
	err = tx.QueryRow(ctx, versionQuery(a.schema), pgx.QueryExecModeExec, a.schema).Scan(&version, nil)
	return version, err
}
