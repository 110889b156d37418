package inboxdb

import (
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/pgerr"
)

const statementTimeout = 30 * time.Second

// Consumer runs the statements of one named consumer. Those outside a handler's
// transaction outlive their context, so that a shutdown leaves none in doubt.
type Consumer struct {
	db           driver
	schema, name string
}

// OnPgx makes a Consumer whose transactions have the given isolation.
func OnPgx(pool *pgxpool.Pool, isolation pgx.TxIsoLevel, schema, name string) Consumer {
	return Consumer{pgxDriver{pool, isolation}, schema, name}
}

// OnSQL is OnPgx for database/sql.
func OnSQL(db *sql.DB, isolation sql.IsolationLevel, schema, name string) Consumer {
	return Consumer{sqlDriver{db, isolation}, schema, name}
}

// run scans the statement's row into dest. Without dest, it expects no row.
func (c Consumer) run(ctx context.Context, statement string, args []any, dest ...any) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTimeout)
	defer cancel()
	if err := c.db.QueryRow(ctx, inSchema(c.schema, statement), args...).Scan(dest...); dest != nil || !errors.Is(err, sql.ErrNoRows) {
		return pgerr.Explain(err)
	}
	return nil
}

// CheckSchema is migrate.Check for this inbox.
func (c Consumer) CheckSchema(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return pgerr.Explain(migrate.Check(ctx, c.db, c.schema))
}

// Ping fails if the database does not answer.
func (c Consumer) Ping(ctx context.Context) error { return c.run(ctx, `SELECT 1`, nil, new(int)) }

//go:embed sql/claim.sql
var claimSQL string

// Claim begins a transaction and claims the message in it. The state is "new",
// "duplicate", or "waiting" if a parked message has the key. An empty digest,
// time or key is not checked. The server ends a transaction that idles for idle.
func (c Consumer) Claim(ctx context.Context, id, digest string, sent sql.NullTime, key []byte, idle time.Duration) (tx Tx, state string, err error) {
	tx, err = c.db.begin(ctx, &state, inSchema(c.schema, claimSQL), c.name, id, digest, sent, key, strconv.FormatInt(idle.Milliseconds(), 10))
	return tx, state, pgerr.Explain(err)
}

// FirstStart records that a handler starts on the message, unless a start is on record already.
func (c Consumer) FirstStart(ctx context.Context, id string) (first bool, err error) {
	err = c.run(ctx, `
		WITH added AS (
			INSERT INTO inbox.starts (consumer, message_id) SELECT $1::text, $2::text WHERE inbox.require_every_row('inbox.starts')
			ON CONFLICT DO NOTHING RETURNING 1)
		SELECT EXISTS (SELECT FROM added)`, []any{c.name, id}, &first)
	return first, err
}

// LaterStart records another start, and returns how many have had no EndStart.
func (c Consumer) LaterStart(ctx context.Context, id string) (starts int, err error) {
	err = c.run(ctx, `
		INSERT INTO inbox.starts AS s (consumer, message_id) VALUES ($1::text, $2::text)
		ON CONFLICT (message_id, consumer) DO UPDATE SET count = s.count + 1, started_at = now()
		RETURNING count`, []any{c.name, id}, &starts)
	if errors.Is(err, sql.ErrNoRows) {
		err = skipped("INSERT", "starts")
	}
	return starts, err
}

// EndStart forgets the message's starts.
func (c Consumer) EndStart(ctx context.Context, id string) error {
	return c.run(ctx, `
		WITH own AS (SELECT ctid FROM inbox.starts WHERE consumer = $1::text AND message_id = $2::text),
		     gone AS (DELETE FROM inbox.starts WHERE ctid = (SELECT ctid FROM own) RETURNING 1)
		SELECT inbox.raise_skipped('DELETE', 'inbox.starts') FROM own WHERE NOT EXISTS (SELECT FROM gone)`, []any{c.name, id})
}

// Row is a message as a consumer parks and leases it. Headers is a JSON object.
type Row struct {
	MessageID, Topic, Type, ContentType, Headers string
	Key, Body                                    []byte
	Attempts                                     int
}

