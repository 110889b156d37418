package kafkaauth

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"golang.org/x/sync/singleflight"

	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

const (
	// A login gives up before the request that waits for it, and so can name the
	// cause. The fetch goes on, and a later login takes its token.
	loginPatience, fetchTimeout = 4 * time.Second, 15 * time.Second
	// failurePause keeps many connections from each asking an issuer that is in trouble.
	failurePause = time.Second
	// doubtLimit is how long logins may fail with a token before it is replaced.
	doubtLimit = 5 * time.Second
	// leastLife is how long before a session's end the client logs in again. With
	// a token that has less left, it would do so for every request.
	leastLife = time.Second
)

// bearer is OAUTHBEARER with one token for all connections.
type bearer struct {
	fetch      func(context.Context) (string, time.Time, error)
	extensions map[string]string
	fetching   singleflight.Group

	mu      sync.Mutex
	token   string
	expires time.Time // zero if unknown
	err     error     // of the latest fetch
	renewAt time.Time
	doubted time.Time // when the first login since the last good one began
}

func (*bearer) Name() string { return "OAUTHBEARER" }

func (b *bearer) Authenticate(ctx context.Context, host string) (sasl.Session, []byte, error) {
	token, err := b.get(ctx)
	if err != nil {
		return nil, nil, remedy.With(noToken(err.Error()), remedy.Of(err))
	}
	s, first, err := oauth.Auth{Token: token, Extensions: b.extensions}.AsMechanism().Authenticate(ctx, host)
	return session{s, b}, first, err
}

// noToken is a failed login to the client. It keeps only its cause's text, since
// the client would take the issuer's network errors for the broker's.
type noToken string

func (e noToken) Error() string      { return "no token to log in with: " + string(e) }
func (noToken) Is(target error) bool { return target == kerr.SaslAuthenticationFailed }

var errSlow = remedy.With(fmt.Errorf("its issuer has not answered in %s", loginPatience),
	"Check that this machine can reach RELAY_KAFKA_OAUTH_TOKEN_URL, or the source of its AWS credentials.")

func (b *bearer) get(ctx context.Context) (string, error) {
	var slow error
	select {
	case <-b.fetching.DoChan("", func() (any, error) { b.renew(context.WithoutCancel(ctx)); return nil, nil }):
	case <-time.After(loginPatience):
		slow = errSlow
	case <-ctx.Done():
		return "", ctx.Err()
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	err := b.err
	if slow != nil {
		err = slow
	}
	switch {
	case time.Until(b.expires) > leastLife: // it outlasts its issuer's trouble
	case err != nil:
		return "", err
	case !b.expires.IsZero():
		return "", remedy.With(fmt.Errorf("the token's life ends at %s", b.expires.UTC().Format(time.RFC3339)),
			"Renew the token some seconds before it expires, and check this machine's clock.")
	}
	if b.doubted.IsZero() {
		b.doubted = time.Now()
	}
	return b.token, nil
}

// renew fetches a token, if one is due.
func (b *bearer) renew(ctx context.Context) {
	b.mu.Lock()
	due := !time.Now().Before(b.renewAt) || !b.doubted.IsZero() && time.Since(b.doubted) >= doubtLimit
	b.mu.Unlock()
	if !due {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	token, expires, err := b.fetch(ctx)
	if err == nil && token == "" {
		err = errors.New("the token is empty")
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	if b.err, b.doubted = err, (time.Time{}); err != nil {
		b.renewAt = now.Add(failurePause)
		return
	}
	b.token, b.expires, b.renewAt = token, expires, now
	// The broker goes by the token's own expiry. One that seems past, against the issuer's word, shows that our clock is off.
	if own := expiryOf(token); expires.IsZero() || own.After(now) && own.Before(expires) {
		b.expires = own
	}
	if !expires.IsZero() {
		b.renewAt = now.Add(max(b.expires.Sub(now)/2, failurePause))
	}
}

// expiryOf returns zero for a token that is no JWT.
func expiryOf(token string) time.Time {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return time.Time{}
	}
	var claims struct{ Exp float64 }
	payload, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(parts[1], "="))
	if err != nil || json.Unmarshal(payload, &claims) != nil || claims.Exp <= 0 || claims.Exp > 1e12 {
		return time.Time{}
	}
	return time.UnixMilli(int64(claims.Exp * 1000))
}

// session notes a login that succeeds. The client tells it of none that fails.
type session struct {
	sasl.Session
	bearer *bearer
}

func (s session) Challenge(challenge []byte) (done bool, answer []byte, err error) {
	if done, answer, err = s.Session.Challenge(challenge); done {
		s.bearer.mu.Lock()
		defer s.bearer.mu.Unlock()
		s.bearer.doubted = time.Time{}
	}
	return done, answer, err
}
