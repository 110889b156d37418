package e2e

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestAnOpenTransactionDelaysNothingAndIsNotSkipped(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		const claimTimeout = 2 * time.Second
		r.Start("RELAY_CLAIM_TIMEOUT="+claimTimeout.String(), "RELAY_POLL_INTERVAL=100ms").AwaitReady()
		slow, undone := r.Begin(), r.Begin()
		r.Insert(slow, rig.Spread(40, "slow", 40)...)
		r.Insert(undone, rig.Spread(40, "undone", 40)...)

		// Traffic goes on over the gap, in every lane, until the timeouts have passed.
		for end := time.Now().Add(claimTimeout * 3 / 2); time.Now().Before(end); time.Sleep(300 * time.Millisecond) {
			r.Commit(rig.Spread(100, "quick", 100)...)
			r.Audit(0)
		}
		before := r.Audit(0)
		require.Equal(t, before.Committed, before.Arrived)

		require.NoError(t, slow.End(t.Context(), audit.Committed))
		assert.Equal(t, before.Arrived+40, r.Audit(0).Arrived)

		require.NoError(t, undone.End(t.Context(), audit.RolledBack))
		r.Commit(rig.Spread(40, "undone", 40)...)
		assert.Equal(t, 40, r.Audit(0).RolledBack)
	})
}

func TestOrderFollowsTheEntityLockNotTheStartOfTheTransaction(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		r.Exec(`CREATE TABLE accounts AS SELECT 0 AS balance`)
		early := r.Begin()
		_, err := early.Exec(t.Context(), `SELECT pg_current_xact_id()`)
		require.NoError(t, err)
		late := r.Begin()

		var ids []string
		for _, w := range []*rig.Writer{late, early} {
			_, err := w.Exec(t.Context(), `UPDATE accounts SET balance = balance + 1`)
			require.NoError(t, err)
			ids = append(ids, r.Insert(w, rig.Following(1, "K")...)...)
			// As a writer would that stamps rows with the start of its transaction.
			_, err = w.Exec(t.Context(), `UPDATE outbox.messages SET created_at = now() WHERE id = $1`, ids[len(ids)-1])
			require.NoError(t, err)
			require.NoError(t, w.End(t.Context(), audit.Committed))
		}
		require.True(t, rig.Value[bool](r, `SELECT age(second.xmin) > age(first.xmin) AND second.created_at < first.created_at
			FROM outbox.messages first, outbox.messages second WHERE first.id = $1 AND second.id = $2`, ids[0], ids[1]),
			"both time and transaction id must point the wrong way")

		r.Start()
		r.Audit(0)
		assert.Equal(t, ids[0], r.Arrivals[0].ID)
	})
}

func TestADeadMessageHoldsItsKeyUntilRetriedOrDeleted(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		const followers = 5000
		heads := r.Commit(rig.Row{Topic: overlongName, Key: "retried"}, rig.Row{Topic: overlongName, Key: "deleted"})
		r.Commit(rig.Following(followers, "retried")...)
		r.Commit(rig.Following(followers, "deleted")...)
		r.Commit(rig.Spread(100, "other", 100)...)
		r.Start()
		assert.Equal(t, 100, r.Audit(2+2*followers).Arrived)
		assert.Equal(t, 2*followers, r.Count(`status = 'held' AND attempts = 0`))

		r.Exec(`UPDATE outbox.messages SET topic = $1, status = 'pending' WHERE id = $2`, r.Topic, heads[0])
		r.Exec(`DELETE FROM outbox.messages WHERE id = $1`, heads[1])
		r.Removed[heads[1]] = "discarded"
		r.Commit(rig.Row{Key: "retried"}, rig.Row{Key: "deleted"})
		r.Audit(0)
	})
}
