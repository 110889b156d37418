package servicebus

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/servicebustest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func open(t *testing.T, cfg Config) *Sink {
	s, err := New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func message(body string) sinks.Message {
	return sinks.Message{ID: uuid.NewString(), Topic: servicebustest.Queue, Body: []byte(body)}
}

func requireOutcomes(t *testing.T, s *Sink, want string, batch ...sinks.Message) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	results := s.Publish(ctx, batch)
	for i, outcome := range strings.Fields(want) {
		require.Equal(t, outcome, results[i].Outcome.String(), "%s: %v", batch[i].Body, results[i].Err)
	}
}

func TestConformance(t *testing.T) {
	sinktest.Run(t, sinktest.Harness{
		Refuses: true, NoRoute: true, Networked: true,
		New: func(t *testing.T) sinktest.Fixture {
			p := servicebustest.NewPeer(t, nil)
			link := testenv.NewProxy(t, p.Addr)
			s := open(t, Config{ConnectionString: servicebustest.ConnectionString(link.Addr())})
			return sinktest.Fixture{Sink: s, Topic: servicebustest.Queue, RefusedTopic: "absent", Receive: p.Drain, Link: link}
		},
		Invalid: map[string]func(*sinks.Message){
			"oversize":    func(m *sinks.Message) { m.Body = make([]byte, servicebustest.MaxMessageSize) },
			"long header": func(m *sinks.Message) { m.Headers[0].Value = strings.Repeat("x", 32<<10) },
		},
	})
}

