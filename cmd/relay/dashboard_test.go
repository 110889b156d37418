package main

import (
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestDashboardOfARunningRelay(t *testing.T) {
	const token = "a-token-from-a-file"
	database, tokenFile := testenv.SharedPostgres(t).NewOutbox(t), filepath.Join(t.TempDir(), "token")
	require.NoError(t, os.WriteFile(tokenFile, []byte("\uFEFF"+token+" \r\n"), 0o600))
	id := mustQuery(t, database, `INSERT INTO outbox.messages (topic, key, status) VALUES ('first', 'k', 'dead') RETURNING id`)
	mustQuery(t, database, `INSERT INTO outbox.messages (topic, key) VALUES ('second', 'k')`)
	p := start(t, "run", "RELAY_DATABASE_URL="+database, "RELAY_SINK=stdout",
		"RELAY_ADMIN_TOKEN_FILE="+tokenFile, "RELAY_ADMIN_HOSTS=https://Relay.Example.com:8443/outbox/")
	p.serves("/readyz", "200 OK")
	const connections = `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'relay dashboard'`
	assert.Equal(t, "0", mustQuery(t, database, connections))
	p.serves("/", "1 message is dead")
	assert.NotEqual(t, "0", mustQuery(t, database, connections))

	base := "http://" + regexp.MustCompile(`addr\W+([\d.:]+)`).FindStringSubmatch(p.stderr.String())[1]
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	client := &http.Client{Jar: jar, Timeout: time.Minute}
	for _, c := range []struct {
		host, path string
		want       int
	}{
		{"relay.shop.svc:9464", "/metrics", 200}, {"relay", "/healthz", 200}, {"192.0.2.7:9464", "/readyz", 200},
		{"relay.shop.svc:9464", "/", 403}, {"relay.example.com", "/", 200},
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, base+c.path, nil)
		require.NoError(t, err)
		request.Host = c.host
		response, err := client.Do(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, c.want, response.StatusCode, c)
	}

	post := func(path string, form url.Values) string {
		response, err := client.PostForm(base+path, form)
		require.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return string(body)
	}
	post("/signin", url.Values{"name": {"on-call"}, "token": {token}})
	form := url.Values{"until": {time.Now().Format(time.RFC3339)}}
	preview := post("/retry?id="+id, form) // it has seen nothing yet, so it is asked
	form.Set("seen", regexp.MustCompile(`name="seen" value="(\w+)"`).FindStringSubmatch(preview)[1])
	assert.Contains(t, post("/retry?id="+id, form), "on-call via the dashboard")
	eventually(t, `"second"`, p.stdout.String)
	assert.Regexp(t, `(?s)"first".*"second"`, p.stdout.String())
	assert.NotContains(t, p.stderr.String(), token)
}

func TestDashboardMistakesNameTheVariableAndNoSecret(t *testing.T) {
	for entries, want := range map[string]string{
		"ADMIN_TOKEN=hunter2":                        "RELAY_ADMIN_TOKEN is too short",
		"ADMIN_TOKEN_FILE=hunter2":                   "RELAY_ADMIN_TOKEN_FILE: expected the path of a readable file",
		"ADMIN_HOSTS=relay,*.example.com":            "RELAY_ADMIN_HOSTS: item 2 is not valid",
		"ADMIN_HOSTS=http://u:hunter2@example.com:1": "RELAY_ADMIN_HOSTS: item 1 is not valid",
	} {
		t.Run(want, func(t *testing.T) {
			setenv(t, entries)
			err := config.Load(&dashboardSettings{})
			require.ErrorContains(t, err, want)
			assert.NotContains(t, err.Error(), "hunter2")
		})
	}
}

func TestDashboardOfADaemon(t *testing.T) {
	t.Parallel()
	database := testenv.SharedPostgres(t).NewDatabase(t)
	env := []string{"RELAY_DATABASE_URL=" + database, "RELAY_SINK=stdout"}
	start(t, "migrate", append(env, "RELAY_SCHEMA=acme,Big Co,calm")...).exits(0)
	name := mustQuery(t, database, `SELECT current_database()`)
	mustQuery(t, database, `INSERT INTO "Big Co".messages (topic, status) VALUES ('orders', 'dead')`)
	p := start(t, "run", append(env, "RELAY_SCHEMA=acme,Big Co,calm,new")...)
	row := func(schema, state string) {
		t.Helper()
		eventually(t, name+"/"+schema+" default "+state, func() string {
			return strings.Join(strings.Fields(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(p.get("/"), "")), " ")
		})
	}
	row("new", "not migrated")
	row("Big Co", "dead letters")
	row("acme", "ok")
	p.serves("/outbox/"+name+".Big~20Co,default/", "1 message is dead")

	conn, err := pgx.Connect(t.Context(), database)
	require.NoError(t, err)
	defer func() { _ = conn.Close(t.Context()) }()
	_, err = conn.Exec(t.Context(), `BEGIN; LOCK acme.messages`)
	require.NoError(t, err)
	mustQuery(t, database, `SELECT nextval(pg_get_serial_sequence('acme.messages', 'seq'))`) // wakes its engine
	row("acme", "locked")
	row("calm", "ok")

	start(t, "run", append(env, "RELAY_SCHEMA=Big Co", "RELAY_MAX_CONNECTIONS=10")...).serves("/", "1 message is dead")
}
