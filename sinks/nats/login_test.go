package nats

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nkeys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/natstest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

type identity struct {
	nkeys.KeyPair
	public, seed string
}

func newIdentity(t *testing.T, kind nkeys.PrefixByte) identity {
	pair, err := nkeys.CreatePair(kind)
	require.NoError(t, err)
	public, _ := pair.PublicKey()
	seed, _ := pair.Seed()
	return identity{pair, public, string(seed)}
}

// issue signs a JWT as nsc does.
func (i identity) issue(t *testing.T, subject identity, kind, claims string) string {
	encode := base64.RawURLEncoding.EncodeToString
	text := encode([]byte(`{"typ":"JWT","alg":"ed25519-nkey"}`)) + "." + encode(fmt.Appendf(nil,
		`{"iat":1,"iss":%q,"sub":%q,"nats":{"type":%q,"version":2%s}}`, i.public, subject.public, kind, claims))
	signature, err := i.Sign([]byte(text))
	require.NoError(t, err)
	return text + "." + encode(signature)
}

func credsOf(jwt, seed string) string {
	return "-----BEGIN NATS USER JWT-----\n" + jwt + "\n------END NATS USER JWT------\n\n" +
		"-----BEGIN USER NKEY SEED-----\n" + seed + "\n------END USER NKEY SEED------\n"
}

func TestLogins(t *testing.T) {
	t.Parallel()
	user, stranger := newIdentity(t, nkeys.PrefixByteUser), newIdentity(t, nkeys.PrefixByteUser)
	operator, account, system := newIdentity(t, nkeys.PrefixByteOperator), newIdentity(t, nkeys.PrefixByteAccount), newIdentity(t, nkeys.PrefixByteAccount)
	const unlimited = `"subs":-1,"data":-1,"payload":-1`
	jwt := account.issue(t, user, "user", ","+unlimited)
	accounts := fmt.Sprintf("operator: %s\nsystem_account: %s\nresolver: MEMORY\nresolver_preload: {%[2]s: %s, %s: %s}",
		operator.issue(t, operator, "operator", ""), system.public, operator.issue(t, system, "account", ""), account.public,
		operator.issue(t, account, "account", `,"limits":{`+unlimited+`,"conn":-1,"disk_storage":-1,"streams":-1}`))

	for name, c := range map[string]struct {
		conf, inURL string
		good, bad   Login
	}{
		"password": {`authorization { user: u, password: "hunter2,@/" }`, "u:hunter2%2C%40%2F@", Login{User: "u", Password: "hunter2,@/"}, Login{User: "u", Password: "hunter3"}},
		"token":    {`authorization { token: hunter2 }`, "hunter2@", Login{Token: "hunter2"}, Login{Token: "hunter3"}},
		"nkey":     {`authorization { users: [{nkey: ` + user.public + `}] }`, "", Login{NKey: " " + user.seed + "\r\n"}, Login{NKey: stranger.seed}},
		"creds":    {accounts, "", Login{Creds: strings.ReplaceAll(credsOf(jwt, user.seed), "\n", "\r\n")}, Login{Creds: credsOf(jwt, stranger.seed)}},
	} {
		t.Run(name, func(t *testing.T) {
			server := startServer(t, testenv.JetStream, c.conf)
			option, err := c.good.option()
			require.NoError(t, err)
			stream := natstest.NewStream(t, natstest.Connect(t, server.URL(), option), jetstream.StreamConfig{})

			login := c.bad
			s := open(t, Config{URL: server.URL(), Login: func() (Login, error) { return login, nil }})
			result := publish(t, s, message(stream.Topic))[0]
			requireResult(t, result, sinks.Unknown, "Authorization Violation")
			assert.NotRegexp(t, "hunter|eyJ|SU[A-Z]", result.Err.Error())
			sinktest.Finds(t, s, nil, "^failure login: .*Correct RELAY_NATS_USERNAME")

			login = c.good // as when its file is replaced
			requireSent(t, s, message(stream.Topic))
			if c.inURL != "" {
				s := open(t, Config{URL: "nats://" + c.inURL + server.Addr()})
				requireSent(t, s, message(stream.Topic))
				sinktest.Finds(t, s, nil, `^ok login: NATS [\d.]+ at `+server.Addr()+",")
				assert.NotContains(t, open(t, Config{URL: "nats://x" + c.inURL + server.Addr()}).Ready(t.Context()).Error(), "hunter")
			}
		})
	}
}

