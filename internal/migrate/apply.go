package migrate

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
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
		applied, err := a.applyPatiently(ctx, files[0], f)
		if err != nil {
			return names, fmt.Errorf("applying %s: %w", f.name, pgerr.Explain(err))
		}
		if applied {
			names = append(names, f.name)
		}
	}
	return names, nil
}

func (a applier) applyPatiently(ctx context.Context, first, f file) (bool, error) {
	for try := 1; ; try++ {
		applied, err := a.apply(ctx, first, f)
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

func (a applier) apply(ctx context.Context, first, f file) (applied bool, err error) {
	// A stricter level would hide what the previous holder of the lock did.
	err = pgx.BeginTxFunc(ctx, a.conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		// Without arguments, Exec uses the simple protocol and prepares nothing.
		if _, err := tx.Exec(ctx, prepare); err != nil {
			return err
		}
		exists, err := hasTables(ctx, tx, a.schema, first)
		if err != nil {
			return err
		}
		if exists {
			if version, err := Version(ctx, tx, a.schema); err != nil || version >= f.version {
				return err
			}
		}
		applied = true
		_, err = tx.Exec(ctx, f.sql)
		return err
	})
	return applied && err == nil, err
}
