package consumers

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const retryParked = `UPDATE inbox.parked SET run_after = now(), attempts = 0 WHERE run_after IS NULL`

func TestOneEffectWhereverTheConsumerDies(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		r := newRig(t, s)
		s.publish(keyed("a1", "a2", "a3", "a4")...)
		r.awaitDeath(r.start(script{"a1": dieAfterClaim}))
		require.Empty(t, r.effects())
		r.awaitDeath(r.start(script{"a2": dieAfterEffect}))
		require.Equal(t, []string{"a1"}, r.effects())
		r.awaitDeath(r.start(script{"a3": dieBeforeAck}))
		require.Equal(t, []string{"a1", "a2", "a3"}, r.effects())

		last := r.start(script{"a4": failOnce})
		r.awaitCount("effects", 4)
		r.finish()
		assert.Contains(t, last.Log(), "not this time")
		assert.Equal(t, []string{"a1", "a2", "a3", "a4"}, r.effects())
		assert.Zero(t, r.count("effects WHERE NOT redelivered"))
		assert.Zero(t, r.count("inbox.parked"))
	})
}

func TestNoSecondEffectAfterBeingDownPastTheWindow(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		r := newRig(t, s)
		m := keyed("a1")[0]
		m.Headers = map[string]string{"outbox-created-at": time.Now().UTC().Format(time.RFC3339Nano)}
		s.publish(m)
		r.awaitDeath(r.start(script{"a1": dieBeforeAck}))

		r.exec(`UPDATE inbox.settings SET retention = '1 ms'`)
		await(t, "the claim to expire", func() bool { return column[int](r, `SELECT inbox.expire()`)[0] == 1 })
		r.exec(`UPDATE inbox.settings SET retention = DEFAULT`)
		r.start(nil)
		r.awaitCount("inbox.parked WHERE reason = 'too_old'", 1)
		r.finish()
		assert.Equal(t, []string{"a1"}, r.effects())
	})
}

func TestFailingMessagesAreParkedBeforeTheAck(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		r := newRig(t, s)
		s.publish(keyed("a1", "b1", "a2", "c1")...)
		faults := script{"a1": failAlways, "b1": panicAlways}

		r.exec(`ALTER TABLE inbox.parked ADD CONSTRAINT closed CHECK (false)`)
		p := r.start(faults)
		r.awaitLog(p, "waiting for the database")
		r.awaitCount("effects", 1)
		r.stop(p)
		await(t, "the unparked messages to stay", func() bool { n, exact := s.backlog(); return exact && n >= 3 })

		r.exec(`ALTER TABLE inbox.parked DROP CONSTRAINT closed`)
		r.start(faults)
		r.awaitCount("inbox.parked", 3)
		r.finish()
		assert.Equal(t, []string{"c1"}, r.effects())
		assert.Equal(t, []string{"failed, body of a1, declined: xxxxxxxxx", "waiting, body of a2, an earlier message ", "failed, body of b1, panic: out of range"},
			column[string](r, `SELECT concat_ws(', ', reason, encode(body, 'escape'), left(error, 19)) FROM inbox.parked ORDER BY message_id`))

		r.exec(retryParked)
		r.start(nil)
		r.awaitCount("effects", 4)
		assert.Equal(t, []string{"a1", "a2", "b1", "c1"}, column[string](r, `SELECT id FROM effects ORDER BY key, seq`))
		assert.Zero(t, r.count("inbox.parked"))
	})
}

func TestMessageThatKillsTheProcessIsParked(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		const before = 70 // rounds, which take it past Kafka's first window
		r := newRig(t, s)
		s.publish(append(rounds(0, before), keyed("x1", "y1", "z1")...)...)
		deaths := 0
		for ; ; deaths++ {
			require.Less(t, deaths, 7)
			p := r.start(script{"x1": dieAfterEffect})
			await(t, "a death or a parking", func() bool { return exited(p) || r.count("inbox.parked") > 0 })
			if !exited(p) {
				break
			}
		}
		others := before*len(keys) + 2
		r.awaitCount("effects", others)
		r.finish()
		assert.GreaterOrEqual(t, deaths, 3)
		assert.Equal(t, []string{"x1 crashed"}, column[string](r, `SELECT message_id || ' ' || reason FROM inbox.parked`))

		r.exec(retryParked)
		r.start(nil)
		r.awaitCount("effects WHERE id = 'x1'", 1)
		assert.Len(t, r.effects(), others+1)
	})
}

func TestStopFinishesWhatHasBegunAndNoMore(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		r := newRig(t, s)
		s.publish(keyed("a1", "b1", "a2")...)
		p := r.start(script{"a1": awaitStop})
		r.awaitLog(p, string(awaitStop))
		r.awaitCount("effects", 1)
		r.stop(p)
		assert.ElementsMatch(t, []string{"a1", "b1"}, r.effects())
		awaitBacklog(t, s, 1)
	})
}

func TestConsumeFailsWithItsProcessor(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		s.publish(keyed("a1")...)
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		broken := errors.New("broken")
		require.ErrorIs(t, s.spec().consume(ctx, processor(func(context.Context, inbox.Message) error { return broken })), broken)

		r := newRig(t, s)
		r.spec.Database = testenv.SharedPostgres(t).NewDatabase(t)
		require.ErrorContains(t, r.start(nil).Wait(ctx), "relay migrate")
		awaitBacklog(t, s, 1)
	})
}
