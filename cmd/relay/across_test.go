package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
)

// estate is a database with an outbox in each of some schemas, and an environment that selects them all.
type estate struct {
	t             *testing.T
	url, database string
	env           []string
}

func newEstate(t *testing.T, schemas ...string) *estate {
	url := schematest.Add(t, testenv.SharedPostgres(t).NewDatabase(t), schemas...)
	return &estate{t, url, mustQuery(t, url, `SELECT current_database()`), []string{"RELAY_DATABASE_URL=" + url, "RELAY_SCHEMA=*"}}
}

func (e *estate) in(schema, sql string) string {
	e.t.Helper()
	return mustQuery(e.t, e.url, pgschema.Binder(schema)(sql))
}

func (e *estate) start(args string, env ...string) *process {
	return start(e.t, args, slices.Concat(e.env, env)...)
}

func (e *estate) says(status int, args string, env ...string) string {
	e.t.Helper()
	p := e.start(args, env...).exits(status)
	return p.stdout.String() + p.stderr.String()
}

// answer has the fields of several commands' JSON.
type answer struct {
	Outbox, Next, Destination string
	Outboxes                  []string
	Unread                    []admin.Unread
	Destinations              []admin.Status
	Messages                  []outboxdb.Message
	Keys                      []outboxdb.BlockedKey
	Findings                  []jsonFinding
	Inbox                     []struct{ Consumer string }
}

func (e *estate) answers(status int, args string, env ...string) (a answer) {
	e.t.Helper()
	require.NoError(e.t, json.Unmarshal([]byte(e.start(args+" --json", env...).exits(status).stdout.String()), &a))
	return a
}

// pastes runs the first group of a pattern in a text, as an operator's shell would.
func (e *estate) pastes(text, pattern string) string {
	e.t.Helper()
	require.Regexp(e.t, pattern, text)
	shell := exec.CommandContext(e.t.Context(), "/bin/sh", "-c", regexp.MustCompile(pattern).FindStringSubmatch(text)[1])
	shell.Env = append(slices.Clone(e.env), "PATH="+filepath.Dir(testenv.RelayBinary(e.t)))
	out, err := shell.CombinedOutput()
	require.NoError(e.t, err, string(out))
	return string(out)
}

func (e *estate) addShard(name, url string) {
	path := filepath.Join(e.t.TempDir(), "shards")
	require.NoError(e.t, os.WriteFile(path, []byte(name+"="+url+"\n"), 0o600))
	e.env = append(e.env, "RELAY_SHARDS_FILE="+path)
}

const insertDead = `INSERT INTO outbox.messages (topic, key, status, last_error) VALUES ('t', 'k', 'dead', 'NO_ROUTE') RETURNING id`

func TestCommandsWorkOnOneOutboxInAnySchemaAndDatabase(t *testing.T) {
	t.Parallel()
	e, own := newEstate(t, schematest.Odd), schematest.Add(t, testenv.SharedPostgres(t).NewOutbox(t), "inbox")
	e.env = []string{"RELAY_DATABASE_URL=" + own, "RELAY_DATABASES=" + e.database, "RELAY_SCHEMA=" + schematest.Odd, "RELAY_SINK=stdout"}
	id := strings.TrimSpace(e.says(0, "enqueue --topic t --payload x"))
	assert.Equal(t, id, e.in(schematest.Odd, `SELECT id FROM outbox.messages`))
	for args, status := range map[string]int{"status": exitAttention, "list": 0, "trace " + id: 0, "resume": 0, "doctor": 0} {
		assert.NotRegexp(t, `"outbox(es)?":|--outbox`, e.says(status, args+" --json"), args)
	}
	assert.Equal(t, "Discarded 1 message.\n", e.says(0, "discard --reason test --outbox "+e.database+" "+id))
	assert.Contains(t, e.says(exitNotFound, "pause --outbox other"), "no outbox is called other")
	e.says(0, "inbox list")

	mustQuery(t, e.url, `CREATE TABLE old (id uuid, aggregatetype text, aggregateid text, payload jsonb)`)
	mustQuery(t, e.url, e.start("adopt-debezium --table old").exits(0).stdout.String())
	mustQuery(t, e.url, `INSERT INTO old VALUES (gen_random_uuid(), 'a', 'b', '{}')`)
	assert.Len(t, e.answers(0, "list").Messages, 2)

	e.in(schematest.Odd, `ALTER TABLE outbox.messages DISABLE TRIGGER doorbell, SET (autovacuum_enabled = off)`)
	for _, f := range e.answers(0, "doctor").Findings {
		if strings.HasPrefix(f.Fix, "ALTER TABLE") {
			mustQuery(t, e.url, f.Fix)
		}
	}
	assert.NotContains(t, e.says(0, "doctor"), "ALTER TABLE")
	assert.Contains(t, e.says(exitFailed, "status", "RELAY_DATABASES=", "RELAY_SCHEMA=absent"), "relay migrate", "not the inbox in its place")
}

