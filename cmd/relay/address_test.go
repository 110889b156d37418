package main

import (
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestLibpqOptionsWork(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	env := "RELAY_DATABASE_URL=" + strings.Replace(url, "127.0.0.1", "localhost", 1) + "&hostaddr=127.0.0.1&keepalives=1&keepalives_idle=30" +
		"&keepalives_interval=5&keepalives_count=3&tcp_user_timeout=9000&gssencmode=disable&sslcompression=0&fallback_application_name=x" +
		"&ssl_min_protocol_version=TLSv1.2&load_balance_hosts=disable&sslcrl="
	start(t, "migrate", env).exits(0)
	start(t, "enqueue --topic t --payload hello", env).exits(0)
	relay := start(t, "run", env, "RELAY_SINK=stdout")
	eventually(t, "hello", relay.stdout.String)
	relay.serves("/metrics", `outbox_relay_listening{destination="default"} 1`)
	start(t, "status", env).exits(0)
	start(t, "doctor", env, "RELAY_SINK=stdout").exits(0)

	for _, option := range []string{"sslcrl=revoked.pem", "requirepeer=postgres", "gssencmode=require", "keepalives_idle=soon"} {
		name, _, _ := strings.Cut(option, "=")
		assert.Contains(t, start(t, "status", "RELAY_DATABASE_URL="+url+"&"+option).exits(1).stderr.String(), "RELAY_DATABASE_URL has the option "+name)
	}
}

func TestAPasswordThatBecomesAnotherValueIsNotShown(t *testing.T) {
	t.Parallel()
	addr := testenv.SharedPostgres(t).Addr()
	_, port, err := net.SplitHostPort(addr)
	require.NoError(t, err)
	server := "host=127.0.0.1 port=" + port
	for _, address := range []string{
		server + " user=postgres dbname= password=hunter2",
		server + " user= password=hunter2",
		server + " user=postgres options= password=hunter2",
		server + " sslmode=require sslrootcert= password=hunter2",
		server + " user=postgres;Password=hunter2",
		server + " user=postgres dbname=postgres://app:hunter2@127.0.0.1/shop",
		"postgres://postgres@" + addr + "/shop&password=hunter2",
	} {
		for command, status := range map[string]int{"status": 1, "migrate": 1, "doctor": 3, "run": 1} {
			p := start(t, command, "RELAY_DATABASE_URL="+address, "RELAY_SINK=stdout")
			eventually(t, "password", func() string { return strings.ToLower(p.stdout.String() + p.stderr.String()) })
			require.NotContains(t, p.stdout.String()+p.stderr.String(), "hunter2", "%s on %s", command, address)
			p.exits(status)
		}
	}
}

func TestAUsersApplicationNameIsKept(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	start(t, "run", "RELAY_DATABASE_URL="+url+"&application_name=billing", "RELAY_SINK=stdout").serves("/readyz", "200 OK")
	assert.NotEqual(t, "0", mustQuery(t, url, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'billing %'`))
	assert.Contains(t, start(t, "status --json", "RELAY_DATABASE_URL="+url).exits(0).stdout.String(), `"relays":1`)

	mustQuery(t, url, `ALTER TABLE outbox.actions ADD app text DEFAULT current_setting('application_name')`)
	start(t, "pause", "RELAY_DATABASE_URL="+url, "PGAPPNAME=ann").exits(0)
	assert.Equal(t, "ann", mustQuery(t, url, `SELECT app FROM outbox.actions`))
}
