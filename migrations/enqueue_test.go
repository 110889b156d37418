package migrations_test

import (
	"crypto/sha256"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func derivedID(topic, dedupKey string) string {
	digest := sha256.Sum256([]byte(topic + "\x00" + dedupKey))
	digest[6] = digest[6]&0x0f | 0x80
	digest[8] = digest[8]&0x3f | 0x80
	return uuid.UUID(digest[:16]).String()
}

func TestEnqueueOverloads(t *testing.T) {
	db := newOutbox(t)
	for arguments, payload := range map[string]string{
		`'t'`:                                 "NULL",
		`'t', NULL`:                           "NULL",
		`'t', ''`:                             "",
		`'t', key => 'k'`:                     "NULL",
		`'t', 'not JSON'`:                     "not JSON",
		`'t'::varchar, 'bound'::varchar`:      "bound",
		`'t', '{"b":1,  "a":2}'`:              `{"b":1,  "a":2}`,
		`'t', '{"b":1,  "a":"\u0000"}'::json`: `{"b":1,  "a":"\u0000"}`,
		`'t', '{"b":1,  "a":2}'::jsonb`:       `{"a": 2, "b": 1}`,
		`topic => 't', payload => to_json(1)`: "1",
	} {
		id := db.text("outbox.enqueue(" + arguments + ")")
		assert.Equal(t, payload, db.text(`SELECT payload FROM outbox.messages WHERE id = $1`, id), arguments)
	}
}

func TestEveryOverloadTakesEveryColumnByName(t *testing.T) {
	db := newOutbox(t)
	for _, kind := range []string{"text", "json", "jsonb"} {
		id := uuid.NewString()
		require.Equal(t, id, db.text(`outbox.enqueue('to', NULL::`+kind+`, key => 'k', headers => '{"h": 1}', lock_key => true,
			id => $1, destination => 'd', exchange => 'e', payload_binary => '\x00ff', type => 'ty', content_type => 'c',
			deliver_at => to_timestamp(1), expires_at => to_timestamp(2))`, id))
		assert.Equal(t, `to k {"h": 1} d e \x00ff ty c 1 2 scheduled`, db.text(`SELECT concat_ws(' ', topic, key, headers,
			destination, exchange, payload_binary, type, content_type, date_part('epoch', deliver_at),
			date_part('epoch', expires_at), status) FROM outbox.messages WHERE id = $1`, id), kind)
		assert.Equal(t, derivedID("t", kind), db.text(`outbox.enqueue('t', '1'::`+kind+`, dedup_key => $1)`, kind))
	}
}

func TestEnqueueRefusesArgumentsThatContradict(t *testing.T) {
	db := newOutbox(t)
	for arguments, message := range map[string]string{
		`lock_key => true`:                          "lock_key needs a key",
		`dedup_key => ''`:                           "dedup_key must not be empty",
		`dedup_key => 'd', id => gen_random_uuid()`: "give id or dedup_key, not both",
	} {
		requireRefused(t, db.try(`SELECT outbox.enqueue('t', `+arguments+`)`), "22023", message)
	}
	requireRefused(t, db.try(`SELECT outbox.enqueue(NULL, dedup_key => 'd')`), "23514", "topic must not be empty")

	db.exec(`SELECT outbox.enqueue('t', 'p', dedup_key => 'd')`)
	requireRefused(t, db.try(`SELECT outbox.enqueue('t', 'p', payload_binary => 'q', dedup_key => 'd')`),
		"23514", "give payload or payload_binary, not both")
}

func TestDedupKey(t *testing.T) {
	db := newOutbox(t)
	const id = "94152e3b-a299-8790-b434-97999fef2788"
	enqueue := func(more string) string {
		return `outbox.enqueue('orders.created', ` + more + `, dedup_key => 'order-42')`
	}

	assert.Equal(t, id, db.text(enqueue(`'p'`)))
	assert.Equal(t, id, db.text(enqueue(`'p'`)))
	assert.Equal(t, id, db.text(enqueue(`payload_binary => 'p'`)), "the same bytes")
	for _, other := range []string{`'q'`, `''`, `NULL`} {
		requireRefused(t, db.try("SELECT "+enqueue(other)), "23505", id)
	}
	assert.Equal(t, id, db.text(enqueue(`'elsewhere', destination => 'other'`)))
	assert.Equal(t, "p elsewhere", db.payloads())

	db.exec(`DELETE FROM outbox.messages`)
	assert.Equal(t, id, db.text(enqueue(`'anew'`)))
	assert.Equal(t, "anew", db.payloads())
}

func TestWritersRaceOnADedupKey(t *testing.T) {
	first := newOutbox(t)
	second := first.another()
	for _, race := range []struct{ firstEnds, isolation, payload, code, stored string }{
		{"COMMIT", "read committed", "a", "", "a"},
		{"COMMIT", "read committed", "b", "23505", "a"},
		{"ROLLBACK", "read committed", "b", "", "b"},
		{"COMMIT", "repeatable read", "a", "40001", "a"},
		{"ROLLBACK", "repeatable read", "b", "", "b"},
	} {
		first.exec(`DELETE FROM outbox.messages`)
		second.exec(`SET default_transaction_isolation = '` + race.isolation + `'`)
		first.exec(`BEGIN; SELECT outbox.enqueue('t', 'a', dedup_key => 'd')`)
		result := second.block(`SELECT outbox.enqueue('t', '` + race.payload + `', dedup_key => 'd')`)
		first.exec(race.firstEnds)

		if err := <-result; race.code == "" {
			require.NoError(t, err, race)
		} else {
			requireRefused(t, err, race.code, "")
		}
		assert.Equal(t, race.stored, first.payloads(), race)
	}
}

func TestRepeatingADedupKeyWhileTheRelayMarksItsRow(t *testing.T) {
	writer := newOutbox(t)
	relay := writer.another()
	const enqueue = `outbox.enqueue('t', 'p', dedup_key => 'd')`
	for _, isolation := range []string{"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"} {
		id := writer.text(enqueue)
		writer.exec(`BEGIN ISOLATION LEVEL ` + isolation + `; SELECT 1`)
		relay.exec(`BEGIN; UPDATE outbox.messages SET status = 'sent', sent_at = now()`)
		assert.Equal(t, id, writer.text(enqueue), "during the update")
		relay.exec(`COMMIT`)
		assert.Equal(t, id, writer.text(enqueue), "after the update")
		writer.exec(`COMMIT`)
		assert.Equal(t, "p", writer.payloads())
	}
}

func TestLockKeyOrdersByCommit(t *testing.T) {
	first := newOutbox(t)
	first.exec(`BEGIN; SELECT outbox.enqueue('t', 'first', key => 'k', lock_key => true)`)
	result := first.another().block(`SELECT outbox.enqueue('t', 'waiter', key => 'k', lock_key => true)`)
	first.another().exec(`SELECT outbox.enqueue('t', 'unrelated', key => 'l', lock_key => true)`)
	first.exec(`SELECT outbox.enqueue('t', 'second', key => 'k', lock_key => true); COMMIT`)
	require.NoError(t, <-result)
	assert.Equal(t, "first unrelated second waiter", first.payloads())
}

func TestARolledBackSavepointTakesOnlyItsOwnMessage(t *testing.T) {
	db := newOutbox(t)
	db.exec(`BEGIN; CREATE TABLE orders AS SELECT 42 AS id; SELECT outbox.enqueue('t', 'before');
		SAVEPOINT s; SELECT outbox.enqueue('t', 'undone', dedup_key => 'd')`)
	require.Error(t, db.try(`SELECT outbox.enqueue('')`))
	db.exec(`ROLLBACK TO s; SELECT outbox.enqueue('t', 'after', dedup_key => 'd'); COMMIT`)
	assert.Equal(t, "before after", db.payloads())
	assert.Equal(t, "42", db.text(`SELECT id FROM orders`))
}

func TestEnqueueInTwoPhaseTransactions(t *testing.T) {
	t.Parallel()
	server, err := testenv.StartPostgres(t.Context(), "max_prepared_transactions=2")
	require.NoError(t, err)
	t.Cleanup(server.Close)
	db := connect(t, server.NewOutbox(t))

	for _, name := range []string{"kept", "undone"} {
		db.exec(`BEGIN; CREATE TABLE ` + name + ` (); SELECT outbox.enqueue('t', '` + name + `', key => '` + name + `',
			dedup_key => '` + name + `', lock_key => true); PREPARE TRANSACTION '` + name + `'`)
	}
	assert.Equal(t, "NULL", db.payloads())
	db.exec(`COMMIT PREPARED 'kept'`)
	db.exec(`ROLLBACK PREPARED 'undone'`)
	assert.Equal(t, "kept", db.payloads())
	assert.Equal(t, "kept", db.text(`to_regclass('kept')`))
}
