package inboxdb

import (
	"database/sql"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func newPool(t *testing.T, setup string) *pgxpool.Pool {
	t.Helper()
	pool, err := pgxpool.New(t.Context(), testenv.SharedPostgres(t).NewOutbox(t))
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	_, err = pool.Exec(t.Context(), setup)
	require.NoError(t, err)
	return pool
}

func TestStatementsRunInTheSchemaThatTheyAreBoundTo(t *testing.T) {
	const schema = `My "inbox".`
	ctx, pool := t.Context(), newPool(t, `
		SELECT inbox.park('billing', 'failed', 'declined', '1');
		DROP FUNCTION inbox.note_written, inbox.note_deleted CASCADE; -- their text names the schema
		ALTER SCHEMA inbox RENAME TO "My ""inbox""."`)
	store := New(pool, schema)

	page, err := store.List(ctx, Filter{}, 0, 10)
	require.NoError(t, err)
	require.Len(t, page.Messages, 1)
	retried, err := store.Retry(ctx, Filter{Reason: "failed"})
	require.NoError(t, err)
	require.Equal(t, Retried{Retried: 1}, retried)
	_, err = store.Discard(ctx, []int64{page.Messages[0].ID})
	require.NoError(t, err)
	_, err = store.Get(ctx, page.Messages[0].ID)
	require.ErrorIs(t, err, ErrNotFound)

	for _, want := range []bool{true, false} {
		first, err := OnPgx(pool, pgx.ReadCommitted, schema, "billing").FirstStart(ctx, "1")
		require.NoError(t, err)
		require.Equal(t, want, first)
	}
}

func TestHistoryIsInOrderOfTimeAndHasNoInfinity(t *testing.T) {
	pool := newPool(t, `
		INSERT INTO inbox.claims (consumer, message_id, claimed_at)
		VALUES ('mail', '1', 'infinity'), ('stock', '1', '2026-01-02Z'), ('mail', '2', now());
		INSERT INTO inbox.parked (consumer, message_id, parked_at, reason, error) VALUES ('billing', '1', '2026-01-02Z', 'failed', 'declined')`)
	history := func(id string) []Record {
		records, err := New(pool, DefaultSchema).History(t.Context(), id)
		require.NoError(t, err)
		for i := range records {
			records[i].At = records[i].At.UTC()
		}
		return records
	}
	day := time.Date(2026, 1, 2, 0, 0, 0, 0, time.UTC)
	require.Equal(t, []Record{
		{"processed", day, "stock", "", ""},
		{"parked", day, "billing", "failed", "declined"},
		{"processed", time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC), "mail", "", ""},
	}, history("1"))
	require.Empty(t, history("3"))

	_, err := pool.Exec(t.Context(), `UPDATE inbox.settings SET expired_through = '2026-01-02Z'`)
	require.NoError(t, err)
	require.Equal(t, []Record{{Step: "expired", At: day}}, history("3"))
}

func TestErrorsCarryTheServersHint(t *testing.T) {
	ctx, pool := t.Context(), newPool(t, `DROP FUNCTION inbox.expire, inbox.unpark, inbox.claim(text, text, text, timestamptz) CASCADE`)
	consumer := OnPgx(pool, pgx.ReadCommitted, DefaultSchema, "billing")
	tx, err := pool.Begin(ctx)
	require.NoError(t, err)
	defer func() { _ = tx.Rollback(ctx) }()

	_, _, claim := consumer.Claim(ctx, "1", "", sql.NullTime{}, nil, time.Minute)
	_, expire := consumer.Expire(ctx)
	_, command := New(pool, DefaultSchema).Expire(ctx)
	for _, err := range []error{claim, expire, command, consumer.Unpark(ctx, tx, 1)} {
		require.ErrorContains(t, err, "; hint: No function matches")
		require.Equal(t, "42883", SQLState(err))
	}
}
