package migrations_test

import (
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	compares = `GRANT SELECT (id, destination) ON outbox.messages TO writer; GRANT EXECUTE ON FUNCTION outbox.has_payload TO writer;`
	reads    = `GRANT SELECT (id, destination, payload, payload_binary) ON outbox.messages TO writer;`
)

// asWriter returns a session in a new role that may insert, after statements that call it writer.
func (s session) asWriter(sql string) session {
	role := "w" + strings.ReplaceAll(uuid.NewString(), "-", "")
	s.exec(strings.ReplaceAll(`CREATE ROLE writer; GRANT USAGE ON SCHEMA outbox TO writer; GRANT INSERT ON outbox.messages TO writer;`+sql, "writer", role))
	writer := s.another()
	writer.exec(`SET ROLE ` + role)
	return writer
}

func TestAWriterDeduplicatesWithoutReadingPayloads(t *testing.T) {
	owner := newOutbox(t)
	writer := owner.asWriter(compares)
	for _, body := range []string{`'p'`, `payload_binary => '\x00ff'`, `NULL`} {
		enqueue := `outbox.enqueue('t', ` + body + `, dedup_key => $1)`
		id := writer.text(enqueue, body)
		assert.Equal(t, id, writer.text(enqueue, body))
		requireRefused(t, writer.try(`SELECT outbox.enqueue('t', 'other', dedup_key => $1)`, body),
			"23505", "outbox: message "+id+" already has this dedup_key, with a different payload")
	}
	assert.Equal(t, "3", owner.text(`SELECT count(*) FROM outbox.messages`))
	requireRefused(t, writer.try(`SELECT payload FROM outbox.messages`), "42501", "permission denied")

	// Without the grant the first call fails, and not only a repeat.
	ungranted := owner.asWriter(`GRANT SELECT (id, destination) ON outbox.messages TO writer`)
	requireRefused(t, ungranted.try(`SELECT outbox.enqueue('t', dedup_key => 'new')`), "42501", "has_payload")
	ungranted.exec(`SELECT outbox.enqueue('t')`)

	owner.exec(`BEGIN; SELECT outbox.enqueue('t', 'a', dedup_key => 'race')`)
	result := writer.block(`SELECT outbox.enqueue('t', 'b', dedup_key => 'race')`)
	owner.exec(`COMMIT`)
	requireRefused(t, <-result, "23505", "different payload")
}

func TestARowThatAPolicyHidesIsNotTakenForTheWritersOwn(t *testing.T) {
	owner := newOutbox(t)
	owner.exec(`SELECT outbox.enqueue('t', 'p', key => 'theirs', dedup_key => 'theirs'); ALTER TABLE outbox.messages ENABLE ROW LEVEL SECURITY`)
	for _, grants := range []string{compares, reads} {
		writer := owner.asWriter(grants + `CREATE POLICY writer ON outbox.messages TO writer USING (key = 'mine')`)
		const mine = `outbox.enqueue('t', 'p', key => 'mine', dedup_key => 'mine')`
		assert.Equal(t, writer.text(mine), writer.text(mine))
		requireRefused(t, writer.try(`SELECT outbox.enqueue('t', 'p', key => 'mine', dedup_key => 'theirs')`), "40001", "cannot read it")
	}
}

func TestARepeatOfAnErasedMessageAddsNothingForAnyWriter(t *testing.T) {
	t.Parallel()
	owner := firstRelease(t)
	early := owner.asWriter(reads)
	owner.exec(`ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC`)
	require.NoError(t, owner.migrate())
	const enqueue = `outbox.enqueue('t', 'p', dedup_key => 'd')`
	id := early.text(enqueue)
	requireRefused(t, early.try(`SELECT outbox.enqueue('t', 'q', dedup_key => 'd')`), "23505", "different payload")

	owner.exec(`UPDATE outbox.messages SET payload = NULL, status = 'discarded', erased_at = now(), expires_at = now()`)
	for _, writer := range []session{owner, early, owner.asWriter(compares)} {
		assert.Equal(t, id, writer.text(enqueue))
	}
	assert.Equal(t, "1 0", owner.text(`SELECT count(*) || ' ' || count(payload) FROM outbox.messages`))

	for _, role := range []string{"origin", "replica"} {
		owner.exec(`SET session_replication_role = ` + role)
		for _, change := range []string{`status = 'pending'`, `status = 'scheduled'`, `status = 'retrying'`, `status = 'held'`, `status = 'dead'`,
			`erased_at = NULL`, `expires_at = NULL`, `payload = 'p'`, `key = 'k'`, `properties = '{}'`} {
			requireRefused(t, owner.try(`UPDATE outbox.messages SET `+change), "23514", id+" was erased")
		}
	}
}
