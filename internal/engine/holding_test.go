package engine

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

func (r *rig) insertNumbered(key string, n int) {
	r.exec(`INSERT INTO outbox.messages (topic, key, payload) SELECT 't', $1, n::text FROM generate_series(1, $2::int) n`, key, n)
}

func (r *rig) requireNumbered(key string, n int) {
	r.t.Helper()
	next := 1
	for _, m := range r.sink.messages() {
		if m.Key == key && m.Topic == "t" {
			require.Equal(r.t, strconv.Itoa(next), string(m.Body))
			next++
		}
	}
	require.Equal(r.t, n+1, next)
}

// laneMate returns another key that shares the key's lane.
func (r *rig) laneMate(key string) string {
	return strconv.FormatInt(r.number(`SELECT min(n) FROM generate_series(1, 1000) n WHERE hashtext(n::text) & 31 = hashtext($1) & 31`, key), 10)
}

func TestADeadMessageHoldsOnlyItsKeyHoweverManyFollow(t *testing.T) {
	const followers = 100_000
	r := newRig(t)
	r.sink.failTopic("bad", sinks.Invalid)
	r.insert("bad", "K", "first")
	r.insertNumbered("K", followers)
	r.insert("t", r.laneMate("K"), "neighbour")
	r.start(Config{})
	r.start(Config{})

	r.awaitArrivals(1)
	r.awaitRows(followers, `status = 'held'`)
	assert.Equal(t, []string{"neighbour"}, r.sink.bodies())
	r.awaitRows(1, `status = 'dead' AND attempts = 1 AND last_error = 'no, thanks'`)

	r.exec(`DELETE FROM outbox.messages WHERE status = 'dead'`)
	r.awaitArrivals(followers + 1)
	r.requireNumbered("K", followers)
}

func TestADeadMessageResetByHandGoesBeforeThoseItHeld(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("bad", sinks.Invalid)
	r.insert("bad", "K", "first")
	r.insertNumbered("K", 50)
	relay := r.start(Config{})
	r.awaitRows(50, `status = 'held'`)
	r.awaitFloorsAbove(relay, 51)

	r.sink.setDecide(nil)
	r.exec(`UPDATE outbox.messages SET status = 'pending' WHERE status = 'dead'`)
	r.awaitArrivals(51)
	assert.Equal(t, "first", r.sink.bodies()[0])
	r.requireNumbered("K", 50)
}

func TestARefusedMessageIsRetriedUntilDead(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("bad", sinks.Refused)
	r.insert("bad", "K", "first")
	r.insertNumbered("K", 3)
	holding := r.start(Config{MaxAttempts: 3, RetryMin: 10 * time.Millisecond, PollInterval: never})
	r.awaitRows(1, `status = 'dead' AND attempts = 3`)
	r.awaitRows(3, `status = 'held' AND attempts = 0`)
	assert.Zero(t, r.sink.count())
	holding.stop()

	r.start(Config{SkipDead: true})
	r.awaitArrivals(3)
	r.requireNumbered("K", 3)
}

func TestSkipGoesOnPastADeadMessageWithinABatch(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("bad", sinks.Invalid)
	r.insert("bad", "K", "first")
	r.insertNumbered("K", 3)
	r.start(Config{SkipDead: true})
	r.awaitRows(3, `status = 'sent'`)
	r.requireNumbered("K", 3)
}

func TestPushbackCostsNoAttemptAndKeepsOrder(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("t", sinks.PushedBack)
	r.insertNumbered("K", 300)
	r.start(Config{MaxAttempts: 1, RetryMin: 5 * time.Millisecond, RetryMax: 20 * time.Millisecond})
	r.awaitRows(1, `status = 'retrying' AND attempts = 0 AND pushbacks > 3`)

	r.sink.setDecide(nil)
	r.awaitRows(300, `status = 'sent'`)
	r.requireNumbered("K", 300)
}

