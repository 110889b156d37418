package admin

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestRepairsKeepOrderBesideRelaysAndAWriter(t *testing.T) {
	for verb, first := range map[Verb]int{Retry: 1, Discard: 51} {
		t.Run(string(verb), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.setDecide(refuseBad)
			r.serve()
			r.serve()
			r.write(1, 1000, `n % 50`, `CASE WHEN n <= 50 THEN 'bad' ELSE 't' END`)
			r.awaitRows(950, `status = 'held'`)
			r.setDecide(nil)

			var writer sync.WaitGroup
			writer.Go(func() {
				for n := 1000; n < 2000; n += 20 {
					r.write(n+1, n+20, `n % 50`, `'t'`)
				}
			})
			assert.Equal(t, Result{Changed: 50}, r.do(verb, Filter{}))
			writer.Wait()
			r.awaitRows(int64(2001-first), `status = 'sent'`)
			assert.Equal(t, byKey(first, 2000, 50), r.takeArrivals())
			assert.EqualValues(t, 50, r.number(`SELECT sum(messages) FROM outbox.actions`))
		})
	}
}

func TestDiscardOverSeveralChunksLetsNoneOfThemOut(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.setDecide(refuseBad)
	r.serve()
	r.write(1, 2503, `'K'`, `CASE WHEN n = 1 THEN 'bad' WHEN n <= 2500 THEN 'unwanted' ELSE 't' END`)
	r.awaitRows(2502, `status = 'held'`)
	until := time.Time{}
	require.NoError(t, r.db.QueryRow(t.Context(), `SELECT created_at FROM outbox.messages WHERE seq = 2501`).Scan(&until))
	r.exec(`UPDATE outbox.messages SET created_at = created_at - interval '1s' WHERE seq <= 2500`)

	// After each chunk the relay gets the time to send whatever has been freed.
	plan := r.plan(Discard, Filter{Statuses: []string{"dead", "held"}, Until: until})
	result, err := r.Apply(t.Context(), plan, ann, Options{Progress: func(Result) { r.awaitRows(0, `status = 'pending'`) }})
	require.NoError(t, err)
	assert.Equal(t, Result{Changed: 2500}, result)
	r.awaitRows(3, `status = 'sent'`)
	assert.Equal(t, map[string][]int{"K": {2501, 2502, 2503}}, r.takeArrivals())
}

// inFlight has a relay stop in the middle of publishing one message, runs act,
// and lets the relay go on once act is waiting for its lock.
func (r *rig) inFlight(act func()) {
	entered, release := make(chan struct{}), make(chan struct{})
	r.setDecide(func(sinks.Message) error { close(entered); <-release; return nil })
	r.serve()
	r.write(1, 1, `'K'`, `'t'`)
	<-entered
	r.setDecide(nil)
	var acting sync.WaitGroup
	acting.Go(act)
	defer acting.Wait()
	defer close(release)
	r.await(1, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'`)
}

func TestDiscardDoesNotCallASentMessageDiscarded(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.inFlight(func() {
		if result := r.do(Discard, Filter{Statuses: []string{"pending"}}); assert.Len(t, result.Left, 1) {
			assert.Zero(t, result.Changed)
			assert.Equal(t, "Too late for 1 message: sent before the discard.", Tell(Discard, result.Left[0]))
		}
	})
	r.awaitRows(1, `status = 'sent' AND action_ids IS NULL`)
}

func TestPauseWaitsForTheBatchInFlight(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.inFlight(func() {
		_, err := r.Pause(t.Context(), "default", ann)
		assert.NoError(t, err)
		assert.EqualValues(t, 1, r.number(`SELECT count(*) FROM outbox.messages WHERE status = 'sent'`))
	})
	r.write(2, 3, `'K'`, `'t'`)
	// A paused relay sleeps through writes. A new one polls as it starts, and again once it listens.
	polls := r.polls.Load()
	r.serve()
	require.Eventually(t, func() bool { return r.polls.Load() >= polls+2 }, 90*time.Second, 10*time.Millisecond)
	assert.Equal(t, map[string][]int{"K": {1}}, r.takeArrivals())

	_, err := r.Resume(t.Context(), "default", ann)
	require.NoError(t, err)
	r.awaitRows(3, `status = 'sent'`)
	r.awaitRows(2, `sent_at > (SELECT at FROM outbox.actions WHERE action = 'resume')`)
}

func TestApplyChangesOnlyWhatWasPreviewedAndStillQualifies(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	const dead = `INSERT INTO outbox.messages (topic, status, last_error) VALUES `
	r.exec(dead + `('stays', 'dead', '17825792 bytes'), ('expires', 'dead', '20000000 bytes'), ('reused', 'dead', '30000 bytes'), ('other', 'dead', '312 NO_ROUTE')`)
	page, err := r.Groups(t.Context(), Filter{}, false, 0, 0)
	require.NoError(t, err)
	groups := page.Groups
	require.Len(t, groups, 2)
	assert.Equal(t, []string{"N bytes", "312 NO_ROUTE"}, []string{groups[0].Reason, groups[1].Reason})

	plan := r.plan(Retry, Filter{Reason: &groups[0].Reason})
	r.exec(dead + `('later', 'dead', '40000 bytes')`)
	r.exec(`UPDATE outbox.messages SET expires_at = now() WHERE topic = 'expires'`)
	r.exec(`UPDATE outbox.messages SET seq = DEFAULT WHERE topic = 'reused'`)
	result, err := r.Apply(t.Context(), plan, ann, Options{})
	require.NoError(t, err)
	assert.Equal(t, []int64{1, 2}, []int64{result.Changed, result.Skipped})
	r.awaitRows(1, `(status = 'retrying' OR action_ids IS NOT NULL)`)
	r.awaitRows(1, `status = 'retrying' AND topic = 'stays'`)
}

func TestReplayKeepsOrderAndGoesOnAfterAnInterrupt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.serve()
	r.write(1, 1500, `n % 30`, `'t'`)
	r.awaitRows(1500, `status = 'sent'`)
	r.takeArrivals()

	ctx, interrupt := context.WithCancel(t.Context())
	plan, started := r.plan(Replay, Filter{Topic: "t"}), time.Now()
	result, err := r.Apply(ctx, plan, ann, Options{Rate: 400, Progress: func(so Result) {
		assert.LessOrEqual(t, float64(so.Changed), 200+400*time.Since(started).Seconds(), "the rate is a ceiling")
		if so.Changed > 450 {
			interrupt()
		}
	}})
	require.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, 1500-result.Changed, r.do(Replay, Filter{Topic: "t", Until: plan.At}).Changed)
	r.awaitRows(1500, `status = 'sent' AND replays = 1 AND first_sent_at < sent_at`)
	assert.Equal(t, byKey(1, 1500, 30), r.takeArrivals())
}

