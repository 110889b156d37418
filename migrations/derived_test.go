package migrations_test

import (
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// wrongRows counts the rows whose lane or size is not what the first release would generate.
const wrongRows = `SELECT count(*) FROM outbox.messages
	WHERE lane <> coalesce(hashtext(key), lane) & 31
	   OR size <> coalesce(octet_length(payload), octet_length(payload_binary), 0) + coalesce(octet_length(headers::text), 0)
	              + coalesce(octet_length(properties::text), 0)`

// everyShape inserts a row for each mix of set and unset columns.
const everyShape = `INSERT INTO outbox.messages (topic, key, payload, payload_binary, headers, deliver_at)
	SELECT 't', key, CASE body WHEN 1 THEN 'naïve' END, CASE body WHEN 2 THEN '\x00ff'::bytea END, headers, deliver_at
	FROM unnest('{a,b,é,"",NULL}'::text[]) key, generate_series(0, 2) body,
	     unnest(ARRAY['{"h": 1}', NULL]::jsonb[]) headers, unnest(ARRAY[now(), NULL]) deliver_at`

func inBothReplicationRoles(t *testing.T, test func(*testing.T, session)) {
	t.Parallel()
	for _, role := range []string{"origin", "replica"} {
		t.Run(role, func(t *testing.T) {
			db := newOutbox(t)
			db.exec(`SET session_replication_role = ` + role)
			test(t, db)
		})
	}
}

// becomeRole makes a role with the grants, which name it as outbox_writer, and goes on as that role.
func (s session) becomeRole(grants string) {
	role := "role" + strings.ReplaceAll(uuid.NewString(), "-", "")
	s.exec(`CREATE ROLE ` + role + `;` + strings.ReplaceAll(grants, "outbox_writer", role) + `; SET ROLE ` + role)
}

func TestLaneAndSizeFollowTheirColumns(t *testing.T) {
	inBothReplicationRoles(t, func(t *testing.T, db session) {
		db.exec(everyShape)
		require.Equal(t, "60", db.text(`SELECT count(DISTINCT id) FROM outbox.messages`))
		require.Equal(t, "0", db.text(wrongRows))
		for _, change := range []string{
			`key = key || 'x'`, `payload = payload || 'x'`, `payload_binary = payload_binary || 'x'`,
			`headers = '{"longer": 1}'`, `key = seq, id = gen_random_uuid()`, `key = NULL, payload = NULL`,
		} {
			db.exec(`UPDATE outbox.messages SET ` + change)
			assert.Equal(t, "0", db.text(wrongRows), change)
		}
	})
}

func TestChangingABodyNeedsNoGrantOnLaneOrSize(t *testing.T) {
	db := newOutbox(t)
	db.exec(everyShape)
	db.becomeRole(`GRANT USAGE ON SCHEMA outbox TO outbox_writer; GRANT UPDATE (key, payload) ON outbox.messages TO outbox_writer`)
	db.exec(`UPDATE outbox.messages SET key = 'erased', payload = NULL; RESET ROLE`)
	assert.Equal(t, "0", db.text(wrongRows))
}

func TestAWrongLaneOrSizeIsRefused(t *testing.T) {
	db := newOutbox(t)
	db.exec(`INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'k', 'p')`)
	for _, sql := range []string{
		`INSERT INTO outbox.messages (topic, key, payload, lane) VALUES ('t', 'k', 'p', 0)`,
		`INSERT INTO outbox.messages (topic, key, payload, size) VALUES ('t', 'k', 'p', 1)`,
		`INSERT INTO outbox.messages (topic, key, payload, lane, size) SELECT topic, key, payload, lane # 1, size FROM outbox.messages`,
		`INSERT INTO outbox.messages (topic, key, payload, lane, size) SELECT topic, key, payload, lane, 0 FROM outbox.messages`,
		`INSERT INTO outbox.messages (topic, lane, size) VALUES ('t', 32, 0)`,
		`UPDATE outbox.messages SET lane = lane # 1`,
		`UPDATE outbox.messages SET key = NULL, lane = -1`,
		`UPDATE outbox.messages SET size = 0`,
	} {
		requireRefused(t, db.try(sql), "428C9", "lane and size")
	}

	// An ORM saves every column that it has read.
	db.exec(`UPDATE outbox.messages SET key = 'other', payload = 'longer', lane = lane, size = size`)
	assert.Equal(t, "0", db.text(wrongRows))
}

func TestOnlyKnownStatusesAreStored(t *testing.T) {
	inBothReplicationRoles(t, func(t *testing.T, db session) {
		const insert = `INSERT INTO outbox.messages (topic, key, payload, status) VALUES ('t', 'k', 'p', $1)`
		for status := range strings.FieldsSeq("pending scheduled retrying held dead sent discarded expired unconfirmed") {
			db.exec(insert, status)
			db.exec(`UPDATE outbox.messages SET status = $1`, status)
			for _, unknown := range []string{"PENDING", "sent ", ""} {
				requireRefused(t, db.try(insert, unknown), "23514", "is not a status")
				requireRefused(t, db.try(`UPDATE outbox.messages SET status = $1`, unknown), "23514", "is not a status")
			}
		}
		requireRefused(t, db.try(insert, nil), "23502", "status")
	})
}

func TestAReplicaKeepsTheStatusThatItIsGiven(t *testing.T) {
	db := newOutbox(t)
	db.exec(`SET session_replication_role = replica;
		INSERT INTO outbox.messages (topic, status, deliver_at) VALUES ('t', 'pending', now()), ('t', 'dead', NULL);
		UPDATE outbox.messages SET status = 'pending' WHERE status = 'dead'`)
	assert.Equal(t, "{pending,pending}", db.text(`SELECT array_agg(status) FROM outbox.messages`))
}

func TestARowThatBypassesTheTriggersIsRefused(t *testing.T) {
	db := newOutbox(t)
	db.exec(`ALTER TABLE outbox.messages DISABLE TRIGGER ALL`)
	requireRefused(t, db.try(`INSERT INTO outbox.messages (id, topic, key) VALUES (gen_random_uuid(), 't', 'k')`), "23502", "lane")
}

// The trigger takes a shorter way for these than for the rows of the other tests.
func TestRowsOfATopicAKeyAndAPayload(t *testing.T) {
	db := newOutbox(t)
	const insert = `INSERT INTO outbox.messages (topic, key, payload, destination) VALUES `
	for values, message := range map[string]string{
		`('', 'k', 'p', DEFAULT)`:                     "topic must not be empty",
		`(NULL, 'k', 'p', DEFAULT)`:                   "topic must not be empty",
		`('t', 'k', 'p', '')`:                         "destination must not be empty",
		`('t', 'k', 'p', repeat('d', 256))`:           "destination has 256 bytes",
		`(repeat('t', 1025), '', '', DEFAULT)`:        "topic has 1025 bytes",
		`('t', repeat('k', 2049), '', DEFAULT)`:       "key has 2049 bytes",
		`('t', '', repeat('p', 67108865), 'default')`: "payload has 67108865 bytes",
	} {
		requireRefused(t, db.try(insert+values), "23514", message)
	}

	relay := db.another()
	relay.exec(`LISTEN outbox`)
	db.exec(insert + `('t', 'k', 'p', NULL), ('t', 'k', 'p', DEFAULT); NOTIFY outbox, 'awake'`)
	relay.exec(`SELECT pg_advisory_lock(1869968482, 1)`)
	db.exec(insert + `('t', 'k', 'p', DEFAULT), ('t', 'l', 'p', DEFAULT); NOTIFY outbox, 'asleep'`)
	for _, want := range []string{"awake", "", "asleep"} {
		got, err := relay.conn.WaitForNotification(t.Context())
		require.NoError(t, err)
		require.Equal(t, want, got.Payload)
	}
	assert.Equal(t, "0", db.text(wrongRows))
}

func TestLaneAndSizeFollowAUsersTrigger(t *testing.T) {
	db := newOutbox(t)
	db.exec(`CREATE FUNCTION set_key() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN NEW.key := NEW.topic; NEW.payload := NEW.payload || 1; RETURN NEW; END';
		CREATE TRIGGER zz_set_key BEFORE INSERT ON outbox.messages FOR EACH ROW EXECUTE FUNCTION set_key()`)
	db.exec(everyShape)
	assert.Equal(t, "0", db.text(wrongRows))
}

func TestDisablingAdmitTurnsOffOnlyTheChecks(t *testing.T) {
	db := newOutbox(t)
	db.exec(`ALTER TABLE outbox.messages DISABLE TRIGGER admit; INSERT INTO outbox.messages (topic, key) VALUES ('', 'k')`)
	db.exec(everyShape)
	assert.Equal(t, "0", db.text(wrongRows))
}
