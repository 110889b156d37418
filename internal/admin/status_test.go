package admin

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (r *rig) status() Status {
	overview, err := r.Status(r.t.Context(), "default")
	require.NoError(r.t, err)
	return overview.Destinations[0]
}

func TestStatusSaysWhichFiguresAreNotExact(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, key, status)
		SELECT 't', 'K', status FROM (VALUES ('pending', 2000), ('held', 10001), ('dead', 3), ('sent', 12000)) v (status, n), generate_series(1, n)`)
	r.exec(`ANALYZE outbox.messages`)
	s := r.status()
	assert.Equal(t, "~2,000", s.Counts["pending"].String())
	assert.Equal(t, "10,000+", s.Counts["held"].String())
	assert.Equal(t, "3", s.Counts["dead"].String())
	assert.Equal(t, "10,000+", s.Counts["sent"].String())
	assert.Equal(t, "1", s.BlockedKeys.String())
	assert.True(t, s.RatesEstimated)
}

func TestRatesAndTheTimeToDrain(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	// The times lie ahead, so that they are within the last minute however slow the test is.
	r.exec(`INSERT INTO outbox.messages (topic, status, created_at, sent_at)
		SELECT 't', status, now() + created::interval, now() + sent::interval FROM (VALUES
			('sent', '-2h', '-1h', 500), ('sent', '-2h', '1h', 540), ('sent', '1h', '1h', 60),
			('pending', '-2h', NULL, 240), ('pending', '1h', NULL, 180)
		) v (status, created, sent, n), generate_series(1, n)`)
	s := r.status()
	assert.InDelta(t, 10, s.OutPerSecond, 0.001)
	assert.InDelta(t, 4, s.InPerSecond, 0.001)
	assert.InDelta(t, 420/6, *s.DrainSeconds, 0.001)
	assert.InDelta(t, 7200, s.OldestSeconds, 600)
	assert.False(t, s.RatesEstimated)

	r.exec(`DELETE FROM outbox.messages WHERE status = 'pending' AND seq <= (SELECT max(seq) - 9 FROM outbox.messages)`)
	assert.Zero(t, *r.status().DrainSeconds, "nine fresh rows are no backlog at ten a second")
}

func TestOddRowsBreakNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill(100)
	r.exec(`UPDATE outbox.messages SET failures = '{"by": "hand"}', action_ids = '{NULL,7}', payload = '',
		created_at = ('{infinity,-infinity,20000-01-01}'::timestamptz[])[seq % 3 + 1], deliver_at = 'infinity', expires_at = '-infinity'`)
	for name, read := range r.reads() {
		assert.NoError(t, read(), name)
	}
	page, err := r.List(t.Context(), Filter{}, "", 1)
	require.NoError(t, err)
	traces, err := r.Trace(t.Context(), page.Messages[0].ID, "")
	require.NoError(t, err)
	assert.Equal(t, []byte{}, traces[0].Body, "empty is not a tombstone")
	_, err = json.Marshal([]any{traces, r.status(), r.plan(Discard, Filter{})})
	assert.NoError(t, err)
}
