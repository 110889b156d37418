// Package schematest makes outboxes in named schemas. It stands apart from
// testenv, which the tests of the migrator import.
package schematest

import (
	"context"
	"log/slog"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// Odd is a name with all that could break out of SQL. It can stand in RELAY_SCHEMA.
const Odd = `Shop's "é" $$ $body$ \ %s @key ?:a {{ outbox.x`

// Add migrates the schemas in the database at url, as `relay migrate` would, and returns url.
func Add(t testing.TB, url string, schemas ...string) string {
	t.Helper()
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, url)
	require.NoError(t, err)
	defer func() { _ = conn.Close(ctx) }()
	for _, schema := range schemas {
		_, err := migrate.Apply(ctx, conn, schema, slog.New(slog.DiscardHandler))
		require.NoError(t, err, schema)
	}
	return url
}
