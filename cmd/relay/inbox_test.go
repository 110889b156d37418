package main

import (
	"bytes"
	"context"
	"log/slog"
	"os/exec"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// inboxSession runs each line that starts with "$ relay ", and compares the
// whole with the transcript. A status other than 0 shows as [exit N].
func inboxSession(t *testing.T, url, transcript string) {
	t.Helper()
	got := "\n"
	for line := range strings.Lines(transcript) {
		if args, ok := strings.CutPrefix(line, "$ relay "); ok {
			p := start(t, args, "RELAY_DATABASE_URL="+url, "TZ=UTC")
			err := p.cmd.Wait()
			got += line + p.stdout.String() + p.stderr.String()
			if err != nil {
				got += "[" + strings.Replace(err.Error(), " status", "", 1) + "]\n"
			}
		}
	}
	assert.Equal(t, transcript, got)
}

func TestMigrateInboxNeedsNoOutbox(t *testing.T) {
	server := testenv.SharedPostgres(t)
	url := server.NewDatabase(t)
	inboxSession(t, url, `
$ relay inbox list
relay: RELAY_DATABASE_URL: the database is not migrated: the inbox schema is missing; run `+"`relay migrate --inbox`"+`
[exit 1]
$ relay migrate --inbox
Applied inbox/0001_inbox.sql
Applied inbox/0002_checks.sql
Applied inbox/0003_ready.sql
Applied inbox/0004_take.sql
Applied inbox/0005_receive.sql
Applied inbox/0006_erasure.sql
The inbox schema is up to date.
$ relay migrate --inbox
The inbox schema is up to date.
$ relay inbox list --json
{"messages":[],"next_after":null}
`)
	assert.Empty(t, mustQuery(t, url, `SELECT to_regnamespace('outbox')`))

	byHand := server.NewDatabase(t)
	mustQuery(t, byHand, start(t, "migrate --inbox --print").exits(0).stdout.String())
	inboxSession(t, byHand, `
$ relay migrate --inbox
The inbox schema is up to date.
`)
}

func TestInboxListAndShow(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	mustQuery(t, url, `
		SELECT inbox.park('billing', 'failed', E'declined\nreason  none', 'm1', E'{"note": "\x1b[2J"}', 'order-1', 'orders', '{"h": "v"}', 'paid', 'text/plain', 5);
		SELECT inbox.park('billing', 'waiting', 'behind', 'm2', '', 'order-1');
		SELECT inbox.park('mail', 'no_id', E'no id \x1b]0;x', key => '\xff00');
		SELECT inbox.park('mail', 'corrupt', 'cut', 'm4', convert_to(repeat('x', 5000), 'UTF8'));
		UPDATE inbox.parked SET parked_at = '2026-01-02 03:04:05Z', run_after = CASE WHEN reason = 'waiting' THEN timestamptz '2026-01-02Z' END`)
	inboxSession(t, url, `
$ relay inbox list --limit 3
ID  CONSUMER  REASON   NEXT      PARKED                    MESSAGE  KEY       ERROR
1   billing   failed   operator  2026-01-02T03:04:05.000Z  m1       order-1   declined
2   billing   waiting  after 1   2026-01-02T03:04:05.000Z  m2       order-1   behind
3   mail      no_id    operator  2026-01-02T03:04:05.000Z  -        \xff\x00  no id \x1b]0;x
There are more: add --after 3
$ relay inbox list --after 3 --consumer billing
No parked messages found.
$ relay inbox list --reason No-ID --json
{"messages":[{"id":3,"consumer":"mail","reason":"no_id","error":"no id \u001b]0;x","attempts":0,"parked_at":"2026-01-02T03:04:05Z","run_after":null,"behind":null,"message_id":"","topic":"","key":{"base64":"/wA="},"type":""}],"next_after":null}
$ relay inbox show 1
id            1
consumer      billing
reason        failed
next          operator
parked        2026-01-02T03:04:05.000Z
attempts      5
message       m1
topic         orders
key           order-1
type          paid
content type  text/plain
headers       {"h": "v"}

error
  declined
  reason  none

body, 16 bytes
  {"note": "\x1b[2J"}
$ relay inbox show 2 --json
{"id":2,"consumer":"billing","reason":"waiting","error":"behind","attempts":0,"parked_at":"2026-01-02T03:04:05Z","run_after":"2026-01-02T00:00:00Z","behind":1,"message_id":"m2","topic":"","key":"order-1","type":"","content_type":"","headers":{},"body":""}
$ relay inbox list --reason dead
relay: --reason is "dead": expected one of failed, crashed, waiting, no_id, corrupt, conflict, too_old
[exit 1]
$ relay inbox list --limit 0
relay: --limit is 0: expected 1 to 1000, and --after for the next page
[exit 1]
`)
	env := "RELAY_DATABASE_URL=" + url
	assert.Contains(t, start(t, "inbox show 3", env).exits(0).stdout.String(), "\nno body\n")
	assert.Contains(t, start(t, "inbox show 4", env).exits(0).stdout.String(), "the first 4096 of 5000 bytes")
	assert.Contains(t, start(t, "inbox show 4 --json", env).exits(0).stdout.String(), strings.Repeat("x", 5000))
	assert.Contains(t, start(t, "inbox show 9", env).exits(exitNotFound).stderr.String(), "no parked message has the id 9")
	for args, want := range map[string]string{
		"inbox show m1":                           "not a number from the ID column",
		"inbox discard":                           "name a message",
		"inbox retry --consumer mail":             "or give --reason",
		"inbox retry 1 --reason failed":           "not both",
		"inbox retry --reason failed --consumer=": "--consumer is empty",
		"inbox lsit":                              "unknown command",
	} {
		assert.Contains(t, start(t, args, env).exits(exitFailed).stderr.String(), want, args)
	}
}

// parkingConsumer records each body as an effect, unless the table broken has it.
type parkingConsumer struct {
	*inbox.Inbox
	t   *testing.T
	url string
}

func newParkingConsumer(t *testing.T) parkingConsumer {
	c := parkingConsumer{t: t, url: testenv.SharedPostgres(t).NewOutbox(t)}
	mustQuery(t, c.url, `CREATE TABLE effects (n serial, body text); CREATE TABLE broken AS SELECT 'bad' AS body`)
	pool, err := pgxpool.New(t.Context(), c.url)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	c.Inbox, err = inbox.New(pool, inbox.Config{Consumer: "billing", Logger: slog.New(slog.DiscardHandler)},
		func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
			tag, err := tx.Exec(ctx, `INSERT INTO effects (body) SELECT $1::text WHERE $1 NOT IN (TABLE broken)`, string(m.Body))
			if err == nil && tag.RowsAffected() == 0 {
				return inbox.ErrPermanent
			}
			return err
		})
	require.NoError(t, err)
	go func() { _ = c.Run(t.Context()) }()
	return c
}

