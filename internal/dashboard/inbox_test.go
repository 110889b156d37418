package dashboard

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

// newInboxRig has three parked messages, the first of which holds a fourth.
func newInboxRig(t *testing.T) *rig {
	r := newRig(t)
	r.exec(`DROP SCHEMA outbox CASCADE`)
	r.exec(`SELECT inbox.park('billing', reason, $1::text, 'm' || n, convert_to($1, 'UTF8'), ('key' || n % 3)::bytea, $1, jsonb_build_object($1, $1), $1, $1)
		FROM unnest('{failed,failed,too_old,waiting}'::text[]) WITH ORDINALITY m (reason, n)`, nasty)
	r.server = httptest.NewServer(ForInbox(r.config, inboxdb.New(r.db, inboxdb.DefaultSchema),
		Receiver{Consumer: "billing", Ready: func() error { return errors.New("a secret cause") }}))
	t.Cleanup(r.server.Close)
	return r
}

func (r *rig) mend(preview page) page {
	return r.send(http.MethodPost, preview.find(r.t, `confirm" method="post" action="([^"]*)"`), url.Values{"seen": {preview.find(r.t, `name="seen" value="([^"]*)"`)}})
}

func (r *rig) signIn() {
	r.send(http.MethodPost, "signin", url.Values{"name": {"on-call"}, "token": {testToken}})
}

func TestTheInboxShowsTotalsToAllAndMessagesToOperators(t *testing.T) {
	r := newInboxRig(t)
	public := r.get("").text()
	assert.Contains(t, public, "billing 0 0 1 3")
	assert.Contains(t, public, "Nothing is being received for billing")
	assert.NotContains(t, public, "secret")
	assert.NotContains(t, public, "window.ran")
	for _, path := range []string{"messages", "message?id=1", "search?q=m1", "retry?id=1", "discard?id=1"} {
		assert.Equal(t, http.StatusForbidden, r.get(path).status, path)
	}
	assert.Equal(t, http.StatusForbidden, r.send(http.MethodPost, "discard?id=1", nil).status)

	r.signIn()
	for _, path := range []string{"", "messages?state=parked", "message?id=1"} {
		p := r.get(path)
		assert.Contains(t, p.text(), nastyShown, path)
		assert.NotContains(t, p.html, "<script>window", path)
	}
	assert.Contains(t, r.get("search?q=+key1").text(), "waiting after 1")
	assert.Contains(t, r.get("search?q=m3").text(), "too_old an operator")
	for path, status := range map[string]int{"message?id=99": 404, "message?id=x": 400, "message": 400, "messages?state=x": 400, "search?q=%00": 400, "discard": 400} {
		assert.Equal(t, status, r.get(path).status, path)
	}
}

func TestTheInboxMendsOnlyWhatWasShown(t *testing.T) {
	r := newInboxRig(t)
	r.signIn()
	due := func() string {
		return r.value(`SELECT string_agg(id::text, ' ' ORDER BY id) FROM inbox.parked WHERE run_after IS NOT NULL`)
	}
	retry, discard := r.get("retry?consumer=billing&reason=failed"), r.get("discard?id=1")
	require.Contains(t, r.mend(retry).text(), "Retrying 2 messages")
	assert.Equal(t, "1 2 4", due())
	assert.Equal(t, http.StatusConflict, r.mend(discard).status, "it was retried meanwhile")

	r.exec(`SELECT inbox.fail(receipt, 'again', true) FROM inbox.take('billing', 2)`)
	assert.Contains(t, r.mend(retry).text(), "2 messages are parked again", "a reload repeats nothing")
	assert.Equal(t, "4", due())

	assert.Contains(t, r.get("retry?id=3").text(), "can have a second effect")
	require.Contains(t, r.mend(r.get("discard?id=1")).text(), "Discarded 1 message")
	assert.Equal(t, "m4", r.value(`SELECT message_id FROM inbox.take('billing')`))
}
