package engine

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestARowKeepsItsLastTenFailures(t *testing.T) {
	r := newRig(t)
	tries := 0
	r.sink.setDecide(func(context.Context, sinks.Message) sinks.Result {
		tries++
		return sinks.Result{Outcome: sinks.Refused, Err: errors.New(string(rune('a' + tries - 1)))}
	})
	r.insert("t", "k", "one")
	r.start(Config{MaxAttempts: 12, RetryMin: time.Millisecond, RetryMax: time.Millisecond})
	r.awaitRows(1, `status = 'dead'`)
	var story string
	require.NoError(t, r.db.QueryRow(t.Context(), `
		SELECT string_agg(f->>'error', '' ORDER BY (f->>'at')::timestamptz)
		FROM outbox.messages, jsonb_array_elements(failures) f WHERE f->>'outcome' = 'refused'`).Scan(&story))
	assert.Equal(t, "cdefghijkl", story)
}

func TestAPausedDestinationSendsNothingAndStaysReady(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.pauses (destination) VALUES ('default')`)
	r.insert("t", "k", "one")
	relay := r.start(Config{})
	r.await("the relay to be paused and ready", func() bool {
		return relay.State().Paused && relay.Ready() == nil
	})
	r.awaitFloorsAbove(relay, 0)
	r.awaitRounds(3, &r.sink.polls)
	assert.Zero(t, relay.rounds.claims.Load())
	assert.Zero(t, r.sink.count())

	r.exec(`DELETE FROM outbox.pauses`)
	r.awaitArrivals(1)
	assert.False(t, relay.State().Paused)
}

func TestAReplayedRowSaysSoAndDoesNotLookLate(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, created_at, replays, next_attempt_at) VALUES ('t', now() - interval '2 days', 2, now())`)
	r.sink.setDown(errors.New("down"))
	relay := r.start(Config{})
	backlog, err := relay.db.Backlog(t.Context(), outboxdb.ZeroFloors())
	require.NoError(t, err)
	assert.EqualValues(t, 1, backlog.Rows["pending"])
	assert.Less(t, backlog.OldestPending, time.Hour)

	r.sink.setDown(nil)
	r.awaitArrivals(1)
	assert.Equal(t, "2", header(r.sink.messages()[0], sinks.HeaderReplay))
}

func TestConnectionsNameTheirDestination(t *testing.T) {
	r := newRig(t)
	const destination = "zürich payments, with a name too long for the server to keep"
	r.start(Config{Destination: destination})
	r.await("a named connection", func() bool {
		return r.number(`SELECT count(*) FROM pg_stat_activity WHERE starts_with(application_name, $1)
			AND substr(application_name, length($1) + 1) ~ '^[0-9a-f]{8}$'`, outboxdb.ApplicationName(outboxdb.DefaultSchema, destination)) > 0
	})
}

func TestAtMostOnceMarksFirstAndNeverResends(t *testing.T) {
	r := newRig(t)
	outcomes := map[string]sinks.Outcome{"refused": sinks.Refused, "lost": sinks.Unknown, "full": sinks.PushedBack, "good": sinks.Confirmed}
	tries := make(chan string, 100)
	r.sink.setDecide(func(ctx context.Context, m sinks.Message) sinks.Result {
		var status string
		assert.NoError(t, r.db.QueryRow(ctx, `SELECT status FROM outbox.messages WHERE id = $1`, m.ID).Scan(&status))
		assert.Equal(t, "unconfirmed", status)
		assert.True(t, m.AtMostOnce)
		tries <- m.Topic
		return sinks.Result{Outcome: outcomes[m.Topic], Err: errors.New("it was " + m.Topic)}
	})
	topics := []string{"refused", "lost", "full", "good"}
	r.exec(`INSERT INTO outbox.messages (destination, key, topic) SELECT 'telemetry', 'k', unnest($1::text[])`, topics)
	relay := r.start(Config{Destination: "telemetry", AtMostOnce: true})
	r.awaitRows(1, `status = 'sent'`)
	r.awaitRows(3, `status = 'unconfirmed' AND last_error = 'it was ' || topic AND closed_at IS NOT NULL`)
	relay.stop()
	require.Len(t, tries, len(topics))
	for _, topic := range topics {
		assert.Equal(t, topic, <-tries)
	}
}

