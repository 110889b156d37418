package main

import (
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// viaProxy asks as a reverse proxy on this machine would.
func (p *process) viaProxy(path, token string) string {
	addr := regexp.MustCompile(`addr\W+([\d.:]+)`).FindStringSubmatch(p.stderr.String())[1]
	request, err := http.NewRequestWithContext(p.t.Context(), http.MethodGet, "http://"+addr+path, nil)
	require.NoError(p.t, err)
	request.Header.Set("X-Forwarded-For", "192.0.2.1")
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := (&http.Client{Timeout: time.Minute}).Do(request)
	require.NoError(p.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(p.t, err)
	return response.Status + " " + string(body)
}

func TestStrangersLearnTheKindOfTroubleButNoName(t *testing.T) {
	t.Parallel()
	const token = "a-token-for-the-probes"
	closed, working := closedAddress(t), "RELAY_DATABASE_URL="+testenv.SharedPostgres(t).NewOutbox(t)
	down := "RELAY_DATABASE_URL=postgres://private_role@" + closed + "/private_db"
	for _, c := range []struct{ command, settings, want string }{
		{"run", down, "database: it is down"},
		{"run", down + " RELAY_MAX_CONNECTIONS=10", "database: it is down"},
		{"run", working, "broker: it is down"},
		{"run", working + " RELAY_SCHEMA=out*", `destination "default": broker: it is down`},
		{"receive", down, "the database: it is down"},
		{"receive", working, "the broker: it cannot be read"},
	} {
		p := start(t, c.command, append(strings.Fields(c.settings), "RELAY_ADMIN_TOKEN="+token, "RELAY_RABBITMQ_URL=amqp://"+closed+"/private_vhost",
			"RELAY_SINK=rabbitmq", "RELAY_SOURCE=rabbitmq", "RELAY_CONSUMER=billing", "RELAY_RABBITMQ_QUEUE=private_queue")...)
		p.serves("/readyz", closed)
		assert.Contains(t, p.viaProxy("/readyz", token), closed, c)
		assert.Contains(t, p.viaProxy("/readyz", ""), "503 Service Unavailable "+c.want, c)
		assert.Contains(t, p.viaProxy("/", ""), "200 OK", c)
		for _, path := range []string{"/readyz", "/healthz", "/", "/dead"} {
			assert.NotRegexp(t, `private_|127\.0\.0\.1`, p.viaProxy(path, "wrong"), "%s of %v", path, c)
		}
	}
}
