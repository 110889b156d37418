package dashboard

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

var colleague = outboxdb.Operator{Name: "a colleague", Reason: "a test"}

func (r *rig) repairs() string {
	return r.value(`SELECT coalesce(string_agg(action || ' ' || messages, ', ' ORDER BY id), '') FROM outbox.actions WHERE action <> 'pause'`)
}

// holdOpen runs a statement in a transaction, which commits on release.
func (r *rig) holdOpen(sql string) (release func()) {
	conn, err := pgx.ConnectConfig(r.t.Context(), r.db.Config().ConnConfig)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close(context.Background()) })
	_, err = conn.Exec(r.t.Context(), `BEGIN; `+sql)
	require.NoError(r.t, err)
	return func() {
		_, err := conn.Exec(context.Background(), `COMMIT`)
		assert.NoError(r.t, err)
	}
}

// holdLanes plays a claim in flight.
func (r *rig) holdLanes() (release func()) { return r.holdOpen(`SELECT FROM outbox.lanes FOR UPDATE`) }

// whileWaiting runs requests until all wait for a lock, then calls release, and returns their pages.
func (r *rig) whileWaiting(release func(), requests ...func() page) []page {
	pages := make([]page, len(requests))
	var running sync.WaitGroup
	for i, request := range requests {
		running.Go(func() { pages[i] = request() })
	}
	assert.Eventually(r.t, func() bool {
		return r.value(`SELECT (count(*) = $1)::text FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`, len(requests)) == "true"
	}, time.Minute, 10*time.Millisecond)
	release()
	running.Wait()
	return pages
}

// secondRelay shares the database and the token, and nothing in memory.
func (r *rig) secondRelay() *rig {
	other := &rig{t: r.t, client: r.client, server: httptest.NewServer(New(r.config).Handler())}
	r.t.Cleanup(other.server.Close)
	return other.signedIn()
}

func TestTwoRelaysCarryOutOneConfirmationOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t).signedIn()
	other := r.secondRelay()
	r.exec(`INSERT INTO outbox.messages (topic, key, status) SELECT 't', n, 'dead' FROM generate_series(1, 100) n`)
	mine, theirs := r.get("retry?status=dead"), other.get("retry?status=dead")
	pages := r.whileWaiting(r.holdLanes(), func() page { return r.confirm(mine, "") }, func() page { return other.confirm(theirs, "") })
	assert.Equal(t, "retry 100", r.repairs())
	assert.Equal(t, "/action?id=1 /action?id=1", pages[0].url.RequestURI()+" "+pages[1].url.RequestURI())

	r.exec(`UPDATE outbox.messages SET status = 'dead'`)
	assert.Contains(t, r.secondRelay().confirm(mine, "").text(), "100 messages are dead again")
	assert.Equal(t, "retry 100", r.repairs())
}

func TestAGroupDiscardIsRefusedAfterARetryThatFailed(t *testing.T) {
	t.Parallel()
	r := newRig(t).signedIn()
	id := r.add("dead", "a", "no route")
	discard := r.get("discard?status=dead")
	r.confirm(r.get("retry?id="+id), nasty)
	r.exec(`UPDATE outbox.messages SET status = 'dead', last_error = $1`, nasty)
	refused := r.confirm(discard, "obsolete")
	assert.Equal(t, http.StatusConflict, refused.status)
	assert.Regexp(t, `out of date.* there was a retry at .* by on-call`, refused.text())
	assert.Equal(t, "dead", r.statuses())
	for _, p := range []page{refused, r.get("action?id=1")} {
		assert.Contains(t, p.text(), nastyShown)
		assert.NotContains(t, p.html, "<img src=x")
	}
	for _, path := range []string{"action", "action?id=2", "action?id=x"} {
		assert.Equal(t, http.StatusNotFound, r.get(path).status, path)
	}
}

func TestADiscardThatWaitedForAClaimSaysThatItCameTooLate(t *testing.T) {
	t.Parallel()
	r := newRig(t).signedIn()
	preview := r.get("discard?id=" + r.add("pending", "a", ""))
	claim := r.holdOpen(`SELECT FROM outbox.lanes FOR UPDATE; UPDATE outbox.messages SET status = 'sent', sent_at = now()`)
	late := r.whileWaiting(claim, func() page { return r.confirm(preview, "obsolete") })[0]
	assert.Regexp(t, `Discarded 0 of 1 message .* Too late for 1 message: sent before the discard`, late.text())
	r.exec(`DELETE FROM outbox.messages`)
	assert.Contains(t, r.get("action?id=1").text(), "Too late for 1 message. Retention has removed")
}

func TestALargeRetryCountsAllThatFailAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t).signedIn()
	r.exec(`INSERT INTO outbox.messages (topic, status) SELECT 't', 'dead' FROM generate_series(1, $1::int)`, outboxdb.MostFollowed+30)
	assert.Contains(t, r.confirm(r.get("retry?status=dead"), "").text(), "Retrying 10,030 messages")
	r.exec(`UPDATE outbox.messages SET status = CASE WHEN seq % 10 = 0 THEN 'sent' ELSE 'dead' END`)
	assert.Regexp(t, `9,027 messages are dead again.* 1,000 sent .* 3 no longer failing`, r.get("action?id=1").text())
}

