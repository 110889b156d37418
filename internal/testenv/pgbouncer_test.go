package testenv

import (
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
)

func TestPgBouncerSharesABackendBetweenTransactions(t *testing.T) {
	t.Parallel()
	postgres := SharedPostgres(t)
	pooled := NewPgBouncer(t, postgres, "default_pool_size = 1").Through(postgres.NewDatabase(t))
	var backends [2]string
	for i := range backends {
		conn, err := pgconn.Connect(t.Context(), pooled)
		require.NoError(t, err)
		defer conn.Close(t.Context())
		results, err := conn.Exec(t.Context(), "SELECT pg_backend_pid()").ReadAll()
		require.NoError(t, err)
		backends[i] = string(results[0].Rows[0][0])
	}
	require.Equal(t, backends[0], backends[1])
}
