package webhook

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/webhooktest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func fixed(url string, secrets ...string) func() (Endpoint, error) {
	return func() (Endpoint, error) { return Endpoint{URL: url, Secrets: secrets}, nil }
}

func open(t *testing.T, cfg Config) *Sink {
	s, err := New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

// pair returns a sink and its endpoint, which does what a message's topic says.
func pair(t *testing.T, cfg Config) (*Sink, *webhooktest.Endpoint) {
	e := webhooktest.New(t, nil)
	e.Handle(obey)
	cfg.Endpoint = fixed(e.URL, e.Secret)
	return open(t, cfg), e
}

// obey takes "hang", "hang up", or a status and perhaps a Retry-After.
func obey(w http.ResponseWriter, r webhooktest.Request) bool {
	topic := r.Header.Get(sinks.HeaderTopic)
	code, after, _ := strings.Cut(topic, " ")
	status, err := strconv.Atoi(code)
	switch {
	case topic == "hang":
		<-r.Context().Done()
		fallthrough
	case topic == "hang up":
		panic(http.ErrAbortHandler)
	case err == nil:
		w.Header().Set("Retry-After", after)
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(status)
	}
	return err == nil
}

func messages(topics ...string) (batch []sinks.Message) {
	for _, topic := range topics {
		batch = append(batch, sinks.Message{ID: uuid.NewString(), Topic: topic, Body: []byte(`{}`)})
	}
	return batch
}

func outcomes(results []sinks.Result) string {
	var names []string
	for _, r := range results {
		names = append(names, r.Outcome.String())
	}
	return strings.Join(names, " ")
}

func publish(t *testing.T, s *Sink, batch ...sinks.Message) string {
	return outcomes(s.Publish(t.Context(), batch))
}

// It uses TLS, without which Ready cannot tell a frozen link from an idle endpoint.
func TestConformance(t *testing.T) {
	t.Parallel()
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	sinktest.Run(t, sinktest.Harness{
		Tombstones: true, SingleLineHeaders: true, KeepsHeaderID: true, Refuses: true, Networked: true,
		New: func(t *testing.T) sinktest.Fixture {
			e := webhooktest.New(t, certs.ServerTLS())
			e.Handle(obey)
			link := testenv.NewProxy(t, e.Addr)
			sink := open(t, Config{Endpoint: fixed("https://"+link.Addr(), e.Secret), TLS: certs.ClientTLS(), Concurrency: 16})
			return sinktest.Fixture{Sink: sink, Topic: "orders", RefusedTopic: "422", Link: link, Receive: func(ctx context.Context) ([]sinks.Message, error) {
				arrived, err := e.Drain(ctx)
				for i, m := range arrived {
					if m.ContentType == guessType(m.Body) {
						arrived[i].ContentType = ""
					}
					for n, h := range m.Headers {
						m.Headers[n].Name = strings.Replace(h.Name, "mixed-case", "Mixed-Case", 1) // HTTP keeps no case
					}
				}
				return arrived, err
			}}
		},
		Invalid: map[string]func(*sinks.Message){
			"a header of two lines": func(m *sinks.Message) { m.Headers = []sinks.Header{{Name: "a", Value: "b\r\nc: d"}} },
			"a space in a name":     func(m *sinks.Message) { m.Headers = []sinks.Header{{Name: "a b", Value: "c"}} },
		},
	})
}

func TestSecretsRotateWithoutARestart(t *testing.T) {
	t.Parallel()
	e, next := webhooktest.New(t, nil), webhooktest.NewSecret()
	secrets := []string{e.Secret}
	s := open(t, Config{Endpoint: func() (Endpoint, error) { return Endpoint{URL: e.URL, Secrets: secrets}, nil }})
	for i, step := range []struct {
		secrets  []string
		old, new bool
	}{
		{[]string{e.Secret}, true, false},
		{[]string{next, e.Secret}, true, true},
		{[]string{strings.TrimRight(strings.TrimPrefix(next, "whsec_"), "=")}, false, true},
	} {
		secrets = step.secrets
		require.NoError(t, s.Ready(t.Context()))
		publish(t, s, messages("a")...)
		r := e.Requests()[i]
		assert.Equal(t, []bool{step.old, step.new}, []bool{r.VerifiedBy(e.Secret), r.VerifiedBy(next)}, "step %d", i)
	}
	secrets = []string{next, "whsec_hunter2!"}
	assert.EqualError(t, s.Ready(t.Context()), "secret 2 is not valid: expected whsec_ and base64, as from `echo whsec_$(openssl rand -base64 32)`")
}

func TestBadSettingsAreNamedAndNotQuoted(t *testing.T) {
	t.Parallel()
	good := []string{webhooktest.NewSecret()}
	check := func(want string, e Endpoint, config *tls.Config) {
		_, err := New(Config{Endpoint: func() (Endpoint, error) { return e, nil }, TLS: config})
		require.ErrorContains(t, err, want, "%+v", e)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	for _, url := range []string{
		"", "localhost/hunter2", "ftp://localhost/hunter2", "https:///hunter2", "http://localhost:99999/hunter2", "http://localhost/%hunter2",
		"http://u:hunter2/x@localhost", "http://hunter2:12/x@localhost", "http://localhost/a#hunter2", "http://localhost/hunter2 # prod",
	} {
		check("the URL is not valid", Endpoint{URL: url, Secrets: good}, nil)
	}
	check("no secret", Endpoint{URL: "http://localhost"}, nil)
	check("secret 1", Endpoint{URL: "http://localhost", Secrets: []string{"whsec_"}}, nil)
	check("secret 1", Endpoint{URL: "http://localhost", Secrets: []string{"whsk_hunter2"}}, nil)
	check("only one", Endpoint{URL: "http://u:hunter2@localhost", Secrets: good, Authorization: "Bearer hunter2"}, nil)
	check("one line", Endpoint{URL: "http://localhost", Secrets: good, Authorization: "Bearer\nhunter2"}, nil)
	check("not encrypted", Endpoint{URL: "http://localhost/hunter2", Secrets: good}, &tls.Config{})
}

func TestARowCannotSteerOrVouchForItsRequest(t *testing.T) {
	t.Parallel()
	e := webhooktest.New(t, nil)
	s := open(t, Config{Endpoint: fixed("http://user:p%40ss@"+e.Addr+"/in?k=v", e.Secret)})
	batch := messages("../forged?forged")
	batch[0].Exchange, batch[0].Headers = "forged", []sinks.Header{{Name: "Tenant", Value: "a"}, {Name: "tenant", Value: "b"}}
	for name := range strings.FieldsSeq(`Host AUTHORIZATION Proxy-Authorization Cookie Connection Keep-Alive TE Trailer Transfer-Encoding Upgrade
		Expect Content-Length Webhook-Id webhook-signature Webhook-Timestamp webhook-other webhook_id svix-id Idempotency-Key User-Agent
		Forwarded X-Forwarded-Host X-Original-URL X-HTTP-Method-Override outbox-topic outbox-key outbox-type outbox-encoding`) {
		batch[0].Headers = append(batch[0].Headers, sinks.Header{Name: name, Value: "forged"})
	}
	require.Equal(t, "confirmed", publish(t, s, batch...))
	r := e.Requests()[0]
	user, password, _ := r.BasicAuth()
	assert.Equal(t, []string{e.Addr, "/in?k=v", "user", "p@ss"}, []string{r.Host, r.RequestURI, user, password})
	assert.Equal(t, []string{"a", "b"}, r.Header.Values("tenant"))
	assert.Equal(t, []string{batch[0].Topic}, r.Header.Values(sinks.HeaderTopic))
	r.Header.Del(sinks.HeaderTopic)
	assert.NotContains(t, fmt.Sprint(r.Header), "forged")
}

func TestWhatHTTPCannotCarryIsInvalidAndNamed(t *testing.T) {
	t.Parallel()
	s, e := pair(t, Config{})
	for want, m := range map[string]sinks.Message{
		`header name "größe"`: {Headers: []sinks.Header{{Name: "größe"}}},
		`header name ""`:      {Headers: []sinks.Header{{}}},
		`header name "a:\n"`:  {Headers: []sinks.Header{{Name: "a:\n"}}},
		`header "Note" has`:   {Headers: []sinks.Header{{Name: "Note", Value: "a\nb"}}},
		"the key has":         {Key: "a\x7f", HasKey: true},
		"the topic has":       {Topic: "a\r"},
		"the type has":        {Type: "\x1b"},
		"content_type has":    {ContentType: "a\n"},
	} {
		result := s.Publish(t.Context(), []sinks.Message{m})[0]
		assert.Equal(t, sinks.Invalid, result.Outcome, want)
		assert.ErrorContains(t, result.Err, want)
	}
	assert.Empty(t, e.Requests())
}

func TestTheContentTypeIsGivenOrGuessed(t *testing.T) {
	t.Parallel()
	s, e := pair(t, Config{})
	given := []sinks.Header{{Name: "Content-Type", Value: "text/csv"}}
	for want, m := range map[string]sinks.Message{
		"[application/json]":         {Body: []byte(`{"a": 1}`)},
		"[application/octet-stream]": {Body: []byte(`{"a"`)},
		"[]":                         {},
		"[text/csv]":                 {Body: []byte("1"), Headers: given},
		"[text/plain]":               {Body: []byte("1"), Headers: given, ContentType: "text/plain"},
	} {
		m.ID = want
		require.Equal(t, "confirmed", publish(t, s, m))
	}
	for _, r := range e.Requests() {
		assert.Equal(t, r.ID, fmt.Sprint(r.Header.Values("Content-Type")))
	}
}

func TestInspectSendsNoRequest(t *testing.T) {
	t.Parallel()
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	e := webhooktest.New(t, certs.ServerTLS())
	inspect := func(cfg Config, topic string, patterns ...string) {
		sinktest.Finds(t, open(t, cfg), []sinks.Route{{Topic: topic}}, patterns...)
	}
	inspect(Config{Endpoint: fixed(e.URL+"/hunter2", e.Secret), TLS: certs.ClientTLS()}, "a", `^ok endpoint: https://`+e.Addr+` takes`)
	inspect(Config{Endpoint: fixed(e.URL, e.Secret, "whsec_c2hvcnQ=")}, "a\n",
		`^failure endpoint: .*unknown authority.*RELAY_WEBHOOK_TLS_CA_FILE`, `^warning secret: secret 2 has under 24`, `^failure topic: "a\\n"`)
	assert.Empty(t, e.Requests())

	// Nothing is dialled, so the name need not exist.
	s := open(t, Config{Endpoint: fixed("http://shop.invalid/hunter2", e.Secret)})
	s.transport.Proxy, s.transport.DialContext = nil, func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("refused")
	}
	sinktest.Finds(t, s, nil, `^failure endpoint: connect to the webhook at shop.invalid:80: refused; Start`, `^warning encryption`)
}
