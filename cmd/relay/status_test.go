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
