package kafkaauth

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
)

// issuer numbers its tokens.
type issuer struct {
	*bearer
	t           *testing.T
	life, delay time.Duration
	err         error
	asked       int
}

func withIssuer(t *testing.T, life time.Duration, test func(*testing.T, *issuer)) {
	synctest.Test(t, func(t *testing.T) {
		i := &issuer{t: t, life: life}
		i.bearer = &bearer{fetch: func(context.Context) (string, time.Time, error) {
			i.asked++
			time.Sleep(i.delay)
			return fmt.Sprint(i.asked), time.Now().Add(i.life), i.err
		}}
		test(t, i)
	})
}

// login returns the token that was sent. A broker's challenge is its refusal.
func (i *issuer) login(challenge string) (string, error) {
	session, first, err := i.Authenticate(i.t.Context(), "broker:9092")
	if err != nil {
		return "", err
	}
	_, _, err = session.Challenge([]byte(challenge))
	return strings.TrimPrefix(strings.Split(string(first), "\x01")[1], "auth=Bearer "), err
}

func (i *issuer) sends(want, challenge string) {
	i.t.Helper()
	token, err := i.login(challenge)
	assert.NoError(i.t, err)
	assert.Equal(i.t, want, token)
}

func jwt(expires time.Time) string {
	return "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, expires.Unix())) + ".c2ln"
}

func TestConnectionsShareATokenForHalfItsLife(t *testing.T) {
	withIssuer(t, time.Hour, func(_ *testing.T, i *issuer) {
		i.delay = time.Second
		var all sync.WaitGroup
		for range 32 {
			all.Go(func() { i.sends("1", "") })
		}
		all.Wait()
		time.Sleep(29 * time.Minute)
		i.sends("1", "")
		time.Sleep(time.Minute)
		i.sends("2", "")
	})
}

func TestATokenOutlastsItsIssuerButIsNotSentInItsLastSecond(t *testing.T) {
	withIssuer(t, time.Hour, func(t *testing.T, i *issuer) {
		i.sends("1", "")
		i.err = &net.OpError{Op: "dial", Err: errors.New("refused")}
		time.Sleep(time.Hour - 2*time.Second)
		for range 10 {
			i.sends("1", "")
		}
		assert.Equal(t, 2, i.asked, "a failure is remembered")

		time.Sleep(time.Second)
		_, err := i.login("")
		require.ErrorContains(t, err, "dial: refused")
		assert.ErrorIs(t, err, kerr.SaslAuthenticationFailed)
		assert.NotErrorIs(t, err, i.err, "the client would take it for the broker's")

		i.err = nil
		time.Sleep(failurePause)
		i.sends("4", "")
	})
}

func TestARefusedTokenIsReplacedButNotAtEveryLogin(t *testing.T) {
	withIssuer(t, time.Hour, func(_ *testing.T, i *issuer) {
		for range doubtLimit / time.Second {
			i.sends("1", `{"status":"invalid_token"}`)
			time.Sleep(time.Second)
		}
		i.sends("2", "")
		time.Sleep(time.Minute)
		i.sends("2", "")
	})
}

func TestASlowIssuerIsNamedAndItsTokenServesTheNextLogin(t *testing.T) {
	withIssuer(t, time.Hour, func(t *testing.T, i *issuer) {
		i.delay = loginPatience + time.Second
		_, err := i.login("")
		require.ErrorContains(t, err, "has not answered")
		assert.Contains(t, Fix(OAuthBearer, err), "RELAY_KAFKA_OAUTH_TOKEN_URL")
		i.sends("1", "")
	})
}

func TestATokensOwnExpiry(t *testing.T) {
	withIssuer(t, 0, func(t *testing.T, i *issuer) {
		var token string
		var expires time.Time
		i.fetch = func(context.Context) (string, time.Time, error) { return token, expires, nil }

		token = jwt(time.Now().Add(time.Second))
		_, err := i.login("")
		require.ErrorContains(t, err, "life ends at 2000-01-01T00:00:01Z")
		for _, token = range []string{jwt(time.Now().Add(time.Hour)), "opaque", "not.a.jwt"} {
			i.sends(token, "") // with no expiry from its source, none is kept
		}

		token, expires = jwt(time.Now().Add(10*time.Second)), time.Now().Add(time.Hour)
		i.sends(token, "")
		time.Sleep(5 * time.Second)
		token = jwt(time.Now().Add(-time.Hour)) // as it looks when our clock is ahead
		i.sends(token, "")
	})
}
