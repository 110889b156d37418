package main

import (
	"encoding/json"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestDoctorTranscript(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	mustQuery(t, url, `INSERT INTO outbox.messages (topic, status, last_error) VALUES ('orders', 'dead', E'NO_ROUTE\x1b[2J\nok'), ('orders', 'pending', NULL)`)
	env := []string{"RELAY_DATABASE_URL=" + url, "RELAY_SINK=stdout", "RELAY_RETENSION=1d"}
	got := start(t, "doctor", env...).exits(0).stdout.String()
	// Other tests share the server, and decide its version and its counts.
	got = regexp.MustCompile(`(?m)(PostgreSQL|version|test_|^ok +bloat +).*$`).ReplaceAllString(got, "$1…")
	assert.Equal(t, `WARNING  configuration  RELAY_RETENSION is unknown, and ignored
                        Fix: Remove it, or rename it if you meant RELAY_RETENTION.
ok       database       PostgreSQL…
ok       grants         role postgres has all that the relay needs
ok       schema         version…
ok       pooler         none: the connection is direct
ok       listen         a test notification arrived
WARNING  durability     fsync is off, so a power cut can lose or corrupt committed rows
                        Fix: Set fsync = on in the server's configuration, and reload it.
WARNING  durability     full_page_writes is off, so a power cut can corrupt rows unless the storage writes pages whole
                        Fix: Set full_page_writes = on in the server's configuration, and reload it.
ok       transactions   none has been open for over 5m
ok       bloat          …
WARNING  messages       topic "orders" has at least 1 dead message: NO_ROUTE\x1b[2J\nok
                        Fix: Mend that cause, then `+"`relay retry` them, or `relay discard` them. `relay list --status dead`"+` shows them.
ok       pause          destination "default" is not paused
ok       login          the sink is ready; it has no further checks

0 failures, 4 warnings.
`, got)
	start(t, "doctor --strict", env...).exits(exitAttention)
	start(t, "doctor --strickt", env...).exits(exitFailed)
}

func TestDoctorGoesOnPastBadSettings(t *testing.T) {
	down := testenv.NewProxy(t, testenv.SharedPostgres(t).Addr())
	down.Refuse(true)
	p := start(t, "doctor --json --topic orders", "RELAY_DATABASE_URL=postgres://me:hunter2@"+down.Addr()+"/shop", "RELAY_WORKERS=many",
		"RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL=amqp://me:hunter2@"+down.Addr()).exits(exitAttention)
	assert.NotContains(t, p.stdout.String(), "hunter2")
	assert.Empty(t, p.stderr.String())

	var got struct {
		Failures, Warnings int
		Findings           []map[string]string
	}
	require.NoError(t, json.Unmarshal([]byte(p.stdout.String()), &got))
	require.Equal(t, 3, got.Failures)
	for i, check := range []string{"configuration", "database", "login"} {
		assert.Equal(t, check, got.Findings[i]["check"])
		assert.Equal(t, "failure", got.Findings[i]["severity"])
		assert.NotEmpty(t, got.Findings[i]["fix"])
	}
	assert.Contains(t, got.Findings[0]["detail"], "RELAY_WORKERS")

	assert.Regexp(t, `(?s)FAILURE +configuration +RELAY_DATABASE_URL.*configuration +RELAY_SINK.*configuration +RELAY_ADMIN_TOKEN.*3 failures`,
		start(t, "doctor", "RELAY_ADMIN_TOKEN=short").exits(exitAttention).stdout.String())
}
