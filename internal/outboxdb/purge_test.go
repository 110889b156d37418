package outboxdb

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestErasedRowsStayForAWeekAndAreNotReadByEachPurge(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	pool := must(pgxpool.New(ctx, testenv.SharedPostgres(t).NewOutbox(t)))(t)
	t.Cleanup(pool.Close)
	add := func(rows int, final string, erased any) {
		must(pool.Exec(ctx, `INSERT INTO outbox.messages (topic, status, sent_at, erased_at)
			SELECT 't', 'sent', now() - $2::text::interval + n * interval '1s', now() - $3::text::interval FROM generate_series(1, $1::int) n`, rows, final, erased))(t)
	}
	q := New(pool, DefaultSchema).Queue("default")
	add(100, "30 days", "6 days")
	for _, age := range []time.Duration{0, 3 * time.Second, time.Hour, 7 * 24 * time.Hour} {
		add(1, "30 days", "8 days")
		assert.Equal(t, 1, must(q.Purge(ctx, &PurgeCursor{}, age, 10))(t), age)
	}

	var cursor PurgeCursor
	run := func() int {
		defer cursor.Rewind()
		return must(q.Purge(ctx, &cursor, time.Hour, 10))(t)
	}
	add(10, "2 days", nil)
	require.Equal(t, 10, run())
	add(1, "30 days", nil)
	add(2, "2 days", nil)
	assert.Equal(t, 2, run(), "it starts near the last erased row")
	assert.Zero(t, run())
	cursor.startUntil = time.Time{}
	cursor.Rewind()
	assert.Equal(t, 1, run())
}
