//go:build faults

package faults

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

const tokenLife = 4 * time.Second

var base64URL = base64.RawURLEncoding.EncodeToString

// tokenHeader starts every token, so a log without it has none.
var tokenHeader = base64URL([]byte(`{"alg":"RS256","kid":"k"}`))

func signToken(key *rsa.PrivateKey, audience string, life time.Duration) string {
	now := time.Now()
	signed := tokenHeader + "." + base64URL(fmt.Appendf(nil, `{"iss":"test","sub":"relay","aud":%q,"iat":%d,"exp":%d}`, audience, now.Unix(), now.Add(life).Unix()+1))
	digest := sha256.Sum256([]byte(signed))
	signature, _ := rsa.SignPKCS1v15(nil, key, crypto.SHA256, digest[:]) // the broker would refuse a bad one
	return signed + "." + base64URL(signature)
}

// The broker checks each token's signature, and ends a session when its token expires.
func TestKafkaLoginsOutliveTheirTokens(t *testing.T) {
	t.Parallel()
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	keys := newRotating(t, `{"keys":[{"kty":"RSA","kid":"k","alg":"RS256","use":"sig","e":"AQAB","n":"`+base64URL(key.N.Bytes())+`"}]}`)
	const listener, classes = "listener.name.token.oauthbearer.", "org.apache.kafka.common.security.oauthbearer."
	addr := freeAddr(t)
	node := own(t, testenv.StartKafka,
		"listeners=TOKEN://"+addr, "advertised.listeners=TOKEN://"+addr, "listener.security.protocol.map=TOKEN:SASL_PLAINTEXT",
		"sasl.enabled.mechanisms=OAUTHBEARER", "connections.max.reauth.ms=3600000",
		listener+"sasl.jaas.config="+classes+"OAuthBearerLoginModule required;",
		listener+"sasl.server.callback.handler.class="+classes+"OAuthBearerValidatorCallbackHandler",
		"sasl.oauthbearer.jwks.endpoint.url=file://"+string(keys), "sasl.oauthbearer.clock.skew.seconds=0",
		"sasl.oauthbearer.expected.issuer=test", "sasl.oauthbearer.expected.audience=kafka")
	if node.StandIn() {
		t.Skip("needs Apache Kafka itself")
	}
	bearer := []string{"RELAY_KAFKA_BROKERS=" + addr, "RELAY_KAFKA_SASL_MECHANISM=OAUTHBEARER", "RELAY_KAFKA_OAUTH_EXTENSIONS=logicalCluster=lkc-1,identityPoolId=pool-2"}

	t.Run("client credentials", func(t *testing.T) {
		t.Parallel()
		var down atomic.Bool
		var issued atomic.Int64
		issuer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, secret, _ := r.BasicAuth(); down.Load() || secret != password {
				w.WriteHeader(http.StatusServiceUnavailable)
				return
			}
			issued.Add(1)
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"access_token":%q,"expires_in":%.0f}`, signToken(key, r.FormValue("audience"), tokenLife), tokenLife.Seconds())
		}))
		t.Cleanup(issuer.Close)
		began := time.Now()
		outliveTokens(on(t, broker.NewKafka(node, nil)), down.Store, "answered 503", with(bearer,
			"RELAY_KAFKA_OAUTH_TOKEN_URL="+issuer.URL, "RELAY_KAFKA_OAUTH_AUDIENCE=kafka",
			"RELAY_KAFKA_OAUTH_CLIENT_ID=relay", "RELAY_KAFKA_OAUTH_CLIENT_SECRET_FILE="+string(newRotating(t, password+"\n"))))
		assert.LessOrEqual(t, issued.Load(), 2*int64(1+time.Since(began)/time.Second), "each process keeps its token for all its connections")
	})

	t.Run("file, with transactions", func(t *testing.T) {
		t.Parallel()
		file := newRotating(t, signToken(key, "kafka", tokenLife))
		var stale atomic.Bool
		done := make(chan struct{})
		t.Cleanup(func() { <-done })
		go func() {
			defer close(done)
			for ; t.Context().Err() == nil; time.Sleep(tokenLife / 8) {
				if !stale.Load() {
					file.set(t, signToken(key, "kafka", tokenLife)+"\n")
				}
			}
		}()
		outliveTokens(on(t, broker.NewKafka(node, nil)), stale.Store, "the token's life ends", with(bearer,
			"RELAY_KAFKA_OAUTH_TOKEN_FILE="+string(file), "RELAY_KAFKA_TRANSACTIONS=true", "RELAY_KAFKA_TRANSACTIONAL_ID=tokens"))
	})

	t.Run("the doctor on a refused token", func(t *testing.T) {
		t.Parallel()
		for _, side := range [][]string{{"RELAY_SINK=kafka"}, {"RELAY_SOURCE=kafka", "RELAY_CONSUMER=c", "RELAY_KAFKA_TOPICS=t"}} {
			doctor := exec.CommandContext(t.Context(), testenv.RelayBinary(t), "doctor")
			doctor.Env = with(with(bearer, side...), "RELAY_KAFKA_OAUTH_TOKEN="+signToken(key, "another", time.Hour))
			out, _ := doctor.CombinedOutput()
			assert.Regexp(t, `FAILURE .*invalid_token.*\n +Fix: .*RELAY_KAFKA_OAUTH_AUDIENCE`, string(out))
			assert.NotContains(t, string(out), tokenHeader)
		}
	})
}

// outliveTokens has rows flow through a relay and a receiver past a token's
// expiry, and then through a time in which there is no new token.
func outliveTokens(r *rig.Rig, withhold func(bool), cause string, settings []string) {
	t := r.T
	settings = with(settings, "RELAY_LOG_LEVEL=debug")
	relay := r.Start(with(settings, fewAttempts...)...)
	receiver := r.StartReceiver(with(settings, "RELAY_SOURCE=kafka", "RELAY_KAFKA_TOPICS="+r.Topic)...)
	received := func() {
		t.Helper()
		awaitTrue(r, "every row to be received", `SELECT (SELECT count(*) FROM inbox.parked) = (SELECT count(*) FROM outbox.messages)`)
	}
	flow(r)
	received()
	for expired := time.Now().Add(tokenLife + time.Second); time.Now().Before(expired); time.Sleep(50 * time.Millisecond) {
		r.Commit(rig.Spread(10, "k", 10)...)
	}
	r.Audit(0)
	received()

	withhold(true)
	relay.AwaitUnready(cause)
	receiver.AwaitUnready(cause)
	r.Commit(rig.Spread(100, "k", 10)...)
	withhold(false)
	flow(r)
	received()
	assert.Zero(t, r.Count(`attempts > 1`), "a failed login costs no attempt")
	for _, p := range []*rig.Relay{relay, receiver} {
		assert.NotContains(t, p.Log(), password)
		assert.NotContains(t, p.Log(), tokenHeader)
	}
}
