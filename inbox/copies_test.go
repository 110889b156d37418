package inbox

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
)

func TestALateRetryDoesNotRepeatWhatACopyHasDone(t *testing.T) {
	r := newRig(t)
	r.process(r.inbox(Config{}, func(context.Context, pgx.Tx, Message) error { return ErrPermanent }), message("1", "", "x"))
	in := r.inbox(Config{}, apply)
	r.process(in, message("1", "", "x"), message("2", "", "y"))
	r.exec(`UPDATE inbox.claims SET claimed_at = now() - interval '1 year'`)
	assert.Equal(t, []string{"1"}, r.column(`SELECT inbox.expire(1)::text`))

	r.retryParked()
	r.run(in)
	r.await(nothingParked)
	assert.Equal(t, []string{"x", "y"}, r.effects())
}

func TestAFailedMessageIsParkedWhenAnotherBodyHasTakenItsID(t *testing.T) {
	r := newRig(t)
	in := r.inbox(Config{}, apply)
	r.process(in, message("1", "", "winner"))
	for _, body := range []string{"winner", "loser"} {
		assert.NoError(t, in.park(r.ctx, &delivery{Message: message("1", "", body)}, &retry.Refusal{Reason: retry.Failed, Err: ErrPermanent}))
	}
	assert.Equal(t, []string{"loser"}, r.column(`SELECT encode(body, 'escape') FROM inbox.parked`))
}

func TestACopyThatPassesTheChecksTakesItsParkedPlace(t *testing.T) {
	r := newRig(t)
	in := r.inbox(Config{AllowOldReplays: true}, apply)
	old := ago(30 * 24 * time.Hour)
	r.process(in,
		with(message("1", "k", "a"), "outbox-created-at", old),
		with(message("2", "k", "b"), "outbox-sha256", "00"),
		message("3", "k", "c"),
		message("2", "k", "b"),
		with(message("1", "k", "a"), "outbox-created-at", old))
	assert.Equal(t, []string{"too_old", "waiting", "waiting"}, r.reasons())

	r.process(in, with(message("1", "k", "a"), "outbox-created-at", old, "outbox-replay", "1"))
	r.run(in)
	r.await(nothingParked)
	assert.Equal(t, []string{"a", "b", "c"}, r.effects())
}