func TestAdviceNamesItsOutboxAndChangesSayTheirs(t *testing.T) {
	t.Parallel()
	e, far := newEstate(t, "a", "idle"), newEstate(t, schematest.Odd)
	e.addShard("eu", far.url)
	a, odd := e.database+"/a", "eu/"+far.database+"/"+strings.ReplaceAll(schematest.Odd, "%", "%25")
	e.in("a", `INSERT INTO outbox.messages (topic, status) VALUES ('t', 'sent')`)
	id := far.in(schematest.Odd, insertDead)

	status := e.answers(exitAttention, "status")
	assert.ElementsMatch(t, []string{a, e.database + "/idle", odd}, status.Outboxes)
	require.Len(t, status.Destinations, 2)
	assert.Equal(t, []string{odd, a}, []string{status.Destinations[0].Outbox, status.Destinations[1].Outbox}, "the worst first")
	assert.Contains(t, e.pastes(e.says(exitAttention, "status"), `Next: (relay list.*)`), id)
	assert.Contains(t, e.pastes(e.says(0, "trace "+id), "then `(relay retry.*?)`"), "Retried 1 message in the outbox 'eu/")
	assert.Equal(t, "retrying", far.in(schematest.Odd, `SELECT status FROM outbox.messages`))
	assert.Equal(t, odd, e.answers(0, "trace "+id).Messages[0].Outbox)
	assert.Contains(t, e.says(exitNotFound, "trace --outbox a "+id), "has no message")
	assert.Regexp(t, `OUTBOX +DESTINATION +PENDING`, e.says(0, "status --outbox a"))

	for _, args := range []string{"retry " + id, "discard --reason r " + id, "replay --topic t --yes", "pause", "resume", "enqueue --topic t --tombstone", "adopt-debezium --table t"} {
		assert.Contains(t, e.says(exitFailed, args), "name one with --outbox: ", args)
	}
	assert.Equal(t, a, e.answers(0, "enqueue --topic t --tombstone --outbox a").Outbox)
	assert.Contains(t, e.says(0, "enqueue --topic t --tombstone --outbox a"), "in the outbox "+a)
	assert.Equal(t, a, e.answers(exitNeedsYes, "replay --topic t --outbox "+a).Outbox)
	assert.Equal(t, odd, e.answers(0, "pause --outbox eu").Outbox)
	assert.Contains(t, e.pastes(e.says(exitAttention, "doctor", "RELAY_SINK=stdout"), "Run `(relay resume.*)`"), "Resumed default in the outbox 'eu/")

	assert.Contains(t, e.says(exitFailed, "list --outbox "+e.database), "could mean "+a+", "+e.database+"/idle")
	assert.Contains(t, e.says(exitNotFound, "list --outbox idel"), "did you mean idle?")
	assert.Contains(t, e.says(exitFailed, "pause --outbox="), "--outbox is empty")
	assert.Contains(t, e.says(exitNotFound, "status --destination defualt"), "did you mean default?")
	assert.Contains(t, e.says(exitFailed, "status", "RELAY_SCHEMA=none_*"), "no outbox matches RELAY_SCHEMA='none_*'")
	assert.Contains(t, e.says(0, "list", "RELAY_SCHEMA=id*,none_*"), "'none_*' in RELAY_SCHEMA matches no outbox")
	assert.Contains(t, e.says(0, "__complete list --outbox="), a+"\n")
	assert.Contains(t, e.says(0, "__complete list --destination="), "default\n")

	assert.Equal(t, "audit", e.answers(0, "enqueue --topic t --tombstone --outbox a", "RELAY_DESTINATIONS=audit").Destination)
	for _, args := range []string{"pause", "retry --topic t", "enqueue --topic t --tombstone", "adopt-debezium --table t"} {
		assert.Contains(t, e.says(exitFailed, args+" --outbox a", "RELAY_DESTINATIONS=default,audit"), "name one with --destination: default, audit", args)
	}
}

