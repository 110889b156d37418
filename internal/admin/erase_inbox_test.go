package admin

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

func (r *rig) previewInbox(who inboxdb.Subject) *InboxErasure {
	r.t.Helper()
	e, err := PreviewInboxErasure(r.t.Context(), inboxdb.New(openPool(r.t, r.url, 1), inboxdb.DefaultSchema), who)
	require.NoError(r.t, err)
	return e
}

// requireForgotten looks for each text as it is, as bytes and as a digest.
func (r *rig) requireForgotten(texts ...string) {
	r.t.Helper()
	all := r.everything("inbox")
	for _, text := range texts {
		digest := sha256.Sum256([]byte(text))
		for _, form := range []string{text, hex.EncodeToString([]byte(text)), hex.EncodeToString(digest[:])} {
			require.False(r.t, strings.Contains(all, form), "%s as %s in %.3000s", text, form, all)
		}
	}
}

func TestErasingAKeyInTheInboxLeavesOnlyIdsAndStoresNoLaterCopy(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`SELECT inbox.receive(c, 'm' || n, 'secret', 'jane', headers => '{"h": "secret"}') FROM unnest('{billing,mail}'::text[]) c, generate_series(1, 600) n;
		SELECT inbox.receive('billing', NULL, 'secret', 'jane'), inbox.receive('billing', 'his', 'his', 'joe');
		INSERT INTO inbox.starts (consumer, message_id) VALUES ('mail', 'm1')`)
	leased := r.text(`SELECT receipt FROM inbox.take('mail')`)

	e := r.previewInbox(inboxdb.Subject{Key: []byte("jane")})
	require.EqualValues(t, 1201, e.Total)
	require.NoError(t, e.Apply(t.Context(), Operator{Name: "ann", Reason: "for jane"}))
	assert.Equal(t, "ann for [erased] 1201", r.text(`SELECT concat_ws(' ', actor, reason, messages) FROM inbox.erasures`))
	assert.Zero(t, r.number(`SELECT count(*) FROM inbox.starts`))
	assert.Equal(t, "false", r.text(`inbox.finish('`+leased+`') OR inbox.fail('`+leased+`', 'secret')`))

	r.exec(`UPDATE inbox.settings SET retention = '1 microsecond'; SELECT inbox.expire(10000)`)
	assert.Equal(t, "duplicate", r.text(`inbox.receive('billing', 'm1', 'secret', 'jane', message_time => '2001-01-01')`))
	assert.Equal(t, "false", r.text(`inbox.claim('mail', 'm2', repeat('0', 64))`))
	r.exec(`SELECT inbox.receive('billing', 'm1', 'secret', 'jane', reason => 'corrupt')`)
	r.exec(`SELECT inbox.park('mail', reason, 'secret', 'm3', 'secret', 'jane') FROM unnest($1::text[]) reason`, inboxdb.Reasons)
	r.requireForgotten("jane", "secret")

	r.exec(`SELECT inbox.receive('billing', 'later', 'new', 'jane')`)
	assert.Equal(t, "his later", r.text(`SELECT string_agg(message_id, ' ' ORDER BY message_id) FROM inbox.take('billing', 9)`))
	events, err := ConsumerEvents(t.Context(), r.db, "m1")
	require.NoError(t, err)
	assert.Equal(t, "erased", events[0].Step)
}

func TestErasingInTheInboxByNumberTakesItsCopiesAndLosesNoOtherMessage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`SELECT inbox.park(c, 'failed', 'secret', 'm', 'secret', 'k') FROM unnest('{billing,mail}'::text[]) c;
		SELECT inbox.receive('billing', 'next', 'next', 'k'), inbox.receive('billing', 'm', 'namesake', 'joe')`)
	e := r.previewInbox(inboxdb.Subject{Numbers: []int64{1, 99}})
	require.NoError(t, e.Apply(t.Context(), ann))
	assert.EqualValues(t, 2, e.Changed)
	assert.Equal(t, "99", e.Refused[0].ID)
	r.requireForgotten("secret")
	assert.Equal(t, "next", r.text(`SELECT string_agg(message_id, ' ') FROM inbox.take('billing', 9)`))
	assert.Equal(t, "conflict", r.text(`SELECT reason FROM inbox.parked WHERE body = 'namesake'`))
	assert.Equal(t, []int64{4}, e.Parked)
}