func (c parkingConsumer) deliver(id, key, body string, headers map[string]string) {
	require.NoError(c.t, c.Process(c.t.Context(), inbox.Message{ID: id, Key: key, Body: []byte(body), Headers: headers}))
}

func (c parkingConsumer) reaches(state string) {
	c.t.Helper()
	eventually(c.t, state, func() string {
		state, _ := query(c.t, c.url, `SELECT format('effects %s, parked %s',
			ARRAY(SELECT body FROM effects ORDER BY n), ARRAY(SELECT reason FROM inbox.parked ORDER BY id))`)
		return state
	})
}

func TestInboxRetryRunsAKeyInOrder(t *testing.T) {
	c := newParkingConsumer(t)
	c.deliver("m1", "k", "bad", nil)
	c.deliver("m2", "k", "next", nil)
	c.deliver("", "", "nameless", nil)
	mustQuery(t, c.url, `DELETE FROM broken; UPDATE inbox.parked SET attempts = 99 WHERE id = 1`)
	inboxSession(t, c.url, `
$ relay inbox retry 1 9
relay: no parked message has the id 9, so nothing was changed: it may have run already; see `+"`relay inbox list`"+`
[exit 4]
$ relay inbox retry 2 --json
{"retried":1,"behind":1}
$ relay inbox retry --reason failed --consumer mail --json
{"retried":0,"behind":0,"elsewhere":[{"consumer":"billing","messages":1}]}
`)
	c.reaches("effects {}, parked {failed,waiting,no_id}")
	inboxSession(t, c.url, `
$ relay inbox retry --reason failed
Made 1 message due, for a running consumer to pick up.
`)
	c.reaches("effects {bad,next}, parked {no_id}")
}

func TestInboxDiscardReleasesTheKeyAndStopsOnlyTrueCopies(t *testing.T) {
	c := newParkingConsumer(t)
	ancient := map[string]string{"outbox-created-at": "2001-01-01T00:00:00Z"}
	c.deliver("m1", "k", "bad", nil)
	c.deliver("m2", "k", "next", nil)
	c.deliver("m3", "", "first", nil)
	c.deliver("m3", "", "second", nil)
	c.deliver("m4", "", "cut", map[string]string{"outbox-sha256": "00"})
	c.deliver("", "", "nameless", nil)
	c.deliver("m6", "", "old", ancient)
	mustQuery(t, c.url, `DELETE FROM broken`)
	inboxSession(t, c.url, `
$ relay inbox discard 1 9
relay: no parked message has the id 9, so nothing was changed: it may have run already; see `+"`relay inbox list`"+`
[exit 4]
$ relay inbox discard 1,3 4 5 5
Discarded 1 (failed). Later copies count as done.
Discarded 3 (conflict). A later copy is treated as a new arrival.
Discarded 4 (corrupt). A later copy is treated as a new arrival.
Discarded 5 (no_id). A later copy is treated as a new arrival.
$ relay inbox discard 6 --json
{"discarded":[{"id":6,"reason":"too_old","later_copies_done":true}]}
`)
	c.reaches("effects {first,next}, parked {}")

	c.deliver("m1", "k", "bad", nil)
	c.deliver("m6", "", "old", ancient)
	c.deliver("m4", "", "whole", nil)
	c.deliver("m3", "", "first", nil)
	c.reaches("effects {first,next,whole}, parked {}")
	c.deliver("m1", "", "another body", nil)
	c.reaches("effects {first,next,whole}, parked {conflict}")
}