func TestPagesAcrossOutboxesAreWhole(t *testing.T) {
	t.Parallel()
	e := newEstate(t, "a", "b", "c", "d")
	for schema, n := range map[string]int{"a": 3, "b": 1, "d": 4} {
		e.in(schema, fmt.Sprintf(`INSERT INTO outbox.messages (topic, key, status)
			SELECT 't', 'k' || n, s FROM generate_series(1, %d) n, unnest('{held,sent}'::text[]) s`, n))
	}
	whole := e.answers(0, "list")
	require.Len(t, whole.Messages, 16)
	assert.Empty(t, whole.Next)
	assert.Equal(t, 8, slices.IndexFunc(whole.Messages, func(m outboxdb.Message) bool { return m.Status == "sent" }), "the unfinished ones first")
	for _, limit := range []int{3, 4, 7} {
		var paged []outboxdb.Message
		for after, more := "", true; more; more = after != "" {
			page := e.answers(0, fmt.Sprintf("list --limit %d --after=%s", limit, after))
			require.Len(t, page.Messages, min(limit, 16-len(paged)))
			paged, after = append(paged, page.Messages...), page.Next
		}
		assert.Equal(t, whole.Messages, paged, limit)
	}
	assert.Len(t, e.answers(0, "list --key k2 --status sent").Messages, 2)
	assert.Len(t, e.answers(0, "list --blocked").Keys, 8)
	assert.Regexp(t, `(?s)^OUTBOX +KEY.*There are more blocked keys`, e.says(0, "list --blocked --limit 7"))
	assert.Contains(t, e.says(exitFailed, "list --after false_0_3"), "does not continue a list")

	first := e.answers(0, "list --limit 2")
	e.in("a", `DROP SCHEMA a CASCADE`)
	assert.Equal(t, whole.Messages[3:8], e.answers(0, "list --limit 5 --after "+first.Next).Messages, "past an outbox that has gone")
}

