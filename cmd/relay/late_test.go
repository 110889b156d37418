package main

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestADiscardThatComesTooLateSaysSo(t *testing.T) {
	t.Parallel()
	database := testenv.SharedPostgres(t).NewOutbox(t)
	id := mustQuery(t, database, `INSERT INTO outbox.messages (topic) VALUES ('t') RETURNING id`)
	mustQuery(t, database, `INSERT INTO outbox.lanes (destination, lane) SELECT 'default', generate_series(0, 31)`)
	claim, err := pgx.Connect(t.Context(), database)
	require.NoError(t, err)
	defer func() { _ = claim.Close(t.Context()) }()
	_, err = claim.Exec(t.Context(), `BEGIN; SELECT FROM outbox.lanes FOR UPDATE; UPDATE outbox.messages SET status = 'sent', sent_at = now()`)
	require.NoError(t, err)

	discard := start(t, "discard --reason obsolete "+id, "RELAY_DATABASE_URL="+database)
	eventually(t, "true", func() string {
		return mustQuery(t, database, `SELECT (count(*) = 1)::text FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
	})
	_, err = claim.Exec(t.Context(), `COMMIT`)
	require.NoError(t, err)
	assert.Contains(t, discard.exits(exitNotFound).stdout.String(), "Too late for 1 message: sent before the discard.")
}
