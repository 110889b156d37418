package migrations_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestInsertNeedsOnlyATopic(t *testing.T) {
	db := newOutbox(t)
	db.exec(`INSERT INTO outbox.messages (topic) VALUES ('t')`)
	db.exec(`INSERT INTO outbox.messages (topic, id, destination) VALUES ('t', NULL, NULL)`)
	db.exec(`INSERT INTO outbox.messages (topic, deliver_at) VALUES ('t', now())`)
	assert.Equal(t, "default pending 0, default pending 0, default scheduled 0",
		db.text(`SELECT string_agg(concat_ws(' ', destination, status, attempts), ', ' ORDER BY seq) FROM outbox.messages`))
}

func TestDefaultIDsAreVersion7(t *testing.T) {
	db := newOutbox(t)
	before := time.Now().Truncate(time.Millisecond)
	db.exec(`INSERT INTO outbox.messages (topic) SELECT 't' FROM generate_series(1, 500)`)
	after := time.Now()

	for text := range strings.FieldsSeq(db.text(`SELECT string_agg(id::text, ' ') FROM outbox.messages`)) {
		id := uuid.MustParse(text)
		require.Equal(t, uuid.Version(7), id.Version())
		require.Equal(t, uuid.RFC4122, id.Variant())
		require.WithinRange(t, time.Unix(id.Time().UnixTime()), before, after)
	}
}

func TestAnIDIsUniqueWithinADestination(t *testing.T) {
	db := newOutbox(t)
	const insert = `INSERT INTO outbox.messages (topic, id, destination) VALUES ('t', $1, $2)`
	id := uuid.NewString()
	db.exec(insert, id, "a")
	db.exec(insert, id, "b")
	requireRefused(t, db.try(insert, id, "a"), "23505", "messages_pkey")
}

func TestRefusalsNameTheirCause(t *testing.T) {
	db := newOutbox(t)
	for values, message := range map[string]string{
		`(topic) VALUES ('')`:                                    "topic must not be empty",
		`(payload) VALUES ('p')`:                                 "topic must not be empty",
		`(topic, destination) VALUES ('t', '')`:                  "destination must not be empty",
		`(topic, payload, payload_binary) VALUES ('t', '', '')`:  "give payload or payload_binary, not both",
		`(topic, headers) VALUES ('t', '[]')`:                    "headers must be a JSON object, not array",
		`(topic, headers) VALUES ('t', '"{\"twice\": \"on\"}"')`: "headers must be a JSON object, not string",
	} {
		requireRefused(t, db.try("INSERT INTO outbox.messages "+values), "23514", message)
	}
	assert.Equal(t, "0", db.text(`SELECT count(*) FROM outbox.messages`))
}

func TestLimitsAtTheirEdge(t *testing.T) {
	db := newOutbox(t)
	// Random text does not compress, and two-byte letters tell bytes from characters.
	const noise = `'é' || left((SELECT string_agg(md5(n::text), '') FROM generate_series(1, 100) n), $1 - 2)`
	for _, limit := range []struct {
		column, value string
		bytes         int
	}{
		{"destination", noise, 255},
		{"topic", noise, 1024},
		{"exchange", noise, 1024},
		{"key", noise, 2048},
		{"type", noise, 1024},
		{"content_type", noise, 1024},
		{"headers", `jsonb_build_object('h', repeat('x', $1 - length('{"h": ""}')))`, 1 << 20},
		{"payload", `repeat(repeat('x', 1024), $1 / 1024) || repeat('x', $1 % 1024)`, 64 << 20},
		{"payload_binary", `convert_to(repeat(repeat('x', 1024), $1 / 1024) || repeat('x', $1 % 1024), 'UTF8')`, 64 << 20},
	} {
		insert := fmt.Sprintf(`INSERT INTO outbox.messages (topic, %s) VALUES ('t', %s)`, limit.column, limit.value)
		insert = strings.Replace(insert, `(topic, topic) VALUES ('t', `, `(topic) VALUES (`, 1)
		db.exec(insert, limit.bytes)
		column := requireRefused(t, db.try(insert, limit.bytes+1), "23514",
			fmt.Sprintf("%s has %d bytes, over the limit of %d", limit.column, limit.bytes+1, limit.bytes))
		assert.Equal(t, limit.column, column)
	}

	// A row of only a topic, a key and a payload takes the trigger's shortcut.
	requireRefused(t, db.try(`INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'k', repeat(repeat('x', 1024), 65536) || 'x')`),
		"23514", "over the limit of 67108864")

	// The longest key and destination together still fit the index of stuck rows.
	db.exec(`INSERT INTO outbox.messages (topic, destination, key, status)
		SELECT 't', (SELECT destination FROM outbox.messages WHERE destination <> 'default'), key, 'retrying'
		FROM outbox.messages WHERE key IS NOT NULL`)
	assert.Equal(t, "1", db.text(`SELECT count(*) FROM outbox.messages WHERE status = 'retrying'`))
}