// Park stores a message, once however often it comes.
func (c Consumer) Park(ctx context.Context, r Row, reason, cause string) error {
	return c.run(ctx, `
		SELECT 1 FROM inbox.park($1::text, $2::text, $3::text, nullif($4::text, ''), $5::bytea, nullif($6::bytea, ''),
			nullif($7::text, ''), $8::text::jsonb, nullif($9::text, ''), nullif($10::text, ''), $11::int)`,
		[]any{c.name, reason, cause, r.MessageID, r.Body, r.Key, r.Topic, r.Headers, r.Type, r.ContentType, r.Attempts}, new(int))
}

// ParkForRetry stores a message whose handler has failed, to run again as the
// consumer's policy says. It reports false if that leaves it for an operator.
func (c Consumer) ParkForRetry(ctx context.Context, r Row, cause string) (again bool, err error) {
	err = c.run(ctx, `
		SELECT inbox.park_for_retry($1::text, $2::text, $3::text, $4::bytea, nullif($5::bytea, ''),
			nullif($6::text, ''), $7::text::jsonb, nullif($8::text, ''), nullif($9::text, ''), $10::int)`,
		[]any{c.name, cause, r.MessageID, r.Body, r.Key, r.Topic, r.Headers, r.Type, r.ContentType, r.Attempts}, &again)
	return again, err
}

// RetryWait is the policy's wait in milliseconds after the nth failure, or null if that was the last.
func (c Consumer) RetryWait(ctx context.Context, n int) (millis sql.NullInt64, err error) {
	err = c.run(ctx, `SELECT (1000 * extract(epoch FROM inbox.retry_wait($1::text, $2::int)))::bigint`, []any{c.name, n}, &millis)
	return millis, err
}

// Lease takes the next parked message that may run and whose id is above after,
// and counts the attempt. It returns sql.ErrNoRows if there is none.
func (c Consumer) Lease(ctx context.Context, lease time.Duration, inOrder bool, after int64) (parkedID int64, r Row, err error) {
	err = c.run(ctx, `
		SELECT id, claim_id, attempts, coalesce(topic, ''), key, coalesce(type, ''), coalesce(content_type, ''), coalesce(headers, '{}')::text, body
		FROM inbox.lease_parked($1::text, $2::bigint * interval '1 ms', $3::boolean, $4::bigint)`,
		[]any{c.name, lease.Milliseconds(), inOrder, after},
		&parkedID, &r.MessageID, &r.Attempts, &r.Topic, &r.Key, &r.Type, &r.ContentType, &r.Headers, &r.Body)
	return parkedID, r, err
}

// Unpark deletes a leased message in tx. It returns sql.ErrNoRows if that is gone.
func (c Consumer) Unpark(ctx context.Context, tx Tx, parkedID int64) error {
	return pgerr.Explain(tx.QueryRow(ctx, inSchema(c.schema, `SELECT 1 WHERE inbox.unpark($1::bigint)`), parkedID).Scan(new(int)))
}

// Refund ends a lease as if it had not been taken. attempts is the count that the lease gave.
func (c Consumer) Refund(ctx context.Context, parkedID int64, attempts int) error {
	return c.run(ctx, `SELECT 1 FROM inbox.repark($1::bigint, NULL, NULL, $2::int, interval '0')`, []any{parkedID, attempts - 1}, new(int))
}

// Repark ends a lease that had no effect. Without a wait, the message is left for an operator.
func (c Consumer) Repark(ctx context.Context, parkedID int64, reason, cause string, waitMillis sql.NullInt64) error {
	return c.run(ctx, `SELECT 1 FROM inbox.repark($1::bigint, $2::text, $3::text, NULL, $4::bigint * interval '1 ms')`,
		[]any{parkedID, reason, cause, waitMillis}, new(int))
}

// Expire deletes one batch of old claims. After the last batch it deletes the
// old starts too, of messages that crashed a consumer and never came back, and
// the entries of inbox.ready that only inbox.take would use up.
func (c Consumer) Expire(ctx context.Context) (more bool, err error) {
	if err := c.run(ctx, `SELECT inbox.expire($1::int) = $1::int`, []any{expiryBatch}, &more); err != nil || more {
		return more, err
	}
	if err := c.run(ctx, `DELETE FROM inbox.starts WHERE started_at < now() - (SELECT retention FROM inbox.settings)`, nil); err != nil {
		return false, err
	}
	err = c.run(ctx, `SELECT inbox.drop_gaps() >= $1::int`, []any{expiryBatch}, &more)
	return more, err
}
