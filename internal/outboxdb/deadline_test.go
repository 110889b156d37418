package outboxdb

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestADeadlineOfOurOwnSparesTheOtherConnections(t *testing.T) {
	t.Parallel()
	db := renamedOutbox(t)
	conn, release, err := db.acquire(t.Context())
	require.NoError(t, err)
	require.NoError(t, db.transact(t.Context(), func(*pgx.Batch) {}))
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	err = db.atOnce(ctx, readCommitted, time.Minute, func(b *pgx.Batch) { b.Queue(`SELECT pg_sleep(30)`) })
	require.ErrorIs(t, err, context.DeadlineExceeded)

	release() // a reset pool would close it, and the next to acquire would get a new one
	again, release, err := db.acquire(t.Context())
	require.NoError(t, err)
	defer release()
	assert.True(t, conn == again)
}