// followAdvice runs the grants that a refusal spells out.
func (r *rig) followAdvice(refused page) {
	assert.NotContains(r.t, strings.ToLower(refused.text()), "repeat")
	grants := regexp.MustCompile(`GRANT [^;]*;`).FindAllString(refused.text(), -1)
	require.NotEmpty(r.t, grants, refused.text())
	r.exec(strings.Join(grants, ""))
}

func TestAMissingGrantIsSpelledOut(t *testing.T) {
	t.Parallel()
	r := newRig(t).signedIn()
	r.exec(`DROP OWNED BY ` + r.role)
	r.grant("relay")
	// With this the action can be recorded, and must not be if it then changes nothing.
	r.exec(`GRANT INSERT ON outbox.actions TO ` + r.role)
	preview := r.get("discard?id=" + r.add("dead", "a", "no route"))
	r.followAdvice(r.confirm(preview, "obsolete"))
	assert.Contains(t, r.confirm(preview, "obsolete").text(), "Discarded 1 message")
	assert.Equal(t, "discard 1", r.repairs())
}

func TestTheInboxSpellsOutAMissingGrant(t *testing.T) {
	t.Parallel()
	r := newInboxRig(t)
	r.exec(`GRANT USAGE ON SCHEMA inbox TO ` + r.role + `; GRANT SELECT ON ALL TABLES IN SCHEMA inbox TO ` + r.role)
	r.server = httptest.NewServer(ForInbox(r.config, inboxdb.New(r.pool, inboxdb.DefaultSchema), Receiver{}))
	t.Cleanup(r.server.Close)
	r.signIn()
	preview := r.get("retry?id=2")
	r.followAdvice(r.mend(preview))
	assert.Contains(t, r.mend(preview).text(), "Retried 1 message")
	assert.Contains(t, r.mend(r.get("discard?id=1")).text(), "Discarded 1 message")
}

func TestTheInboxRefusesWhatChangedWhileItWaited(t *testing.T) {
	t.Parallel()
	r := newInboxRig(t)
	r.signIn()
	for _, c := range []struct{ id, rival, want string }{
		{"1", `UPDATE inbox.parked SET run_after = now() WHERE id = 1`, "out of date"},
		{"2", `DELETE FROM inbox.parked WHERE id = 2`, "Too late: it has left the inbox"},
	} {
		preview := r.get("discard?id=" + c.id)
		assert.Contains(t, r.whileWaiting(r.holdOpen(c.rival), func() page { return r.mend(preview) })[0].text(), c.want)
	}
	assert.Equal(t, "1 3 4", r.value(`SELECT string_agg(id::text, ' ' ORDER BY id) FROM inbox.parked`))
	assert.Equal(t, "0", r.value(`SELECT count(*)::text FROM inbox.claims`))
}

func TestAStrangersGuessesKeepNoOperatorOut(t *testing.T) {
	t.Parallel()
	r := newRig(t).signedIn()
	stranger := &rig{t: t, server: r.server, client: &http.Client{}}
	r.gate.tokens.fill()
	r.gate.sessions.fill()
	refused := stranger.send(http.MethodPost, "signin", url.Values{"name": {"x"}, "token": {testToken}})
	assert.Equal(t, http.StatusTooManyRequests, refused.status, "not even a right guess is looked at")
	assert.NotEmpty(t, refused.header.Get("Retry-After"))
	forged := cookieName(&http.Request{Host: r.server.Listener.Addr().String()}) + "=" + seal(testToken, "x", time.Now().Add(time.Hour))
	assert.Equal(t, http.StatusForbidden, stranger.get("dead", "Cookie", forged).status)
	assert.Equal(t, http.StatusOK, r.get("dead").status)
	assert.Equal(t, http.StatusOK, r.secondRelay().get("dead").status)
}

func TestAConfirmedAddressWithAnotherKeyIsAnotherConfirmation(t *testing.T) {
	t.Parallel()
	r := newRig(t).signedIn()
	r.add("dead", "d2", "no route")
	r.add("dead", "d3", "no route")
	first := r.get("retry?key=d2")
	r.confirm(first, "")
	r.confirm(r.get("retry?"+strings.Replace(first.url.RawQuery, "key=d2", "key=d3", 1)), "")
	assert.Equal(t, "retry 1, retry 1", r.repairs())

	// The ticket is a digest of the key. It goes even if retention has removed the messages.
	r.exec(`DELETE FROM outbox.messages WHERE key = 'd2'`)
	owner := admin.New(outboxdb.New(r.db, outboxdb.DefaultSchema))
	erasure, err := owner.PreviewErasure(t.Context(), outboxdb.Filter{Key: new("d2")})
	require.NoError(t, err)
	require.NoError(t, owner.Erase(t.Context(), erasure, colleague, func() {}))
	assert.Equal(t, "d3", r.value(`SELECT string_agg(selection ->> 'key', ' ') FROM outbox.actions WHERE selection ? 'ticket'`))
}