func TestOutboxesInTroubleAreNamedAndTheOthersAnswer(t *testing.T) {
	t.Parallel()
	e := newEstate(t, "fine", "locked", "old")
	id := e.in("fine", `INSERT INTO outbox.messages (topic, status) VALUES ('t', 'sent') RETURNING id`)
	e.in("old", `ALTER TABLE outbox.schema_migrations ALTER version SET DEFAULT 1; DELETE FROM outbox.schema_migrations WHERE version > 1`)
	holder, err := pgx.Connect(t.Context(), e.url)
	require.NoError(t, err)
	defer func() { _ = holder.Close(t.Context()) }()
	_, err = holder.Exec(t.Context(), `BEGIN; LOCK locked.messages`)
	require.NoError(t, err)
	down := testenv.NewProxy(t, testenv.SharedPostgres(t).Addr())
	down.Refuse(true)
	e.addShard("eu", "postgres://me:hunter2@"+down.Addr()+"/shop")
	e.env = append(e.env, "RELAY_DATABASES="+e.database)

	const missing = "0195d2f4-6c1e-7b3a-9f10-3c5a8e21d7b4"
	status, list, lost := e.start("status --json"), e.start("list"), e.start("trace "+missing)
	var got answer
	require.NoError(t, json.Unmarshal([]byte(status.exits(exitAttention).stdout.String()), &got))
	kinds := map[string]string{}
	for _, u := range got.Unread {
		kinds[u.Outbox] = u.Kind
		assert.NotContains(t, u.Text, "hunter2")
		assert.NotEmpty(t, u.Next)
	}
	assert.Equal(t, map[string]string{e.database + "/locked": "locked", e.database + "/old": "not_migrated", "eu/" + e.database + "/*": "unreachable"}, kinds)
	assert.Equal(t, []string{e.database + "/fine"}, got.Outboxes)
	assert.Regexp(t, `(?s)`+id+`.*incomplete.*/locked: another session`, list.exits(exitAttention).stdout.String())
	assert.Regexp(t, `^The message \S+ may be in an outbox that could not be read`, lost.exits(exitAttention).stdout.String())

	assert.Contains(t, e.says(exitFailed, "pause --outbox fine"), "may have a fine too")
	assert.Contains(t, e.says(exitFailed, "pause --outbox eu"), "Next: start its database")
	assert.Regexp(t, `UNREACHABLE(?s).*Next: create it`, e.says(exitAttention, "status", "RELAY_DATABASES=absent,gone", "RELAY_SHARDS_FILE="))
	assert.Empty(t, e.answers(0, "status --outbox "+e.database+"/fine").Unread)
}

func TestWatchFindsNewOutboxesWithinItsBudget(t *testing.T) {
	t.Parallel()
	e := newEstate(t, "a", "b", "c", "d")
	role := "reader_" + e.database
	// The server may still count a connection that has just been closed.
	mustQuery(t, e.url, `CREATE ROLE `+role+` LOGIN CONNECTION LIMIT 3 IN ROLE pg_read_all_data`)
	watch := e.start("status --watch --json --interval 100ms", "RELAY_MAX_CONNECTIONS=2", "RELAY_DATABASE_URL="+e.url+"&user="+role)
	eventually(t, e.database+"/d", watch.stdout.String)
	assert.NotContains(t, watch.stdout.String(), "unread")
	schematest.Add(t, e.url, "e")
	eventually(t, e.database+`/e"]`, watch.stdout.String)
	eventually(t, "none", func() string {
		return mustQuery(t, e.url, `SELECT coalesce(min(state), 'none') FROM pg_stat_activity WHERE usename = '`+role+`'`)
	})
	watch.signal(os.Interrupt).exits(0)
	assert.NotContains(t, watch.stdout.String()+watch.stderr.String(), "too many connections")
}

func TestStatusOfManyOutboxesFitsAScreen(t *testing.T) {
	s := databaseStatus{Overview: &admin.Overview{}, Outboxes: []string{}}
	for i := range 200 {
		s.Destinations = append(s.Destinations, admin.Status{Outbox: fmt.Sprint("db/t", i), Destination: "default"})
	}
	s.Destinations[150].Problems, s.Destinations[170].Problems = []admin.Problem{{Kind: "retrying"}}, []admin.Problem{{Kind: "stalled"}}
	slices.SortStableFunc(s.Destinations, admin.WorstFirst)
	var out strings.Builder
	printDatabaseStatus(&out, s)
	assert.Regexp(t, `^Outboxes: 1 STALLED, 1 RETRYING, 198 ok\n\nOUTBOX.*\ndb/t170 .*\ndb/t150 (?s).*180 more rows`, out.String())
	assert.Less(t, strings.Count(out.String(), "\n"), 35)
	s.all = true
	printDatabaseStatus(&out, s)
	assert.Contains(t, out.String(), "db/t199")
}

