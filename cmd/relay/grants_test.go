package main

import (
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/outbox"
)

func TestTheDocumentedGrantsAreEnough(t *testing.T) {
	page, err := os.ReadFile("../../docs/schema.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```sql\n(GRANT .*?)```").FindAllStringSubmatch(string(page), -1)
	require.Len(t, blocks, 6, "writer, dedup_key, relay, reader, operator, erase")

	admin := testenv.SharedPostgres(t).NewOutbox(t)
	prefix := "r" + strings.ReplaceAll(uuid.NewString(), "-", "")
	grant := func(block int) { mustQuery(t, admin, strings.ReplaceAll(blocks[block][1], "TO outbox_", "TO "+prefix)) }
	role := func(name string, block int) (url string) {
		mustQuery(t, admin, "CREATE ROLE "+prefix+name+" LOGIN")
		grant(block)
		return "postgres://" + prefix + name + "@" + strings.SplitN(admin, "@", 2)[1]
	}
	denied := func(url, sql string) {
		_, err := query(t, url, sql)
		assert.ErrorContains(t, err, "permission denied", sql)
	}
	writer, relayRole, reader := role("writer", 0), role("relay", 2), role("reader", 3)

	relay := start(t, "run", "RELAY_DATABASE_URL="+relayRole, "RELAY_SINK=stdout", "RELAY_RETENTION=1ms")
	conn, err := pgx.Connect(t.Context(), writer)
	require.NoError(t, err)
	defer func() { _ = conn.Close(t.Context()) }()
	require.NoError(t, pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
		_, err := outbox.Enqueue(t.Context(), tx, outbox.Message{Topic: "library", Key: "k", LockKey: true})
		return err
	}))
	mustQuery(t, writer, `INSERT INTO outbox.messages (topic, deliver_at, expires_at)
		VALUES ('plain', NULL, NULL), ('scheduled', now(), NULL), ('expired', NULL, '-infinity')`)
	const dedup = `SELECT outbox.enqueue('dedup', dedup_key => 'd'), outbox.enqueue('dedup', dedup_key => 'd')`
	denied(writer, dedup)
	grant(1)
	mustQuery(t, writer, dedup)
	denied(writer, `SELECT payload FROM outbox.messages`)

	for _, topic := range []string{"library", "plain", "scheduled", "dedup"} {
		eventually(t, topic, relay.stdout.String)
	}
	eventually(t, "0 rows", func() string {
		left, _ := query(t, reader, `SELECT count(*) || ' rows' FROM outbox.messages`)
		return left
	})
	relay.serves("/readyz", "200 OK")
	relay.serves("/metrics", "200 OK")
	assert.NotContains(t, relay.signal(syscall.SIGTERM).exits(0).stderr.String(), "permission denied")

	denied(writer, `DELETE FROM outbox.messages`)
	denied(writer, `INSERT INTO outbox.messages (topic, status) VALUES ('t', 'sent')`)
	denied(relayRole, `SELECT outbox.enqueue('t')`)
	denied(reader, `UPDATE outbox.messages SET status = 'sent'`)

	operator := role("operator", 4)
	as := func(url, args string) *process { return start(t, args, "RELAY_DATABASE_URL="+url) }
	id := mustQuery(t, admin, `INSERT INTO outbox.messages (topic, key, status)
		VALUES ('t', 'k', 'sent'), ('t', 'l', 'dead'), ('t', 'l', 'held'), ('t', 'm', 'dead') RETURNING id`)
	assert.Contains(t, as(reader, "retry "+id).exits(exitFailed).stderr.String(), "docs/schema.md lists the grants")
	for _, args := range []string{"retry " + id, "discard --key l --yes --reason r", "pause", "resume"} {
		as(operator, args).exits(0)
	}
	as(reader, "status").exits(exitAttention)
	as(reader, "list --blocked").exits(0)
	assert.Contains(t, as(reader, "trace "+id).exits(0).stdout.String(), "(role "+prefix+"operator)")
	replay := as(operator, "replay --key k --yes")
	eventually(t, "pending", func() string {
		status, _ := query(t, reader, `SELECT status FROM outbox.messages WHERE key = 'k'`)
		return status
	})
	eventually(t, "has no relay connected", replay.stderr.String)
	assert.Contains(t, replay.signal(os.Interrupt).exits(exitFailed).stderr.String(), "interrupted")

	denied(operator, `UPDATE outbox.messages SET payload = 'x'`)
	denied(operator, `DELETE FROM outbox.messages`)
	denied(operator, `UPDATE outbox.actions SET actor = 'x'`)
	denied(operator, `INSERT INTO outbox.actions (destination, action, actor, role) VALUES ('d', 'retry', 'a', 'r')`)

	assert.Contains(t, as(operator, "erase --key l --yes").exits(exitFailed).stderr.String(), "GRANT UPDATE (reason, selection) ON outbox.actions TO "+prefix+"operator;")
	assert.Equal(t, "0", mustQuery(t, admin, `SELECT count(*) FROM outbox.actions WHERE action = 'erase'`))
	grant(5)
	assert.Contains(t, as(operator, "erase --key l --yes").exits(0).stdout.String(), "Erased 2 messages")
	mustQuery(t, admin, `ALTER TABLE outbox.messages ENABLE ROW LEVEL SECURITY`)
	assert.Contains(t, as(operator, "erase --key m --yes").exits(exitFailed).stderr.String(), "row-level security can hide rows")
	mustQuery(t, admin, `CREATE POLICY every_row ON outbox.messages USING (true)`)
	assert.Contains(t, as(operator, "erase --key m --yes").exits(0).stdout.String(), "Erased 1 message")
}
