package main

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestWatchOutlastsADatabaseFailure(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	watch := start(t, "status --watch --json --interval 100ms", "RELAY_DATABASE_URL="+url)
	eventually(t, `"destinations":[]`, watch.stdout.String)
	mustQuery(t, url, `ALTER TABLE outbox.pauses RENAME TO gone`)
	eventually(t, "does not exist", watch.stderr.String)
	mustQuery(t, url, `ALTER TABLE outbox.gone RENAME TO pauses; SELECT outbox.enqueue('t');
		SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'relay command'`)
	eventually(t, `"backlog":{"count":1,`, watch.stdout.String)
	for line := range strings.Lines(watch.signal(os.Interrupt).exits(0).stdout.String()) {
		assert.True(t, json.Valid([]byte(line)), line)
	}
}

func TestAnOutageIsNotOkInItsFirstMinute(t *testing.T) {
	now := time.Now()
	show := func(oldestSeconds float64, lastSent time.Duration) string {
		var out strings.Builder
		printStatus(&out, &admin.Overview{At: now, Destinations: []admin.Status{{
			At: now, Destination: "default", Counts: map[string]outboxdb.Count{"pending": {N: 2}},
			Flow: admin.Flow{Oldest: time.Duration(oldestSeconds * float64(time.Second)), Still: lastSent},
		}}})
		return out.String()
	}
	assert.Regexp(t, `(?s)default +waiting .*/readyz names the cause`, show(8, 9*time.Second))
	assert.Regexp(t, `default +ok `, show(8, time.Second), "a drain")
	assert.Regexp(t, `default +ok `, show(0.1, time.Hour), "the first message after a rest")
}

func TestStatusTellsADrainFromAnOutageWithoutSentRows(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ settings, want string }{
		"none":    {"RELAY_RETENTION=none", `default +BEHIND +1 +[\d,]+ +[56]m\S* +0 +~[1-9]\d* +\d`},
		"short":   {"RELAY_RETENTION=1ms", `default +BEHIND +1 `},
		"several": {"RELAY_RETENTION=none RELAY_SCHEMA=out*", `default +BEHIND +1 `},
		"outage":  {"RELAY_RETENTION=none RELAY_SINK=rabbitmq RELAY_RABBITMQ_URL=amqp://" + closedAddress(t), `default +STALLED +1 .* never`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := testenv.SharedPostgres(t).NewOutbox(t)
			mustQuery(t, url, `INSERT INTO outbox.messages (topic, created_at) SELECT 't', now() - interval '5 min' FROM generate_series(1, 3000)`)
			env := append([]string{"RELAY_DATABASE_URL=" + url, "RELAY_SINK=stdout", "RELAY_RATE_LIMIT=40"}, strings.Fields(c.settings)...)
			p := start(t, "run", env...)
			if name == "outage" {
				p.serves("/readyz", "127.0.0.1")
			} else {
				eventually(t, `"topic"`, p.stdout.String)
			}
			if name == "several" { // only then does a daemon count as its relay
				eventually(t, "t", func() string { return mustQuery(t, url, `SELECT bool_or(daemons IS NOT NULL) FROM outbox.lanes`) })
			}
			assert.Regexp(t, c.want, start(t, "status", env...).exits(3).stdout.String())
		})
	}
}

func TestABlankRateBlamesNoSetting(t *testing.T) {
	var out strings.Builder
	printStatus(&out, &admin.Overview{Destinations: []admin.Status{{Destination: "default", Service: outboxdb.Service{Relays: 1}}}})
	assert.Contains(t, out.String(), "nothing was sent yet")
	assert.NotContains(t, out.String(), "RELAY_RETENTION")
}