func TestGoodRowsFlowPastMoreBadOnesThanABatchHolds(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("bad", sinks.Refused)
	r.exec(`INSERT INTO outbox.messages (topic, key) SELECT 'bad', n::text FROM generate_series(1, 1000) n`)
	r.insertNumbered("K", 10)
	r.start(Config{BatchSize: 64, MaxAttempts: 1 << 30, RetryMin: time.Nanosecond, RetryMax: time.Nanosecond})
	r.awaitArrivals(10)
}

func TestAnyErrorTextIsStored(t *testing.T) {
	r := newRig(t)
	r.sink.setDecide(func(context.Context, sinks.Message) sinks.Result {
		return sinks.Result{Outcome: sinks.Invalid, Err: errors.New("zero \x00 bad \xff " + string(make([]byte, 1<<20)))}
	})
	r.insert("t", "k", "x")
	r.start(Config{})
	r.awaitRows(1, `status = 'dead' AND starts_with(last_error, 'zero \x00 bad ? ') AND length(last_error) < 10000`)
}

func TestRowsSpoiledByHandDoNotStallTheirLane(t *testing.T) {
	r := newRig(t)
	r.insert("t", "K", "headers")
	r.insert("t", r.laneMate("K"), "times")
	r.exec(`UPDATE outbox.messages SET headers = '[1]' WHERE payload = 'headers'`)
	r.exec(`UPDATE outbox.messages SET created_at = 'infinity', deliver_at = '-infinity' WHERE payload = 'times'`)
	r.start(Config{})
	r.awaitRows(1, `status = 'dead' AND last_error LIKE 'headers are not%'`)
	r.awaitRows(1, `status = 'sent'`)
}

func TestADeadMessageResetByHandGoesBeforeNewOnes(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("bad", sinks.Invalid)
	r.insert("bad", "K", "first")
	relay := r.start(Config{})
	r.awaitFloorsAbove(relay, 1)

	r.sink.setDecide(nil)
	r.exec(`UPDATE outbox.messages SET status = 'pending'; INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'K', 'second')`)
	r.awaitArrivals(2)
	assert.Equal(t, []string{"first", "second"}, r.sink.bodies())
}

func TestRetriesThatFillABatchsBytesLeaveRoomForOthers(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("full", sinks.PushedBack)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload) VALUES ('full', 'K', repeat('x', 2000))`)
	r.insertNumbered(r.laneMate("K"), 5)
	r.start(Config{BatchBytes: 1000, RetryMin: time.Nanosecond, RetryMax: time.Nanosecond})
	r.awaitArrivals(5)
}

func TestARowTooLargeForTheLinkStepsAside(t *testing.T) {
	r := newRig(t)
	r.sink.setDecide(func(ctx context.Context, m sinks.Message) sinks.Result {
		if len(m.Body) > 1000 {
			<-ctx.Done()
		}
		if ctx.Err() != nil {
			return sinks.Result{Err: ctx.Err()}
		}
		return sinks.Result{Outcome: sinks.Confirmed}
	})
	r.exec(`INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'K', repeat('x', 2 << 20))`)
	r.insertNumbered(r.laneMate("K"), 5)
	r.start(Config{ClaimTimeout: 2 * time.Second, RetryMin: time.Hour})
	r.awaitArrivals(5)
	r.awaitRows(1, `status = 'retrying' AND attempts = 0 AND last_error LIKE 'its 2097152 bytes%RELAY_CLAIM_TIMEOUT%'`)
}

func TestARowLockedBySomeoneElseStopsOnlyItsLane(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic) SELECT 't' FROM generate_series(1, 32)`)
	operator := r.begin(`SELECT FROM outbox.messages WHERE seq = 1 FOR UPDATE`)
	r.start(Config{ClaimTimeout: time.Hour})
	r.awaitRows(31, `status = 'sent'`)
	require.NoError(t, operator.Rollback(t.Context()))
	r.awaitRows(32, `status = 'sent'`)
	assert.Equal(t, 32, r.sink.count())
}
