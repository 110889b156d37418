package inbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// failing fails the body "bad" until it is mended.
func failing(mended *atomic.Bool) Handler {
	return func(ctx context.Context, tx pgx.Tx, m Message) error {
		if string(m.Body) == "bad" && !mended.Load() {
			return errors.New("zero \x00 bad \xff " + strings.Repeat("é", 100<<10))
		}
		return apply(ctx, tx, m)
	}
}

func TestAKeyWaitsBehindItsParkedMessageAndFollowsInOrder(t *testing.T) {
	r := newRig(t)
	var mended atomic.Bool
	in := r.inbox(Config{MaxAttempts: 3}, failing(&mended))
	r.run(in)
	r.run(r.inbox(Config{MaxAttempts: 3}, failing(&mended)))
	r.process(in, message("bad", "K", "bad"), message("bad", "K", "bad"), message("L", "L", "other"))
	want := []string{"other", "bad"}
	send := func(from, to int) {
		for i := from; i < to; i++ {
			want = append(want, fmt.Sprint(i))
			r.process(in, message(fmt.Sprint(i), "K", fmt.Sprint(i)))
		}
	}
	send(0, 20)
	assert.Equal(t, []string{"other"}, r.effects())
	assert.Equal(t, []string{`failed 3 zero \x00 bad ? é`},
		r.column(`SELECT concat_ws(' ', reason, attempts, left(error, 17)) FROM inbox.parked WHERE message_id = 'bad'`))

	r.retryParked()
	r.await(`EXISTS (SELECT FROM inbox.parked WHERE run_after IS NULL AND attempts = 3 AND reason = 'failed')`)
	assert.Equal(t, []string{"other"}, r.effects())

	mended.Store(true)
	r.retryParked()
	r.await(`(SELECT count(*) FROM effects) > 1`)
	send(20, 100) // while the key drains
	r.await(nothingParked)
	assert.Equal(t, want, r.effects())
}

func TestSkipParkedLetsTheKeyGoOn(t *testing.T) {
	r := newRig(t)
	r.process(r.inbox(Config{SkipParked: true}, failing(new(atomic.Bool))), message("1", "K", "bad"), message("2", "K", "next"))
	assert.Equal(t, []string{"next"}, r.effects())
	assert.Equal(t, []string{"failed"}, r.reasons())
}

func TestAParkedMessageComesBackWhole(t *testing.T) {
	r := newRig(t)
	sent := Message{
		ID: "1", Topic: "t", Key: "\x00\xff" + strings.Repeat("k", 10_000), Type: "type", ContentType: "a/b",
		Headers: map[string]string{"text": "é<", "binary": "\x00\xff", "empty": ""}, Body: []byte("\x00\xfe"),
	}
	tombstone, empty := Message{ID: "2", Headers: map[string]string{}}, Message{ID: "3", Headers: map[string]string{}, Body: []byte{}}
	r.process(r.inbox(Config{}, func(context.Context, pgx.Tx, Message) error { return fmt.Errorf("no such account: %w", ErrPermanent) }),
		sent, tombstone, empty)
	assert.Equal(t, []string{"1", "1", "1"}, r.column(`SELECT attempts::text FROM inbox.parked`))

	got := make(chan Message, 3)
	r.run(r.inbox(Config{}, func(_ context.Context, _ pgx.Tx, m Message) error {
		m.IdempotencyKey = ""
		got <- m
		return nil
	}))
	r.retryParked()
	r.await(nothingParked)
	assert.Equal(t, []Message{sent, tombstone, empty}, []Message{<-got, <-got, <-got})
}

func TestBadInputIsParkedWithItsReasonAndRunsOnlyWhenRetried(t *testing.T) {
	r := newRig(t)
	in := r.inbox(Config{}, apply)
	const month = 30 * 24 * time.Hour
	r.process(in,
		message("", "", "a"), message("\x00", "", "b"), message(strings.Repeat("x", 5000), "", "c"),
		with(message("4", "", "d"), "outbox-sha256", hexDigest([]byte("D"))),
		with(message("5", "", "e"), "outbox-created-at", "yesterday"),
		with(message("6", "", "f"), "outbox-created-at", ago(month)),
		with(message("7", "", "g"), "outbox-created-at", ago(month), "outbox-replay", "1"),
		with(message("8", "", "scheduled"), "outbox-created-at", ago(month), "outbox-due-at", ago(0),
			"outbox-sha256", strings.ToUpper(hexDigest([]byte("scheduled")))),
		message("8", "", "h"))
	assert.Equal(t, []string{"no_id", "no_id", "no_id", "corrupt", "corrupt", "too_old", "too_old", "conflict"}, r.reasons())
	assert.Equal(t, []string{"scheduled"}, r.effects())

	r.process(r.inbox(Config{AllowOldReplays: true}, apply),
		with(message("6", "", "f"), "outbox-created-at", ago(month)),
		with(message("7", "", "g"), "outbox-created-at", ago(month), "outbox-replay", "1"))
	r.run(in)
	r.retryParked()
	r.await(nothingParked)
	assert.Equal(t, []string{"scheduled", "g", "a", "b", "c", "d", "e", "f", "h"}, r.effects())
}

