package oauth

import (
	"context"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

const secret = "hush+/ hush"

func clientOf(t *testing.T, handler http.HandlerFunc) Client {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		handler(w, r)
	}))
	t.Cleanup(server.Close)
	address, err := url.Parse(server.URL + "/token?key=hush")
	require.NoError(t, err)
	c := Client{URL: address, Authorities: x509.NewCertPool(), Credentials: func() (string, string, error) { return "relay", secret, nil }}
	c.Authorities.AddCert(server.Certificate())
	return c
}

func answer(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}
}

func TestTheSecretGoesInTheHeaderOrElseInTheForm(t *testing.T) {
	for name, given := range map[string]func(*http.Request) bool{
		"header": func(r *http.Request) bool { _, s, _ := r.BasicAuth(); return s == url.QueryEscape(secret) },
		"form":   func(r *http.Request) bool { return r.PostFormValue("client_secret") == secret },
	} {
		c := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
			if !given(r) {
				answer(401, `{"error":"invalid_client"}`)(w, r)
				return
			}
			fmt.Fprintf(w, `{"access_token":"%s|%s|%s","expires_in":600}`, r.FormValue("grant_type"), r.FormValue("scope"), r.FormValue("audience"))
		})
		c.Scopes, c.Audience = []string{"read", "write"}, "kafka"
		token, expires, err := c.Token(t.Context())
		require.NoError(t, err, name)
		assert.Equal(t, "client_credentials|read write|kafka", token)
		assert.WithinDuration(t, time.Now().Add(10*time.Minute), expires, time.Minute)
	}
}

func TestErrorsNameCauseAndFixButNoSecret(t *testing.T) {
	fails := func(ctx context.Context, c Client, cause, fix string) {
		t.Helper()
		_, _, err := c.Token(ctx)
		require.ErrorContains(t, err, cause)
		assert.Contains(t, remedy.Of(err), fix)
		assert.NotRegexp(t, `hush|cmVsYXk6|\n`, err.Error())
	}
	for _, c := range []struct {
		handler    http.HandlerFunc
		cause, fix string
	}{
		{func(w http.ResponseWriter, r *http.Request) {
			answer(401, fmt.Sprintf(`{"error":"invalid_client","error_description":"%s\n%s"}`, r.Header.Get("Authorization"), secret))(w, r)
		}, `401 Unauthorized: "invalid_client: Basic [secret]\n[secret]"`, "CLIENT_SECRET"},
		{answer(400, `{"error":"invalid_scope"}`), "invalid_scope", "OAUTH_SCOPE"},
		{answer(502, "<html>hush"), "502 Bad Gateway", "load"},
		{answer(200, "<html>hush"), "gave no token", "TOKEN_URL"},
		{answer(200, `{"id_token":"hush"}`), "missing access_token", "TOKEN_URL"},
		{func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
		}, "answered 307", "TOKEN_URL"},
	} {
		fails(t.Context(), clientOf(t, c.handler), c.cause, c.fix)
	}

	silent := clientOf(t, func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	fails(ctx, silent, "deadline exceeded", "TOKEN_URL")
	silent.Authorities = x509.NewCertPool()
	fails(t.Context(), silent, "unknown authority", "OAUTH_CA_FILE")
}