func TestInboxDiscardLosesToAHandlerThatIsRunning(t *testing.T) {
	c := newParkingConsumer(t)
	c.deliver("m1", "k", "bad", nil)
	gate, err := pgx.Connect(t.Context(), c.url)
	require.NoError(t, err)
	defer func() { _ = gate.Close(t.Context()) }()
	_, err = gate.Exec(t.Context(), `BEGIN; LOCK effects; DELETE FROM broken`)
	require.NoError(t, err)
	waiting := func() string {
		n, _ := query(t, c.url, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
		return n
	}

	start(t, "inbox retry 1", "RELAY_DATABASE_URL="+c.url).exits(0)
	eventually(t, "1", waiting)
	discard := start(t, "inbox discard 1", "RELAY_DATABASE_URL="+c.url)
	eventually(t, "2", waiting)
	_, err = gate.Exec(t.Context(), `COMMIT`)
	require.NoError(t, err)
	discard.exits(exitNotFound)
	c.reaches("effects {bad}, parked {}")
}

func TestInboxExpire(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	mustQuery(t, url, `INSERT INTO inbox.claims SELECT 'billing', n, now() - interval '15 days' FROM generate_series(1, 2500) n;
		INSERT INTO inbox.claims VALUES ('billing', 'young', now() - interval '13 days')`)
	inboxSession(t, url, `
$ relay inbox expire
Deleted 2,500 claims older than 14d.
$ relay inbox expire --json
{"deleted":0,"retention_seconds":1209600}
`)
	assert.Equal(t, "young", mustQuery(t, url, `SELECT string_agg(message_id, ',') FROM inbox.claims`))
}

func TestInboxCommandsNameWhatKeepsRowsFromThem(t *testing.T) {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	mustQuery(t, url, `SELECT inbox.park('billing', 'failed', 'declined', 'm1');
		CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
		CREATE ROLE inbox_operator LOGIN; GRANT USAGE ON SCHEMA inbox TO inbox_operator; GRANT ALL ON ALL TABLES IN SCHEMA inbox TO inbox_operator`)
	fails := func(args, cause string) {
		assert.Regexp(t, cause, start(t, "inbox "+args, "RELAY_DATABASE_URL="+url+"&user=inbox_operator").exits(1).stderr.String(), args)
	}
	for write, args := range map[string]string{
		"UPDATE on inbox.parked": "retry --reason failed", "DELETE on inbox.parked": "discard 1", "INSERT on inbox.claims": "discard 1",
	} {
		mustQuery(t, url, `CREATE TRIGGER skip BEFORE `+write+` FOR EACH ROW EXECUTE FUNCTION skip()`)
		fails(args, write+".*trigger")
		mustQuery(t, url, `DROP TRIGGER skip ON `+strings.Fields(write)[2])
	}
	mustQuery(t, url, `ALTER TABLE inbox.parked ENABLE ROW LEVEL SECURITY`)
	for _, args := range []string{"list", "show 1", "retry 1", "discard 1", "expire"} {
		fails(args, "row-level security.*DISABLE ROW LEVEL SECURITY")
	}
}

func TestInboxWorksAfterASchemaOnlyRestore(t *testing.T) {
	server := testenv.SharedPostgres(t)
	dump, err := exec.CommandContext(t.Context(), server.Bin("pg_dump"), "--schema-only", "--dbname", server.NewOutbox(t)).Output()
	require.NoError(t, err)
	url := server.NewDatabase(t)
	psql := exec.CommandContext(t.Context(), server.Bin("psql"), "-X", "-v", "ON_ERROR_STOP=1", "--dbname", url)
	psql.Stdin = bytes.NewReader(dump)
	require.NoError(t, psql.Run())

	mustQuery(t, url, `INSERT INTO inbox.claims VALUES ('billing', 'old', '2000-01-01Z'), ('billing', 'new', now())`)
	inboxSession(t, url, `
$ relay inbox expire --json
{"deleted":1,"retention_seconds":1209600}
$ relay migrate --inbox
The inbox schema is up to date.
`)
}
