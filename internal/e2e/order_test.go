package e2e

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/audit"
)

func TestAnOpenTransactionDelaysNothingAndIsNotSkipped(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		const claimTimeout = 2 * time.Second
		r.start("RELAY_CLAIM_TIMEOUT="+claimTimeout.String(), "RELAY_POLL_INTERVAL=100ms").awaitReady()
		slow, undone := r.begin(), r.begin()
		r.insert(slow, spread(40, "slow", 40)...)
		r.insert(undone, spread(40, "undone", 40)...)

		// Traffic goes on over the gap, in every lane, until the timeouts have passed.
		for end := time.Now().Add(claimTimeout * 3 / 2); time.Now().Before(end); time.Sleep(300 * time.Millisecond) {
			r.commit(spread(100, "quick", 100)...)
			r.audit(0)
		}
		before := r.audit(0)
		require.Equal(t, before.Committed, before.Arrived)

		require.NoError(t, slow.end(t.Context(), audit.Committed))
		assert.Equal(t, before.Arrived+40, r.audit(0).Arrived)

		require.NoError(t, undone.end(t.Context(), audit.RolledBack))
		r.commit(spread(40, "undone", 40)...)
		assert.Equal(t, 40, r.audit(0).RolledBack)
	})
}

func TestOrderFollowsTheEntityLockNotTheStartOfTheTransaction(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		r.exec(`CREATE TABLE accounts AS SELECT 0 AS balance`)
		early := r.begin()
		_, err := early.Exec(t.Context(), `SELECT pg_current_xact_id()`)
		require.NoError(t, err)
		late := r.begin()

		var ids []string
		for _, w := range []*writer{late, early} {
			_, err := w.Exec(t.Context(), `UPDATE accounts SET balance = balance + 1`)
			require.NoError(t, err)
			ids = append(ids, r.insert(w, following(1, "K")...)...)
			// As a writer would that stamps rows with the start of its transaction.
			_, err = w.Exec(t.Context(), `UPDATE outbox.messages SET created_at = now() WHERE id = $1`, ids[len(ids)-1])
			require.NoError(t, err)
			require.NoError(t, w.end(t.Context(), audit.Committed))
		}
		require.True(t, value[bool](r, `SELECT age(second.xmin) > age(first.xmin) AND second.created_at < first.created_at
			FROM outbox.messages first, outbox.messages second WHERE first.id = $1 AND second.id = $2`, ids[0], ids[1]),
			"both time and transaction id must point the wrong way")

		r.start()
		r.audit(0)
		assert.Equal(t, ids[0], r.arrivals[0].ID)
	})
}

func TestADeadMessageHoldsItsKeyUntilRetriedOrDeleted(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		const followers = 5000
		heads := r.commit(row{topic: overlongName, key: "retried"}, row{topic: overlongName, key: "deleted"})
		r.commit(following(followers, "retried")...)
		r.commit(following(followers, "deleted")...)
		r.commit(spread(100, "other", 100)...)
		r.start()
		assert.Equal(t, 100, r.audit(2+2*followers).Arrived)
		assert.Equal(t, 2*followers, r.count(`status = 'held' AND attempts = 0`))

		r.exec(`UPDATE outbox.messages SET topic = $1, status = 'pending' WHERE id = $2`, r.topic, heads[0])
		r.exec(`DELETE FROM outbox.messages WHERE id = $1`, heads[1])
		r.removed[heads[1]] = "discarded"
		r.commit(row{key: "retried"}, row{key: "deleted"})
		r.audit(0)
	})
}
