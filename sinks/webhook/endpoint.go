package webhook

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Endpoint says where messages go. Of all this, only the URL's host appears in errors.
type Endpoint struct {
	// URL may have a user and password, for basic authentication.
	URL string
	// Secrets are in base64, with or without "whsec_". Each adds a signature.
	Secrets []string
	// Authorization is the value of that header, if any.
	Authorization string
}

func (e Endpoint) equal(other Endpoint) bool {
	return e.URL == other.URL && e.Authorization == other.Authorization && slices.Equal(e.Secrets, other.Secrets)
}

// target is an Endpoint that has been checked.
type target struct {
	from          Endpoint
	url           *url.URL
	address       string // host and port
	keys          [][]byte
	authorization string
	censor        censor
}

func newTarget(e Endpoint) (*target, error) {
	u, urlErr := parseURL(e.URL)
	keys, keysErr := parseSecrets(e.Secrets)
	if err := errors.Join(urlErr, keysErr); err != nil {
		return nil, err
	}
	e.Secrets = slices.Clone(e.Secrets)
	t := &target{from: e, url: u, keys: keys, authorization: e.Authorization}
	t.address = net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme]))
	password, _ := u.User.Password()
	switch {
	case !httpguts.ValidHeaderFieldValue(e.Authorization):
		return nil, errors.New("the authorization has a control character: expected one line, such as Bearer and a token")
	case u.User != nil && e.Authorization != "":
		return nil, errors.New("the URL has a user, and an authorization is given too: expected only one")
	case u.User != nil:
		t.authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(u.User.Username()+":"+password))
	}
	query, _ := url.QueryUnescape(u.RawQuery)
	t.censor = newCensor(append([]string{u.EscapedPath(), u.Path, u.RawQuery, query, u.User.Username(), password, t.authorization}, e.Secrets...))
	return t, nil
}

// CheckURL says what is wrong with an Endpoint's URL, without quoting it.
func CheckURL(text string) error {
	_, err := parseURL(text)
	return err
}

func parseURL(text string) (*url.URL, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || !isPort(cmp.Or(u.Port(), "80")) ||
		strings.ContainsAny(text, "# ") ||
		// The start of a password with a slash in it would pass for a port, and so reach the log.
		strings.Contains(u.Host, ":") && strings.Contains(u.EscapedPath()+u.RawQuery, "@") {
		return nil, errors.New("the URL is not valid: expected https://host/path or http://, with any space or #, " +
			"any @ after a port, and any of / ? % in a password percent-encoded")
	}
	return u, nil
}

func isPort(text string) bool {
	port, err := strconv.ParseUint(text, 10, 16)
	return err == nil && port > 0
}

// CheckSecrets says what is wrong with an Endpoint's secrets, without quoting them.
func CheckSecrets(secrets []string) error {
	_, err := parseSecrets(secrets)
	return err
}

func parseSecrets(secrets []string) (keys [][]byte, err error) {
	const expected = "expected whsec_ and base64, as from `echo whsec_$(openssl rand -base64 32)`"
	if len(secrets) == 0 {
		return nil, errors.New("there is no secret: " + expected)
	}
	for i, secret := range secrets {
		key, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimPrefix(secret, "whsec_"), "="))
		if err != nil || len(key) == 0 {
			return nil, fmt.Errorf("secret %d is not valid: %s", i+1, expected)
		}
		keys = append(keys, key)
	}
	return keys, nil
}

// sign returns the value of webhook-signature.
func (t *target) sign(id, timestamp string, body []byte) string {
	signatures := make([]string, len(t.keys))
	for i, key := range t.keys {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(id + "." + timestamp + "."))
		mac.Write(body)
		signatures[i] = "v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil))
	}
	return strings.Join(signatures, " ")
}

func (t *target) unreachable(err error) error {
	return fmt.Errorf("connect to the webhook at %s: %w", t.address, err)
}
