package migrations_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// session is one connection whose calls fail the test on an error.
type session struct {
	t    *testing.T
	url  string
	conn *pgx.Conn
}

func newOutbox(t *testing.T) session {
	t.Parallel()
	return connect(t, testenv.SharedPostgres(t).NewOutbox(t))
}

func connect(t *testing.T, url string) session {
	t.Helper()
	config, err := pgx.ParseConfig(url)
	require.NoError(t, err)
	config.RuntimeParams["statement_timeout"] = "60s"
	config.RuntimeParams["client_encoding"] = "UTF8"
	conn, err := pgx.ConnectConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return session{t, url, conn}
}

func (s session) another() session { return connect(s.t, s.url) }

func (s session) try(sql string, args ...any) error {
	_, err := s.conn.Exec(s.t.Context(), sql, args...)
	return err
}

func (s session) exec(sql string, args ...any) {
	s.t.Helper()
	require.NoError(s.t, s.try(sql, args...), sql)
}

// text returns the value of an expression or of a query in brackets.
func (s session) text(expression string, args ...any) (value string) {
	s.t.Helper()
	err := s.conn.QueryRow(s.t.Context(), "SELECT coalesce(("+expression+")::text, 'NULL')", args...).Scan(&value)
	require.NoError(s.t, err, expression)
	return value
}

func (s session) payloads() string {
	return s.text("SELECT string_agg(payload, ' ' ORDER BY seq) FROM outbox.messages")
}

// block starts sql, returns once it waits for a lock, and later gives its result.
func (s session) block(sql string) <-chan error {
	s.t.Helper()
	observer, pid := s.another(), s.conn.PgConn().PID()
	result := make(chan error, 1)
	go func() { result <- s.try(sql) }()
	for deadline := time.Now().Add(time.Minute); observer.text("pg_blocking_pids($1)", pid) == "{}"; {
		require.Empty(s.t, result, "it did not wait")
		require.True(s.t, time.Now().Before(deadline), "it did not wait")
		time.Sleep(5 * time.Millisecond)
	}
	return result
}

func requireRefused(t *testing.T, err error, code, message string) (column string) {
	t.Helper()
	var pgErr *pgconn.PgError
	require.ErrorAs(t, err, &pgErr, message)
	require.Contains(t, pgErr.Message, message)
	require.Equal(t, code, pgErr.Code, message)
	return pgErr.ColumnName
}
