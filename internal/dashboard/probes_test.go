package dashboard

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/sinks"
)

type failing struct{ error }

func (f failing) Live() error  { return f.error }
func (f failing) Ready() error { return f.error }

func probed(err error) http.Handler {
	return New(Config{Service: failing{err}, Log: slog.New(slog.DiscardHandler), Token: func() (string, error) { return testToken, nil }}).Handler()
}

// ask makes no connection. Its request seems to come from the peer.
func ask(t *testing.T, site http.Handler, peer, address string, headers ...string) string {
	request, answer := httptest.NewRequestWithContext(t.Context(), http.MethodGet, address, nil), httptest.NewRecorder()
	request.RemoteAddr = peer
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	site.ServeHTTP(answer, request)
	assert.Equal(t, http.StatusServiceUnavailable, answer.Code)
	return answer.Body.String()
}

const here, away = "127.0.0.1:4000", "192.0.2.1:4000"

func TestProbesQuoteServersOnlyLocallyOrWithTheToken(t *testing.T) {
	t.Parallel()
	site := probed(errors.New("broker: topic 'private\x1b[2J' refused"))
	const whole = `broker: topic 'private\x1b[2J' refused` + "\n"
	for _, path := range []string{"/readyz", "/healthz"} {
		local := "http://localhost:9464" + path
		assert.Equal(t, whole, ask(t, site, here, local))
		assert.Equal(t, whole, ask(t, site, "[::1]:4000", "http://[::1]:9464"+path))
		assert.Equal(t, whole, ask(t, site, away, path, "Authorization", "bearer  "+testToken))
		for _, answer := range []string{
			ask(t, site, away, local),
			ask(t, site, away, local, "X-Forwarded-For", "127.0.0.1"),
			ask(t, site, away, path, "Authorization", "Bearer wrong"),
			ask(t, site, away, path, "Authorization", "Bearer"),
			ask(t, site, here, local, "X-Forwarded-For", "192.0.2.1"),
			ask(t, site, here, local, "Forwarded", "for=192.0.2.1"),
			ask(t, site, here, "http://relay.example.com"+path),
		} {
			assert.Regexp(t, "^broker: it is down .* start it", answer)
			assert.NotContains(t, answer, "private")
		}
	}
}

func TestProbesNameEachKindOfTrouble(t *testing.T) {
	t.Parallel()
	private := errors.New("private\ndestination \"private\": broker: private")
	for want, err := range map[string]error{
		`^destination "audit": database: it is down.*\nbroker: it has blocked.*\ndelivery: .*\n$`: errors.Join(fmt.Errorf(`destination "audit": %w`, errors.Join(
			fmt.Errorf("database: %w", private), fmt.Errorf("broker: %w: %w", sinks.ErrBlocked, private), fmt.Errorf("delivery: %w", private)))),
		"^database: .*`relay migrate`":         fmt.Errorf("database: private: %w", migrate.ErrOutdated),
		"^the database: .*locked":              fmt.Errorf("the database: %w", &pgconn.PgError{Code: "55P03", Message: "private"}),
		"^outbox: the relay has halted":        fmt.Errorf("outbox: %w", private),
		"^stalled for 1m5s publishing to the ": fmt.Errorf(`outbox "private/a": %w`, errors.New("stalled for 1m5s publishing to the broker")),
		"^broker: not reached yet\n$":          errors.New("broker: not reached yet"),
		"^something is failing":                private,
	} {
		answer := ask(t, probed(err), away, "/readyz")
		assert.Regexp(t, want, answer)
		assert.NotContains(t, answer, "private")
	}
}

func TestAProbeAndTheSignInShareTheirGuesses(t *testing.T) {
	t.Parallel()
	d := New(Config{Service: failing{errors.New("broker: private")}, Token: func() (string, error) { return testToken, nil }})
	ask(t, d.Handler(), away, "/readyz", "Authorization", "Bearer wrong")
	charged := 0
	for i := range d.gate.tokens.slots {
		if !d.gate.tokens.slots[i].busyUntil.IsZero() {
			charged++
		}
	}
	assert.Equal(t, 1, charged)
}