func TestReplayStopsWhenAChunkDoesNotLeave(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, status, sent_at) SELECT 't', 'sent', now() FROM generate_series(1, 30)`)
	r.patience = time.Millisecond
	result, err := r.Apply(t.Context(), r.plan(Replay, Filter{}), ann, Options{Rate: 20})
	assert.ErrorContains(t, err, "10 replayed messages did not leave")
	assert.Equal(t, Result{Changed: 10}, result)

	r.patience = time.Minute
	r.setDecide(func(sinks.Message) error { return errors.New("the topic is gone") })
	r.serve()
	_, err = r.Apply(t.Context(), r.plan(Replay, Filter{}), ann, Options{Rate: 20})
	assert.ErrorContains(t, err, "the broker refused")
	r.awaitRows(10, `status = 'sent'`)
}

func TestDiscardingAReplayLeavesASentMessage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.write(1, 1, `'k'`, `'t'`)
	r.awaitRows(1, `status = 'sent'`)
	const sentAt = `SELECT (date_part('epoch', sent_at) * 1e6)::bigint FROM outbox.messages WHERE payload = '1'`
	firstConfirm := r.number(sentAt)

	r.setDecide(func(sinks.Message) error { return errors.New("the topic is gone") })
	plan := r.plan(Replay, Filter{})
	_, err := r.Apply(t.Context(), plan, ann, Options{Rate: 20})
	require.ErrorContains(t, err, "the broker refused")
	r.setDecide(nil)
	r.write(2, 2, `'k'`, `'t'`)
	r.awaitRows(1, `status = 'held'`)

	assert.Equal(t, Result{Changed: 1}, r.do(Discard, Filter{}))
	r.awaitRows(0, `status NOT IN ('sent', 'discarded')`)
	require.EqualValues(t, 2, r.number(`SELECT count(*) FROM outbox.messages WHERE status = 'sent' AND closed_at IS NULL`))
	assert.Equal(t, firstConfirm, r.number(sentAt))

	traces, err := r.Trace(t.Context(), plan.targets["default"][0].ID.String(), "")
	require.NoError(t, err)
	var steps []string
	for _, event := range traces[0].Timeline {
		steps = append(steps, event.Step)
	}
	assert.Equal(t, []string{"written", "confirmed", "replay", "failed", "discard", "consumed"}, steps)

	assert.Equal(t, Result{Changed: 2}, r.do(Replay, Filter{}))
	assert.Equal(t, map[string][]int{"k": {1, 2, 1, 2}}, r.takeArrivals())
}

func TestEverythingWorksThroughAPooler(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Admin = New(outboxdb.New(openPool(t, testenv.NewPgBouncer(t, testenv.SharedPostgres(t)).Through(r.url), 2), outboxdb.DefaultSchema))
	r.fill(100)
	for name, read := range r.reads() {
		assert.NoError(t, read(), name)
	}
	assert.Equal(t, Result{Changed: 100}, r.do(Retry, Filter{}))
}
