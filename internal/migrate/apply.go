package migrate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// Apply is Target.Apply with the defaults.
func Apply(ctx context.Context, conn *pgx.Conn, schema string, log *slog.Logger) ([]string, error) {
	return Target{Schema: schema}.Apply(ctx, conn, Tries, log)
}

// Tries outlast about a minute of someone else's lock.
const Tries = 60

// Apply runs the files that the database lacks, each in a transaction of its
// own, and returns their names. It is safe to repeat and to race. It keeps no
// state in the session, so conn may lead to a transaction pooler.
func (t Target) Apply(ctx context.Context, conn *pgx.Conn, tries int, log *slog.Logger) ([]string, error) {
	return applier{conn: conn, schema: t.Schema, log: log, tries: tries, pause: time.Second}.applyAll(ctx, t.files())
}

// Locked reports whether an error came from someone else's lock, so that another try may succeed.
func Locked(err error) bool { return hasCode(err, lockNotAvailable) || hasCode(err, deadlockDetected) }

type applier struct {
	conn   *pgx.Conn
	schema string
	log    *slog.Logger
	tries  int           // for each file
	pause  time.Duration // between tries, while queued writers catch up
}

func (a applier) applyAll(ctx context.Context, files []file) ([]string, error) {
	var names []string
	version := 0
	for _, f := range files {
		if f.version <= version {
			continue
		}
		err := a.patiently(ctx, f.name, func(tx pgx.Tx) error {
			exists, err := installed(ctx, tx, a.schema)
			if version = 0; exists && err == nil {
				version, err = Version(ctx, tx, a.schema)
			}
			if err == nil && version < f.version {
				_, err = tx.Exec(ctx, f.sql)
			}
			return err
		})
		if errors.Is(err, ErrOutdated) {
			return names, err
		} else if err != nil {
			return names, fmt.Errorf("applying %s: %w", f.name, pgerr.Explain(err))
		}
		if version < f.version {
			names = append(names, f.name)
		}
	}
	return names, nil
}

func (a applier) patiently(ctx context.Context, name string, work func(pgx.Tx) error) error {
	for try := 1; ; try++ {
		err := alone(ctx, a.conn, a.schema, work)
		if !Locked(err) || a.tries == 1 {
			return err
		}
		if try == a.tries {
			return fmt.Errorf("another transaction held a lock through %d tries; "+
				"look for a long one in pg_stat_activity, then migrate again: %w", try, err)
		}
		a.log.Info("another transaction holds a lock; trying again", "file", name, "try", try)
		if err := wait.For(ctx, a.pause); err != nil {
			return err
		}
	}
}

// Writers queue behind a statement that waits for a table lock, hence the
// short lock_timeout. The idle timeout frees them from a frozen migrator. The
// advisory lock is in the doorbell's class, and lets one migrator in at a time.
const prepare = `
	SET LOCAL lock_timeout = '250ms';
	SET LOCAL idle_in_transaction_session_timeout = '10s';
	SELECT pg_advisory_xact_lock(%d, 0)`

// alone runs a transaction beside which no other migrator works on the schema.
func alone(ctx context.Context, conn *pgx.Conn, schema string, work func(pgx.Tx) error) error {
	if schema == Inbox {
		schema = pgschema.Default // whose lock released migrators take for both
	}
	// A stricter level would hide what the previous holder of the lock did.
	return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		// Without arguments, Exec uses the simple protocol and prepares nothing.
		if _, err := tx.Exec(ctx, fmt.Sprintf(prepare, pgschema.LockSpace(schema))); err != nil {
			return err
		}
		return work(tx)
	})
}
