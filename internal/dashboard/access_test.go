package dashboard

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func TestOnlyTotalsWithoutTheToken(t *testing.T) {
	r := newRig(t)
	id := r.value(`INSERT INTO outbox.messages (status, topic, key, payload, last_error)
		VALUES ('dead', 'private-topic', 'private-key', 'private-body', 'private-error') RETURNING id`)
	r.add("held", "private-key", "")
	_, err := r.config.Admin.Pause(t.Context(), "default", outboxdb.Operator{Name: "private-name", Reason: "private-reason"})
	require.NoError(t, err)
	r.unready.Store(new("private-cause"))
	paths := []string{"dead", "blocked", "messages", "search?q=" + id, "message?id=" + id, "retry?status=dead", "discard?id=" + id}
	plan, err := r.config.Admin.Preview(t.Context(), outboxdb.Discard, outboxdb.Filter{})
	require.NoError(t, err)
	form := url.Values{"until": {"2999-01-01T00:00:00Z"}, "seen": {plan.Fingerprint()}, "note": {"why"}}

	refused := func(want string) {
		t.Helper()
		overview := r.overviewSays("1 message is dead")
		assert.Contains(t, overview.text(), "This destination is paused")
		assert.NotContains(t, overview.html, "private")
		for _, path := range paths {
			p := r.get(path)
			assert.Equal(t, http.StatusForbidden, p.status, path)
			assert.Contains(t, p.text(), want, path)
			assert.NotContains(t, p.html, "private", path)
		}
		for _, path := range []string{"retry", "discard"} {
			assert.Equal(t, http.StatusForbidden, r.send(http.MethodPost, path, form).status)
		}
		assert.Equal(t, "dead held", r.statuses())
	}
	refused("Your name")

	r.signedIn()
	assert.Contains(t, r.overviewSays("private-cause").text(), "private-reason")
	for _, path := range paths {
		assert.Contains(t, r.get(path).html, "private-error", path)
	}
	r.token.Store(new("the-token-was-rotated"))
	refused("Your name")

	r.token.Store(new(""))
	assert.Equal(t, http.StatusForbidden, r.send(http.MethodPost, "signin", url.Values{"name": {"x"}, "token": {""}}).status)
	refused("This relay shows totals only")
}

func TestSigningInAndOut(t *testing.T) {
	r := newRig(t)
	signIn := func(name, token, next string) page {
		return r.send(http.MethodPost, "signin", url.Values{"name": {name}, "token": {token}, "next": {next}})
	}
	wrong := signIn("on-call", testToken+"x", "")
	assert.Contains(t, wrong.text(), "not this relay's token")
	assert.NotContains(t, wrong.html, testToken)
	for _, name := range []string{" ", "a\x00", "\xff", strings.Repeat("n", 101)} {
		assert.Contains(t, signIn(name, testToken, "").text(), "Give your name")
	}

	next := r.get("messages?status=dead").find(t, `name="next" value="([^"]*)"`)
	assert.Equal(t, "/messages?status=dead", signIn("on-call", " "+testToken+"\r\n", next).url.RequestURI())
	assert.Equal(t, http.StatusOK, r.get("dead").status)
	r.send(http.MethodPost, "signout", nil)
	assert.Equal(t, http.StatusForbidden, r.get("dead").status)

	for _, next := range []string{"//example.com", "https://example.com", `\example.com`, "dead\r\nX: y", "http:example.com"} {
		form := url.Values{"name": {"on-call"}, "token": {testToken}, "next": {next}}
		request := httptest.NewRequest(http.MethodPost, "https://relay.example.com/signin", strings.NewReader(form.Encode()))
		request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		request.Header.Set("Origin", "https://relay.example.com")
		response := httptest.NewRecorder()
		r.Handler().ServeHTTP(response, request)
		assert.Equal(t, "./", response.Header().Get("Location"), next)
		assert.Contains(t, response.Header().Get("Set-Cookie"), "HttpOnly; Secure; SameSite=Lax")
		assert.NotContains(t, response.Header().Get("Set-Cookie"), testToken)
	}
}

func TestASessionCannotBeEditedOrOutlived(t *testing.T) {
	later := time.Now().Add(time.Hour)
	session := seal(testToken, "Zoë. K", later)
	assert.Equal(t, "Zoë. K", unseal(testToken, session))
	assert.Empty(t, unseal(testToken, "9"+session))
	assert.Empty(t, unseal(testToken, seal(testToken, "on-call", time.Now().Add(-time.Second))))
	assert.Empty(t, unseal("", seal("", "on-call", later)))
	assert.Empty(t, unseal(testToken, ".."))
}

func TestOtherSitesAreRefused(t *testing.T) {
	r := newRig(t).signedIn()
	for host, want := range map[string]int{
		"localhost:9464": 200, "LOCALHOST.": 200, "192.0.2.7:9464": 200, "[::1]:9464": 200, "[::1]": 200, "Relay.Example.com:443": 200,
		"example.com": 403, "localhost.example.com": 403, "127.0.0.1.example.com:9464": 403, "x.relay.example.com": 403,
	} {
		p := r.get("signin", "Host", host)
		assert.Equal(t, want, p.status, host)
		assert.Equal(t, want == 403, strings.Contains(p.html, "RELAY_ADMIN_HOSTS"), host)
		assert.Equal(t, contentPolicy, p.header.Get("Content-Security-Policy"))
	}

	r.add("dead", "a", "refused")
	preview := r.get("discard?status=dead")
	for _, header := range [][]string{{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}, {"Origin", "http://example.com"}} {
		assert.Equal(t, http.StatusForbidden, r.confirm(preview, "why", header...).status, header)
	}
	assert.Equal(t, http.StatusBadRequest, r.confirm(preview, strings.Repeat("x", maxFormBytes)).status)
	assert.Equal(t, "dead", r.statuses())
	r.confirm(preview, "why", "Sec-Fetch-Site", "same-origin")
	assert.Equal(t, "discarded", r.statuses())
}
