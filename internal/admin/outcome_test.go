package admin

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAPlanLeavesAloneWhatSomeoneHasActedOnSince(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, status) SELECT unnest('{untouched,retried,died again,by hand}'::text[]), 'dead'`)
	discard := r.plan(Discard, Filter{Statuses: []string{"dead", "retrying"}})
	r.do(Retry, Filter{Topic: "retried"})
	r.do(Retry, Filter{Topic: "died again"})
	r.exec(`UPDATE outbox.messages SET status = 'dead' WHERE topic = 'died again'`)
	r.exec(`UPDATE outbox.messages SET status = 'pending' WHERE topic = 'by hand'`)

	result, err := r.Apply(t.Context(), discard, ann, Options{})
	require.NoError(t, err)
	assert.Equal(t, []int64{1, 3}, []int64{result.Changed, result.Skipped})
	r.awaitRows(1, `status = 'discarded' AND topic = 'untouched'`)
	require.Len(t, result.Left, 3)
	assert.Regexp(t, `^Left alone: 1 message, now dead, after a retry at \S+ by `+ann.Name, Tell(Discard, result.Left[0]))
	assert.Equal(t, "Left alone: 1 message, now retrying.", Tell(Discard, result.Left[2]))
}

func TestPausesAtOnceGoOnRecordOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	tx, err := r.db.Begin(t.Context())
	require.NoError(t, err)
	_, err = tx.Exec(t.Context(), `INSERT INTO outbox.pauses (destination) VALUES ('default')`)
	require.NoError(t, err)
	var pausing sync.WaitGroup
	for range 2 {
		pausing.Go(func() {
			_, err := r.Pause(t.Context(), "default", ann)
			assert.NoError(t, err)
		})
	}
	r.await(2, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
	require.NoError(t, tx.Rollback(t.Context()))
	pausing.Wait()
	assert.EqualValues(t, 1, r.number(`SELECT count(*) FROM outbox.actions`))
}