func TestTLS(t *testing.T) {
	t.Parallel()
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	port, err := testenv.FreePort()
	require.NoError(t, err)
	files := fmt.Sprintf("tls { cert_file: %q, key_file: %q, ca_file: %q, verify: true, timeout: 60 }", certs.ServerCertFile, certs.ServerKeyFile, certs.CAFile)
	server := startServer(t, testenv.JetStream, files, fmt.Sprintf(`websocket { listen: "127.0.0.1:%d", %s }`, port, files))
	stream := natstest.NewStream(t, natstest.Connect(t, server.URL(), nats.Secure(certs.ClientTLS())), jetstream.StreamConfig{})
	for _, url := range []string{"tls://" + server.Addr(), server.URL(), fmt.Sprint("wss://127.0.0.1:", port)} {
		requireSent(t, open(t, Config{URL: url, TLS: certs.ClientTLS()}), message(stream.Topic))
	}
	require.ErrorContains(t, open(t, Config{URL: server.URL()}).Ready(t.Context()), "certificate")
	require.Error(t, open(t, Config{URL: server.URL(), TLS: &tls.Config{RootCAs: certs.ClientTLS().RootCAs}}).Ready(t.Context()))

	plain := testenv.SharedNATS(t)
	require.ErrorIs(t, open(t, Config{URL: plain.URL(), TLS: certs.ClientTLS()}).Ready(t.Context()), nats.ErrSecureConnWanted)
	require.ErrorIs(t, open(t, Config{URL: "tls://" + plain.Addr()}).Ready(t.Context()), nats.ErrSecureConnWanted)
	require.ErrorContains(t, open(t, Config{URL: plain.URL(), TLSFirst: true}).Ready(t.Context()), "TLS handshake")
}

func TestPermissions(t *testing.T) {
	t.Parallel()
	server := startServer(t, "jetstream { store_dir: data, domain: hub }", `authorization { users: [
		{user: admin, password: p}
		{user: relay, password: p, permissions: {publish: {deny: ["orders.secret.>"]}, subscribe: "_INBOX_relay.>"}}
		{user: narrow, password: p, permissions: {publish: ["orders.>", "nowhere"]}}
	] }`)
	stream := natstest.NewStream(t, natstest.Connect(t, "nats://admin:p@"+server.Addr()), jetstream.StreamConfig{Subjects: []string{"orders"}})
	relay := Config{URL: server.URL(), Login: as(Login{User: "relay", Password: "p"}), Domain: "hub"}
	sinktest.Finds(t, open(t, relay), nil, "^failure login: .*may not subscribe.*RELAY_NATS_INBOX_PREFIX")

	relay.InboxPrefix = "_INBOX_relay"
	batch := []sinks.Message{message("orders.secret.a"), message("orders.a"), message(`orders.secret."注'`), message("orders.secret.a"), message("nowhere")}
	results := publish(t, open(t, relay), batch...)
	for _, i := range []int{0, 2, 3} {
		requireNoRoute(t, results[i], "permissions violation")
	}
	requireResult(t, results[1], sinks.Confirmed, "")
	requireNoRoute(t, results[4], "no stream takes")
	assert.Equal(t, []string{batch[1].ID}, stored(t, stream))

	relay.Domain = "elsewhere"
	require.ErrorIs(t, open(t, relay).Ready(t.Context()), errDisabled)

	narrow := open(t, Config{URL: "nats://narrow:p@" + server.Addr()})
	results = publish(t, narrow, message("orders.a"), message("nowhere"))
	requireResult(t, results[0], sinks.Confirmed, "")
	requireNoRoute(t, results[1], "may not publish to $JS.API.STREAM.NAMES")
	sinktest.Finds(t, narrow, []sinks.Route{{Topic: "orders.a"}}, "^ok login", "^warning jetstream: the streams cannot be checked")
}

func TestMistakesInTheSettingsQuoteNoSecret(t *testing.T) {
	const url = "nats://localhost"
	seed := newIdentity(t, nkeys.PrefixByteUser).seed
	for _, c := range []struct {
		cfg  Config
		want string
	}{
		{Config{URL: " , "}, "expected a URL"},
		{Config{URL: url + ",http://u:hunter2@host"}, "URL 2 is not valid"},
		{Config{URL: "nats://u:hunter2#@host"}, "URL 1 is not valid"},
		{Config{URL: "nats://hunter2/x@host"}, "URL 1 is not valid"},
		{Config{URL: "nats://hunter2,x@host"}, "URL 2 is not valid"},
		{Config{URL: "nats://hunter2@host", Login: as(Login{Token: "hunter2"})}, "expected only one"},
		{Config{URL: url, Login: as(Login{User: "u", Token: "hunter2"})}, "expected only one"},
		{Config{URL: url, Login: as(Login{Password: "hunter2"})}, "no user"},
		{Config{URL: url, Login: as(Login{Creds: seed})}, "creds are not valid"},
		{Config{URL: url, Login: as(Login{NKey: "hunter2"})}, "nkey is not valid"},
		{Config{URL: url, InboxPrefix: "_INBOX.>"}, "inbox prefix"},
		{Config{URL: url, Domain: "a.b"}, "domain"},
	} {
		_, err := New(c.cfg)
		require.ErrorContains(t, err, c.want)
		assert.NotRegexp(t, "hunter2|"+seed, err.Error())
	}
}