func TestDoctorOfSeveralSaysEachThingOnce(t *testing.T) {
	t.Parallel()
	e := newEstate(t, "a", "b")
	twin := e.database + "_twin"
	require.NoError(t, testenv.SharedPostgres(t).Exec(t.Context(), "postgres", "CREATE DATABASE "+twin+" TEMPLATE "+e.database))
	e.in("b", insertDead)
	down := testenv.NewProxy(t, testenv.SharedPostgres(t).Addr())
	down.Refuse(true)
	e.env = append(e.env, "RELAY_DATABASES="+e.database+"*", "RELAY_SINK=stdout")
	found := map[string][]jsonFinding{}
	for _, f := range e.answers(exitAttention, "doctor", "RELAY_DESTINATIONS=default,audit",
		"RELAY_TO_AUDIT_SINK=rabbitmq", "RELAY_TO_AUDIT_RABBITMQ_URL=amqp://"+down.Addr()).Findings {
		found[string(f.Severity)+" "+f.Check] = append(found[string(f.Severity)+" "+f.Check], f)
	}
	for kind, n := range map[string]int{"warning durability": 2, "ok listen": 1, "warning namespace": 2, "warning messages": 1, "failure login": 1, "ok login": 1} {
		require.Len(t, found[kind], n, kind)
	}
	assert.Len(t, found["warning durability"][0].Outboxes, 4)
	assert.ElementsMatch(t, []string{e.database + "/a", twin + "/a"}, found["warning namespace"][0].Outboxes)
	assert.Contains(t, found["warning messages"][0].Fix, "`relay retry --destination default --outbox "+e.database+"/b`")
	assert.Equal(t, "audit", found["failure login"][0].Destination)

	text := e.says(0, "doctor", "RELAY_DATABASES=", "RELAY_DESTINATION=a,b")
	assert.Regexp(t, `ok +namespace +2 id namespaces, all different`, text)
	assert.Regexp(t, `WARNING +configuration .*"a,b".*RELAY_DESTINATIONS`, text)
	assert.Regexp(t, `FAILURE +configuration +no outbox matches(?s).*ok +login`, e.says(exitAttention, "doctor", "RELAY_SCHEMA=none_*"))
}

func TestRelaysAreCountedOnlyForTheOutboxesThatTheyServe(t *testing.T) {
	t.Parallel()
	e, far := newEstate(t, "a", "b", "c", "outbox"), newEstate(t, "a")
	for _, schema := range []string{"a", "b", "c", "outbox"} {
		e.in(schema, `INSERT INTO outbox.messages (topic, status, destination) VALUES ('t', 'sent', 'default'), ('t', 'sent', 'other')`)
	}
	e.env = append(e.env, "RELAY_SINK=stdout", "RELAY_DATABASES="+e.database+","+far.database)
	relays := func() string {
		var counts []string
		for _, d := range e.answers(0, "status").Destinations {
			if d.Relays > 0 {
				counts = append(counts, fmt.Sprint(strings.NewReplacer(e.database+"/", "", far.database+"/", "far.").Replace(d.Outbox), ":", d.Destination, "=", d.Relays))
			}
		}
		slices.Sort(counts)
		return fmt.Sprint(counts)
	}
	daemon := e.start("run", "RELAY_SCHEMA=a,b")
	eventually(t, "[a:default=1 b:default=1 far.a:default=1]", relays)
	e.start("run", "RELAY_SCHEMA=b", "RELAY_DATABASES=")
	eventually(t, "[a:default=1 b:default=2 far.a:default=1]", relays)
	daemon.signal(os.Interrupt).exits(0)
	eventually(t, "[b:default=1]", relays)
}