func TestErasingInTheInboxWaitsForAHandler(t *testing.T) {
	t.Parallel()
	for _, commits := range []bool{true, false} {
		r := newRig(t)
		r.exec(`SELECT inbox.receive('billing', 'm', 'secret', 'jane')`)
		receipt := r.text(`SELECT receipt FROM inbox.take('billing')`)
		// Above read committed, a handler leaves the key's digest in inbox.ready.
		handler, err := r.db.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
		require.NoError(t, err)
		_, err = handler.Exec(t.Context(), `SELECT inbox.finish($1)`, receipt)
		require.NoError(t, err)

		e, done := r.previewInbox(inboxdb.Subject{Key: []byte("jane")}), make(chan error, 1)
		go func() { done <- e.Apply(t.Context(), ann) }()
		r.await(1, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
		r.exec(`SELECT inbox.receive('billing', 'others go on')`)
		if commits {
			require.NoError(t, handler.Commit(t.Context()))
		} else {
			require.NoError(t, handler.Rollback(t.Context()))
		}
		require.NoError(t, <-done)
		assert.Equal(t, commits, e.Messages[0].Processed)
		r.requireForgotten("jane", "secret")
	}
}

func TestErasingWhatHasRunTakesItsDigests(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`SELECT inbox.receive('billing', 'm', 'secret', 'jane'); INSERT INTO inbox.starts (consumer, message_id) VALUES ('mail', 'm')`)
	r.exec(`BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT inbox.finish(receipt) FROM inbox.take('billing'); COMMIT`)

	byKey := r.previewInbox(inboxdb.Subject{Key: []byte("jane")})
	assert.Equal(t, 1, byKey.Digests)
	require.NoError(t, byKey.Apply(t.Context(), ann))
	byID := r.previewInbox(inboxdb.Subject{MessageIDs: []string{"m"}})
	r.exec(`SELECT inbox.park('mail', 'failed', 'since the preview', 'm', 'secret', 'jane')`)
	require.NoError(t, byID.Apply(t.Context(), ann))
	assert.Equal(t, []inboxdb.Erasable{{Consumer: "billing", MessageID: "m", Processed: true}, {Consumer: "mail", MessageID: "m"}}, byID.Messages)
	r.requireForgotten("jane", "secret")
	assert.Equal(t, 2, r.previewInbox(inboxdb.Subject{MessageIDs: []string{"m"}}).AlreadyErased)
}

func TestAnOpenReceiveDelaysAnErasureWhichLetsOtherReceiversPass(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`SELECT inbox.receive('billing', 'm', 'secret', 'jane')`)
	open, err := r.db.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = open.Rollback(t.Context()) }()
	_, err = open.Exec(t.Context(), `SELECT inbox.receive('mail', 'slow')`)
	require.NoError(t, err)

	e, done := r.previewInbox(inboxdb.Subject{Key: []byte("jane")}), make(chan error, 1)
	start := func() {
		go func() { done <- e.Apply(t.Context(), ann) }()
		r.await(1, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'`)
		r.exec(`SET LOCAL lock_timeout = '3s'; SELECT inbox.receive('billing', gen_random_uuid()::text)`)
	}
	start()
	require.ErrorContains(t, <-done, "stayed open")
	assert.Zero(t, r.number(`SELECT count(*) FROM inbox.erasures`))

	start()
	require.NoError(t, open.Commit(t.Context()))
	require.NoError(t, <-done)
	assert.Equal(t, "{1}", r.text(`SELECT array_agg(messages) FROM inbox.erasures`))
}