func TestMessageAndSessionIDs(t *testing.T) {
	p := servicebustest.NewPeer(t, nil)
	s := open(t, Config{ConnectionString: servicebustest.ConnectionString(p.Addr) + ";EntityPath=" + servicebustest.Queue})
	m := message("")
	m.Topic = "any topic"
	for _, c := range []struct{ key, replay, session, suffix string }{
		{"order-7", "", "order-7", ""},
		{"order-7", "2", "order-7", "-replay-2"},
		{"", "", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855", ""},
	} {
		m.Key, m.HasKey, m.Headers = c.key, true, nil
		if c.replay != "" {
			m.Headers = []sinks.Header{{Name: sinks.HeaderReplay, Value: c.replay}}
		}
		requireOutcomes(t, s, "confirmed", m)
		got := p.Take()[0]
		assert.Equal(t, []any{m.ID + c.suffix, c.session, m.ID, m.Topic},
			[]any{got.Properties.MessageID, *got.Properties.GroupID, got.ApplicationProperties["id"], got.ApplicationProperties["outbox-topic"]})
	}
}

func TestRejectionsBecomeOutcomes(t *testing.T) {
	s := open(t, Config{ConnectionString: servicebustest.ConnectionString(servicebustest.NewPeer(t, nil).Addr)})
	for condition, want := range map[string]string{
		"com.microsoft:server-busy": "pushed_back", "amqp:resource-limit-exceeded": "pushed_back",
		"amqp:unauthorized-access": "pushed_back", "com.microsoft:entity-disabled": "refused", "amqp:not-allowed": "refused",
		"amqp:link:message-size-exceeded": "pushed_back", "com.microsoft:timeout": "unknown", "amqp:internal-error": "unknown",
		"com.microsoft:argument-error": "refused", "com.microsoft:argument-out-of-range": "refused", "amqp:not-found": "refused",
		"amqp:decode-error": "refused", "amqp:invalid-field": "refused", "amqp:not-implemented": "refused", "never:seen": "refused",
		"com.microsoft:operation-cancelled": "unknown", "amqp:connection:forced": "unknown", "amqp:link:detach-forced": "unknown",
	} {
		requireOutcomes(t, s, "confirmed "+want+" confirmed", message("a"), message("reject:"+condition), message("b"))
	}
}

func TestAnUnlistedRejectionOfEveryMessageCostsNoAttempt(t *testing.T) {
	s := open(t, Config{ConnectionString: servicebustest.ConnectionString(servicebustest.NewPeer(t, nil).Addr)})
	requireOutcomes(t, s, "pushed_back pushed_back", message("reject:never:seen"), message("reject:never:seen"))
}

func TestADetachForAnUnlistedReasonCostsNoAttempt(t *testing.T) {
	s := open(t, Config{ConnectionString: servicebustest.ConnectionString(servicebustest.NewPeer(t, nil).Addr)})
	batch := slices.Repeat([]sinks.Message{message("a")}, 2*maxInFlight)
	batch[len(batch)-1] = message("detach:never:seen")
	results := s.Publish(t.Context(), batch)
	require.ErrorContains(t, results[len(batch)-1].Err, "never:seen")
	for _, r := range results {
		require.NotEqual(t, sinks.Refused, r.Outcome, r.Err)
	}
}

func TestAMessageThatIsHandedBackIsNotConfirmed(t *testing.T) {
	s := open(t, Config{ConnectionString: servicebustest.ConnectionString(servicebustest.NewPeer(t, nil).Addr)})
	for _, body := range []string{"release", "modify"} {
		requireOutcomes(t, s, "unknown", message(body))
		requireOutcomes(t, s, "confirmed", message("a"))
	}
}

func TestTheSDKRepeatsNoAtMostOnceMessageAfterADetach(t *testing.T) {
	p := servicebustest.NewPeer(t, nil)
	s := open(t, Config{ConnectionString: servicebustest.ConnectionString(p.Addr)})
	for once, copies := range map[bool]int{false: 2, true: 1} {
		m := message("detach")
		m.AtMostOnce = once
		requireOutcomes(t, s, "unknown", m)
		assert.Len(t, p.Take(), copies)
	}
}

type staticToken string

func (s staticToken) GetToken(context.Context, policy.TokenRequestOptions) (azcore.AccessToken, error) {
	return azcore.AccessToken{Token: string(s), ExpiresOn: time.Now().Add(time.Hour)}, nil
}

func TestIdentityOverTLSAndInspect(t *testing.T) {
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	cfg := Config{Namespace: servicebustest.NewPeer(t, certs.ServerTLS()).Addr, Credential: staticToken("dummy"), TLS: certs.ClientTLS()}
	s := open(t, cfg)
	requireOutcomes(t, s, "confirmed", message("a"))
	sinktest.Finds(t, s, nil, `^ok login`)
	sinktest.Finds(t, s, []sinks.Route{{Topic: servicebustest.Queue}, {Topic: "absent"}}, `^failure entity: "absent".*Create`, `^ok entity`)

	cfg.Credential = staticToken("wrong")
	requireOutcomes(t, open(t, cfg), "pushed_back", message("a"))
	sinktest.Finds(t, open(t, cfg), nil, `^warning login`)
	cfg.Entity = servicebustest.Queue
	requireOutcomes(t, open(t, cfg), "unknown", message("a"))
	require.Error(t, open(t, cfg).Ready(t.Context()))
	sinktest.Finds(t, open(t, cfg), nil, `^failure login: .*unauthorized`)
}

func TestBadConnectionStringsAreNotQuoted(t *testing.T) {
	for _, text := range []string{"", "hunter2", "SharedAccessKey=hunter2", "Endpoint=sb://127.0.0.1;UseDevelopmentEmulator=hunter2"} {
		_, err := New(Config{ConnectionString: text})
		require.ErrorContains(t, err, "expected")
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

// It leaves two messages in the entity, or three without duplicate detection.
func TestYourOwnNamespace(t *testing.T) {
	cfg := Config{ConnectionString: os.Getenv("TEST_SERVICEBUS_CONNECTION_STRING"), Entity: os.Getenv("TEST_SERVICEBUS_ENTITY")}
	if cfg.ConnectionString == "" || cfg.Entity == "" {
		t.Skip("set TEST_SERVICEBUS_CONNECTION_STRING and TEST_SERVICEBUS_ENTITY to send to Azure")
	}
	s, m := open(t, cfg), message("a test of Outbox Relay")
	sinktest.Finds(t, s, nil, `^ok entity`)
	requireOutcomes(t, s, "confirmed", m)
	requireOutcomes(t, s, "confirmed", m)
	m.Headers = []sinks.Header{{Name: sinks.HeaderReplay, Value: "1"}}
	requireOutcomes(t, s, "confirmed", m)
}