func TestAtMostOnceIsRefusedForTheDefaultDestination(t *testing.T) {
	_, err := New(Config{DatabaseURL: "postgres://localhost", Sink: &memorySink{}, AtMostOnce: true})
	assert.ErrorContains(t, err, "can lose messages")
}

func TestPaceKeepsToTheRateAfterALongRest(t *testing.T) {
	for _, rate := range []int{1, 7, 1000, 50_000} {
		synctest.Test(t, func(t *testing.T) {
			p, sent := pace{perSecond: rate}, 0
			p.reserve(1)
			time.Sleep(time.Hour)
			for end := time.Now().Add(10 * time.Second); time.Now().Before(end); time.Sleep(p.wait()) {
				batch := p.rows(1000)
				used := (batch + 2) / 3
				p.reserve(batch)
				p.reserve(used - batch)
				sent += used
			}
			assert.InDelta(t, 10*rate, sent, float64(rate)*0.3+1, "rate %d", rate)
		})
	}
}

func TestOnlyOneRowLargerThanABatchIsInMemory(t *testing.T) {
	r := newRig(t)
	var large atomic.Int32
	r.sink.setDecide(func(_ context.Context, m sinks.Message) sinks.Result {
		if len(m.Body) > 1024 {
			assert.EqualValues(t, 1, large.Add(1))
			time.Sleep(20 * time.Millisecond)
			large.Add(-1)
		}
		return sinks.Result{Outcome: sinks.Confirmed}
	})
	r.exec(`INSERT INTO outbox.messages (topic, key, payload) SELECT 't', n::text, repeat('x', 2000 * (n % 2) + 1) FROM generate_series(1, 60) n`)
	r.start(Config{BatchBytes: 1024})
	r.awaitArrivals(60)
	assert.Len(t, strings.Join(r.sink.bodies(), ""), 30*2000+60)
}

func TestAReplayIsPublishedAfterAFailedMark(t *testing.T) {
	r := newRig(t)
	r.exec(`
		CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''disk full''; END';
		CREATE TRIGGER fail BEFORE UPDATE ON outbox.messages FOR EACH ROW WHEN (NEW.replays = 0 AND NEW.last_error IS NULL) EXECUTE FUNCTION fail()`)
	r.insert("t", "k", "one")
	r.awaitUnready(r.start(Config{}), "disk full")
	r.exec(`UPDATE outbox.messages SET status = 'sent', sent_at = now(), last_error = 'as another relay would'`)
	r.exec(`UPDATE outbox.messages SET status = 'pending', sent_at = NULL, replays = 1`)
	r.awaitRows(1, `status = 'sent'`)
	assert.Equal(t, 2, r.sink.count())
}

func TestAtMostOnceLeavesOnlyALockedRowsLaneWaiting(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (destination, topic, key) SELECT 'telemetry', 't', n::text FROM generate_series(1, 200) n`)
	r.begin(`SELECT FROM outbox.messages WHERE key = '1' FOR UPDATE`)
	r.start(Config{Destination: "telemetry", AtMostOnce: true})
	r.awaitRows(0, `status <> 'sent' AND lane <> (SELECT lane FROM outbox.messages WHERE key = '1')`)
}

func TestRowsRetriedByAnOperatorLeaveLiveRowsTheirTurn(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload, status) SELECT 't', 'k', 'retried', 'retrying' FROM generate_series(1, 50)`)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload)
		SELECT 't', n::text, 'live' FROM generate_series(1, 1000) n WHERE hashtext(n::text) & 31 = hashtext('k') & 31 LIMIT 1`)
	r.start(Config{BatchSize: 1})
	r.awaitArrivals(51)
	assert.Contains(t, r.sink.bodies()[:3], "live")
}

// slowLane is a database that cannot read lane 0 within a claim's time.
type slowLane struct{ database }

func (s slowLane) Claim(ctx context.Context, r outboxdb.Request) (*outboxdb.Claim, error) {
	if slices.ContainsFunc(r.Floors, func(f outboxdb.Floor) bool { return f.Lane == 0 }) {
		<-ctx.Done()
	}
	return s.database.Claim(ctx, r)
}

func TestALaneThatCannotBeReadInTimeStopsNoOther(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic) SELECT 't' FROM generate_series(1, 64)`)
	r.wrap = func(db database) database { return slowLane{db} }
	r.start(Config{ClaimTimeout: time.Second})
	r.awaitRows(62, `status = 'sent'`)
}
