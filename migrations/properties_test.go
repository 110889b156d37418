package migrations_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPropertiesAreStoredCountedAndCheckedByName(t *testing.T) {
	db := newOutbox(t)
	const all = `{"correlation_id": "c", "reply_to": "r", "priority": "the sink's to judge", "expiration_ms": 1, "content_encoding": "e",
		"app_id": "a", "headers": {"any": 1}, "partition": 0, "timestamp": null, "key_base64": ""}`
	writes := []string{
		`INSERT INTO outbox.messages (topic, key, payload, properties) VALUES ('t', 'k', 'p', $1::text::jsonb)`,
		`SELECT outbox.enqueue('t', 'p', properties => $1::text::jsonb)`,
		`SELECT outbox.enqueue('t', '1'::json, properties => $1::text::jsonb)`,
		`SELECT outbox.enqueue('t', '1'::jsonb, properties => $1::text::jsonb, dedup_key => md5($1))`,
	}
	for _, sql := range writes {
		db.exec(sql, all)
		db.exec(sql, `null`)
		for properties, reason := range map[string]string{
			`{"priority": 1, "replyTo": null}`: `the unknown key "replyTo"`, `["priority"]`: "not array", `"{}"`: "not string",
			db.text(`jsonb_build_object('app_id', repeat('x', 1 << 20))`): "over the limit",
		} {
			assert.Equal(t, "properties", requireRefused(t, db.try(sql, properties), "23514", reason))
		}
	}
	assert.Equal(t, "4 4", db.text(`SELECT count(*) FILTER (WHERE properties = $1::text::jsonb) || ' ' || count(*) - count(properties) FROM outbox.messages`, all))
	assert.Equal(t, "0", db.text(wrongRows))
	db.exec(`UPDATE outbox.messages SET properties = '{"priority": 1}'`)
	assert.Equal(t, "0", db.text(wrongRows))
}

func TestTheNewOverloadsHaveTheOldOnesGrantsAndDependents(t *testing.T) {
	t.Parallel()
	owner := firstRelease(t)
	owner.exec(`REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA outbox FROM PUBLIC;
		CREATE VIEW announce AS SELECT outbox.enqueue('t', 'view');
		CREATE FUNCTION notice() RETURNS uuid RETURN outbox.enqueue('t', '"function"'::jsonb)`)
	writer := owner.asWriter(reads + `REVOKE INSERT ON outbox.messages FROM writer;
		GRANT INSERT (id, destination, topic, exchange, key, payload, payload_binary, type, content_type, headers, deliver_at, expires_at)
			ON outbox.messages TO writer;
		GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA outbox TO writer WITH GRANT OPTION; GRANT SELECT ON announce TO writer`)
	stranger := owner.asWriter(`ALTER DEFAULT PRIVILEGES GRANT EXECUTE ON FUNCTIONS TO writer`)
	const grants = `SELECT array_agg(proacl::text ORDER BY proargtypes[1]) FROM pg_proc WHERE proname = 'enqueue'`
	before := owner.text(grants)
	require.NoError(t, owner.migrate())

	assert.Equal(t, before, owner.text(grants))
	requireRefused(t, stranger.try(`SELECT outbox.enqueue('t')`), "42501", "function enqueue")
	writer.exec(`SELECT * FROM announce; SELECT notice(); SELECT outbox.enqueue('t', '1'::json);
		SELECT outbox.enqueue('t', 'once', dedup_key => 'd', properties => NULL)`)
	requireRefused(t, writer.try(`SELECT outbox.enqueue('t', properties => '{"priority": 1}')`), "42501", "table messages")
	assert.Equal(t, `view "function" 1 once`, owner.payloads())
}

func TestAStatementGoesOnCallingAnOverloadThatIsReplaced(t *testing.T) {
	t.Parallel()
	db := firstRelease(t)
	db.exec(`SELECT pg_advisory_lock(1)`)
	result := db.another().block(`SELECT pg_advisory_xact_lock_shared(n), outbox.enqueue('t', n::text) FROM generate_series(1, 3) n`)
	require.NoError(t, db.another().migrate())
	db.exec(`SELECT pg_advisory_unlock(1)`)
	require.NoError(t, <-result)
	assert.Equal(t, "1 2 3", db.payloads())
}
