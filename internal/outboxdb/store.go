package outboxdb

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
)

// Store is an operator's view of an outbox, across its destinations. Text in
// its results comes from writers and brokers, and is not escaped.
type Store struct{ db *DB }

// Store returns the operator's view.
func (db *DB) Store() Store { return Store{db} }

// ErrInvalid is matched by the errors that the request itself caused.
var ErrInvalid = errors.New("invalid request")

type invalidError struct{ error }

func (invalidError) Is(target error) bool { return target == ErrInvalid }

// Invalid makes an error that matches ErrInvalid.
func Invalid(format string, args ...any) error { return invalidError{fmt.Errorf(format, args...)} }

const (
	storeTimeout = 90 * time.Second
	oneSnapshot  = `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY`
	planByValues = `SET LOCAL plan_cache_mode = auto` // a filter's values decide its plan
)

// read uses one snapshot, so that a row which moves between statements shows once.
func (s Store) read(ctx context.Context, queue func(*pgx.Batch)) error {
	return s.transact(ctx, oneSnapshot, queue)
}

func (s Store) write(ctx context.Context, queue func(*pgx.Batch)) error {
	return s.transact(ctx, readCommitted, queue)
}

// transact sends a whole transaction at once, so an operator's stopped
// terminal cannot leave a lane locked.
func (s Store) transact(ctx context.Context, begin string, queue func(*pgx.Batch)) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	return Advise(s.db.atOnce(ctx, begin, time.Minute, func(b *pgx.Batch) {
		b.Queue(planByValues)
		queue(b)
	}))
}

// Advise adds what an operator can do about an error of the server's.
func Advise(err error) error {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		return err
	}
	err = pgerr.Explain(pgErr)
	switch pgErr.Code {
	case "42501":
		return fmt.Errorf("%w; docs/schema.md lists the grants that readers and operators need", err)
	case "55P03":
		return fmt.Errorf("%w; another transaction has locked one of the messages: end it, and try again", err)
	case "57014":
		return fmt.Errorf("%w; `relay doctor` looks for long transactions and bloat", err)
	}
	return err
}

// IsConnectError reports whether no session came about.
func IsConnectError(err error) bool {
	_, is := errors.AsType[*pgconn.ConnectError](err)
	return is
}

// Now reads the database's clock.
func (s Store) Now(ctx context.Context) (now time.Time, err error) {
	err = s.read(ctx, func(b *pgx.Batch) { oneRow(b.Queue(`SELECT now()`), instant{&now}) })
	return now, err
}