func TestAKeyKeepsToOneLaneAndKeylessRowsSpread(t *testing.T) {
	db := newOutbox(t)
	db.exec(`INSERT INTO outbox.messages (topic, key) SELECT 't', key FROM unnest('{k,NULL}'::text[]) key, generate_series(1, 64) ORDER BY key`)
	assert.Equal(t, "1", db.text(`SELECT count(DISTINCT lane) FROM outbox.messages WHERE key = 'k'`))
	assert.Equal(t, "32", db.text(`SELECT count(DISTINCT lane) FROM outbox.messages WHERE key IS NULL`))
}

func TestWritersNotifyOnlyWhileARelaySleeps(t *testing.T) {
	relay := newOutbox(t)
	writer := relay.another()
	relay.exec(`LISTEN outbox`)
	writer.exec(`SELECT outbox.enqueue('t'); NOTIFY outbox, 'awake'`)
	relay.exec(`SELECT pg_advisory_lock(1869968482, 1)`)
	writer.exec(`SELECT outbox.enqueue('t'); NOTIFY outbox, 'asleep'`)

	for _, want := range []string{"awake", "", "asleep"} {
		got, err := relay.conn.WaitForNotification(t.Context())
		require.NoError(t, err)
		require.Equal(t, want, got.Payload)
	}
}

func TestDatabasesInOtherEncodings(t *testing.T) {
	t.Parallel()
	server := testenv.SharedPostgres(t)
	// The character has no UTF-8 form in that encoding.
	for encoding, badByte := range map[string]string{"WIN1252": `\x81`, "SQL_ASCII": `\xff`, "EUC_JP": `\xa9a1`} {
		name := strings.ToLower(encoding) + strings.ReplaceAll(uuid.NewString(), "-", "")
		require.NoError(t, server.Exec(t.Context(), "postgres",
			fmt.Sprintf(`CREATE DATABASE %s TEMPLATE template0 ENCODING '%s' LOCALE 'C'`, name, encoding)))
		db := connect(t, server.URL(name))
		var schema strings.Builder
		require.NoError(t, migrate.Print(&schema, "outbox"))
		db.exec(schema.String())

		assert.Equal(t, derivedID("café", "é"), db.text(`outbox.enqueue('café', 'naïve', dedup_key => 'é')`), encoding)
		assert.Equal(t, "naïve", db.payloads(), encoding)
		for _, column := range []string{"key", "payload", "type", "content_type", "exchange", "destination"} {
			err := db.try(fmt.Sprintf(`INSERT INTO outbox.messages (topic, %s) VALUES ('t', convert_from('%s', '%s'))`, column, badByte, encoding))
			require.ErrorContains(t, err, `"UTF8"`, "%s in %s", column, encoding)
		}
		err := db.try(`INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'k', convert_from('` + badByte + `', '` + encoding + `'))`)
		require.ErrorContains(t, err, `"UTF8"`, encoding)
	}
}

// When keys never repeat, an index ordered by key alone gives nearly every mark
// a page of its own, and each of those pages an image in the WAL.
func TestMarkingLeavesOldIndexPagesAlone(t *testing.T) {
	db := newOutbox(t)
	const insert = `INSERT INTO outbox.messages (topic, key, status)
		SELECT 't', repeat(md5(n || $1), 4), $1 FROM generate_series(1, $2::int) n`
	db.exec(insert, "sent", 20_000)
	db.exec(`SELECT setval('outbox.messages_seq_seq', 1000000)`)
	db.exec(insert, "pending", 300)
	db.exec(`VACUUM ANALYZE outbox.messages`)
	db.exec(`CHECKPOINT`)

	var plans []struct{ Plan map[string]any }
	require.NoError(t, db.conn.QueryRow(t.Context(), `EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON)
		UPDATE outbox.messages SET status = 'sent', sent_at = now() WHERE status = 'pending'`).Scan(&plans))
	assert.Less(t, plans[0].Plan["Shared Dirtied Blocks"], 100.0)
}
