// Package oauth gets access tokens by the client credentials grant, and keeps secrets out of its errors.
package oauth

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

// unstatedLife is taken for a token's when the endpoint gives none.
const unstatedLife = 2 * time.Minute

// Client is one client of a token endpoint.
type Client struct {
	URL *url.URL
	// Credentials is called for each token, so that secrets can rotate.
	Credentials func() (id, secret string, err error)
	Scopes      []string
	Audience    string
	Authorities *x509.CertPool // nil for the system's
}

// Token asks for a new token. The context must have a deadline.
func (c Client) Token(ctx context.Context) (string, time.Time, error) {
	id, secret, err := c.Credentials()
	if err != nil {
		return "", time.Time{}, remedy.With(err, "Restore that file.")
	}
	grant := clientcredentials.Config{ClientID: id, ClientSecret: secret, TokenURL: c.URL.String(), Scopes: c.Scopes}
	if c.Audience != "" {
		grant.EndpointParams = url.Values{"audience": {c.Audience}}
	}
	ctx = context.WithValue(ctx, oauth2.HTTPClient, &http.Client{
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true,
			TLSClientConfig: &tls.Config{RootCAs: c.Authorities, MinVersion: tls.VersionTLS12},
		},
		// A redirect could take the secret elsewhere.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	})

	// The library can try both ways itself, but then drops the first answer, which is mostly the one that tells.
	grant.AuthStyle = oauth2.AuthStyleInHeader
	token, err := grant.Token(ctx)
	if refusesClient(err) {
		grant.AuthStyle = oauth2.AuthStyleInParams
		var second error
		if token, second = grant.Token(ctx); !refusesClient(second) {
			err = second
		}
	}
	if err != nil {
		return "", time.Time{}, c.explain(err, id, secret)
	}
	if token.Expiry.IsZero() {
		token.Expiry = time.Now().Add(unstatedLife)
	}
	return token.AccessToken, token.Expiry, nil
}

// refusesClient reports whether the endpoint may want the id and secret in another place.
func refusesClient(err error) bool {
	answer, ok := errors.AsType[*oauth2.RetrieveError](err)
	if !ok {
		return false
	}
	switch answer.ErrorCode {
	case "invalid_client", "unauthorized_client", "invalid_request":
		return true
	}
	status := answer.Response.StatusCode
	return status == http.StatusUnauthorized || answer.ErrorCode == "" && (status == http.StatusBadRequest || status == http.StatusForbidden)
}

// explain leaves out the answer's body and the URL's query, and takes the secret out of the rest.
func (c Client) explain(err error, id, secret string) error {
	basic := base64.StdEncoding.EncodeToString([]byte(url.QueryEscape(id) + ":" + url.QueryEscape(secret)))
	redact := strings.NewReplacer(basic, "[secret]", secret, "[secret]", url.QueryEscape(secret), "[secret]").Replace
	endpoint := "the token endpoint at " + c.URL.Host

	if failed, ok := errors.AsType[*url.Error](err); ok {
		fix := "Start the token endpoint, or correct RELAY_KAFKA_OAUTH_TOKEN_URL."
		if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			fix = "Give the token endpoint's authority in RELAY_KAFKA_OAUTH_CA_FILE, and a name from its certificate in RELAY_KAFKA_OAUTH_TOKEN_URL."
		}
		return remedy.With(fmt.Errorf("%s cannot be reached: %s", endpoint, redact(failed.Err.Error())), fix)
	}
	const correctURL = "Set RELAY_KAFKA_OAUTH_TOKEN_URL to the token_endpoint in the issuer's /.well-known/openid-configuration."
	answer, ok := errors.AsType[*oauth2.RetrieveError](err)
	if !ok {
		return remedy.With(fmt.Errorf("%s gave no token: %s", endpoint, redact(err.Error())), correctURL)
	}
	status := answer.Response.StatusCode
	text := fmt.Sprintf("%s answered %d %s", endpoint, status, http.StatusText(status))
	if answer.ErrorCode != "" {
		text += fmt.Sprintf(": %.300q", redact(strings.TrimSuffix(answer.ErrorCode+": "+answer.ErrorDescription, ": ")))
	}
	fix := correctURL
	switch {
	case status >= http.StatusInternalServerError, status == http.StatusTooManyRequests:
		fix = "Look at the token endpoint's load and log."
	case refusesClient(err) && answer.ErrorCode != "invalid_request":
		fix = "Correct RELAY_KAFKA_OAUTH_CLIENT_ID and RELAY_KAFKA_OAUTH_CLIENT_SECRET, and allow that client the client credentials grant."
	case answer.ErrorCode != "":
		fix = "Correct RELAY_KAFKA_OAUTH_SCOPE and RELAY_KAFKA_OAUTH_AUDIENCE, or allow them to the client."
	}
	return remedy.With(errors.New(text), fix)
}
