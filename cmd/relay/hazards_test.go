package main

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// documentedRoles returns a new outbox's address for its owner, and the variables of a relay and of a reader.
func documentedRoles(t *testing.T) (owner, relay, reader string) {
	page, err := os.ReadFile("../../docs/schema.md")
	require.NoError(t, err)
	owner = testenv.SharedPostgres(t).NewOutbox(t)
	role := func(kind string) string {
		name := kind + strings.ReplaceAll(uuid.NewString(), "-", "")
		grants := regexp.MustCompile(`GRANT [^;]* TO outbox_`+kind+`;`).FindAllString(string(page), -1)
		mustQuery(t, owner, "CREATE ROLE "+name+" LOGIN;"+strings.ReplaceAll(strings.Join(grants, ""), "outbox_"+kind, name))
		return "RELAY_DATABASE_URL=" + strings.Replace(owner, "postgres@", name+"@", 1)
	}
	return owner, role("relay"), role("reader")
}

func firstProblem(t *testing.T, env string) admin.Problem {
	var overview admin.Overview
	require.NoError(t, json.Unmarshal([]byte(start(t, "status --json", env).exits(3).stdout.String()), &overview))
	return overview.Destinations[0].Problems[0]
}

func TestAHaltIsToldInTheSameWordsEverywhere(t *testing.T) {
	for cause, sql := range map[string]string{
		"row-level security on outbox.messages": `ALTER TABLE outbox.messages ENABLE ROW LEVEL SECURITY`,
		"policies: readers":                     `ALTER TABLE outbox.messages ENABLE ROW LEVEL SECURITY; CREATE POLICY readers ON outbox.messages FOR SELECT USING (true)`,
		"the sequence went back":                `SELECT setval('outbox.messages_seq_seq', 1)`,
		"the sequence has CACHE 20":             `ALTER TABLE outbox.messages ALTER seq SET CACHE 20`,
	} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			owner, asRelay, asReader := documentedRoles(t)
			asOwner := "RELAY_DATABASE_URL=" + owner
			mustQuery(t, owner, `SELECT setval('outbox.messages_seq_seq', 1000), outbox.enqueue('t', 'older', 'k');`+sql+`; SELECT outbox.enqueue('t', 'newer', 'k')`)
			problem := firstProblem(t, asOwner) // before any relay has run
			require.Equal(t, "halted", problem.Kind)
			require.Contains(t, problem.Text, cause)

			relay := start(t, "run", asRelay, "RELAY_SINK=stdout")
			relay.serves("/readyz", "503 Service Unavailable outbox: "+problem.Text+". "+problem.Next)
			relay.serves("/metrics", `outbox_relay_halted{destination="default"} 1`)
			eventually(t, problem.Text, relay.stderr.String)
			for _, env := range []string{asRelay, asReader, asOwner} {
				assert.Equal(t, problem, firstProblem(t, env))
			}
			for _, env := range []string{asRelay, asOwner} {
				said := start(t, "doctor", env, "RELAY_SINK=stdout").exits(3).stdout.String()
				assert.Contains(t, said, problem.Text)
				assert.Contains(t, said, problem.Next)
			}
			assert.Empty(t, relay.stdout.String())

			mustQuery(t, owner, strings.TrimPrefix(problem.Next, "As the schema's owner: "))
			eventually(t, "newer", relay.stdout.String)
			assert.Regexp(t, `^.*older.*\n.*newer.*\n$`, relay.stdout.String())
			relay.serves("/metrics", `outbox_relay_halted{destination="default"} 0`)
			start(t, "status", asOwner).exits(0)
		})
	}
}

func TestAReaderIsToldThatRowsAreHiddenFromIt(t *testing.T) {
	t.Parallel()
	owner, asRelay, asReader := documentedRoles(t)
	mustQuery(t, owner, `ALTER TABLE outbox.messages ENABLE ROW LEVEL SECURITY`)
	mustQuery(t, owner, strings.TrimPrefix(firstProblem(t, asRelay).Next, "As the schema's owner: "))
	problem := firstProblem(t, asReader)
	assert.Equal(t, "hidden_rows", problem.Kind)
	mustQuery(t, owner, strings.TrimPrefix(problem.Next, "As the schema's owner: "))
	start(t, "status", asReader).exits(0)
}

func TestAFailingBacklogQueryShowsInTheMetrics(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	relay := start(t, "run", "RELAY_DATABASE_URL="+url, "RELAY_SINK=stdout")
	relay.serves("/readyz", "200 OK")
	mustQuery(t, url, `ALTER TABLE outbox.messages RENAME created_at TO made_at`)
	relay.serves("/metrics", `outbox_relay_backlog_up{destination="default"} 0`)
	eventually(t, "backlog failed", relay.stderr.String)
	mustQuery(t, url, `ALTER TABLE outbox.messages RENAME made_at TO created_at`)
	relay.serves("/metrics", `outbox_relay_backlog_up{destination="default"} 1`)
}

func TestPauseRefusesAnOverlongDestination(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	assert.Contains(t, start(t, "pause --yes "+strings.Repeat("x", 256), "RELAY_DATABASE_URL="+url).exits(1).stderr.String(), "limit of 255")
	assert.Equal(t, "0", mustQuery(t, url, `SELECT count(*) FROM outbox.pauses`))
}