func TestAMessageWhoseClaimExpiredDoesNotRunAgain(t *testing.T) {
	r := newRig(t)
	in := r.inbox(Config{}, apply)
	m := with(message("1", "", "x"), "outbox-created-at", ago(time.Second))
	fromFastClock := with(message("2", "", "y"), "outbox-created-at", ago(-time.Hour))
	r.process(in, m, fromFastClock)
	r.exec(`INSERT INTO inbox.claims (consumer, message_id) SELECT 'other', n FROM generate_series(1, 2500) n`)
	r.exec(`UPDATE inbox.settings SET retention = '1 ms'`)
	r.run(in)
	r.await(`(SELECT count(*) FROM inbox.claims) = 1`)

	r.process(in, m, fromFastClock)
	r.exec(`DELETE FROM inbox.parked`)
	r.exec(`UPDATE inbox.settings SET retention = '1 year'`) // does not bring the claim back
	r.process(in, m)
	assert.Equal(t, []string{"x", "y"}, r.effects())
	assert.Equal(t, []string{"too_old"}, r.reasons())
}

func TestASuspectRunsAloneAndAKillerIsParked(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO inbox.starts (consumer, message_id, count) SELECT 'billing', n, CASE n WHEN 0 THEN $1::int ELSE 1 END
		FROM generate_series(0, 5) n`, maxStarts)
	var running atomic.Int32
	in := r.inbox(Config{}, func(ctx context.Context, tx pgx.Tx, m Message) error {
		defer running.Add(-1)
		n := running.Add(1)
		time.Sleep(10 * time.Millisecond)
		if string(m.Body) == "suspect" {
			assert.Equal(t, []int32{1, 1}, []int32{n, running.Load()})
		}
		return apply(ctx, tx, m)
	})
	var all sync.WaitGroup
	for i := range 20 {
		m := Message{ID: fmt.Sprint(i), Redelivered: true}
		if i <= 5 {
			m.Body = []byte("suspect")
		}
		all.Go(func() { assert.NoError(t, in.Process(r.ctx, m)) })
	}
	all.Wait()
	assert.Len(t, r.effects(), 19)
	assert.Equal(t, []string{"0 crashed"}, r.column(`SELECT message_id || ' ' || reason FROM inbox.parked`))
	require.Empty(t, r.column(`SELECT message_id FROM inbox.starts`))

	// A retry that has used up its attempts without a word killed the process too.
	r.exec(`UPDATE inbox.parked SET reason = 'failed', attempts = 5, run_after = now()`)
	r.run(in)
	r.await(`EXISTS (SELECT FROM inbox.parked WHERE reason = 'crashed' AND run_after IS NULL)`)
	assert.Len(t, r.effects(), 19)
}

func TestTwoBodiesOfOneIDConflictEvenWhenBothWereParked(t *testing.T) {
	r := newRig(t)
	in := r.inbox(Config{}, apply)
	r.process(in, message("", "k", "nameless"), message("1", "k", "first"), message("1", "k", "second"))
	r.retryParked()
	r.run(in)
	r.await(`ARRAY(SELECT reason FROM inbox.parked) = '{conflict}'`)
	assert.Equal(t, []string{"nameless", "first"}, r.effects())

	r.retryParked()
	r.await(nothingParked)
	assert.Equal(t, []string{"nameless", "first", "second"}, r.effects())
}

func TestAMessageDiscardedAfterItsLeaseDoesNotRun(t *testing.T) {
	r := newRig(t)
	in := r.inbox(Config{}, apply)
	require.NoError(t, in.runLeased(r.ctx, &delivery{Message: message("1", "k", "cut"), parkedID: 17, attempts: 1}, time.Now().Add(time.Minute)))
	r.process(in, message("1", "k", "whole"))
	assert.Equal(t, []string{"whole"}, r.effects())
}
