package doctor

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWhatKeepsRowsFromAConsumerIsNamed(t *testing.T) {
	p, admin := newPatient(t)
	consumer, role := asNewRole(t, p, admin)
	const secure = `ALTER TABLE inbox.parked ENABLE ROW LEVEL SECURITY`
	exec(t, admin, secure)
	assert.Empty(t, said(t, p, "inbox"), "only its owner can use it")
	assert.Empty(t, said(t, consumer, "inbox"), "this role has no use for it")

	exec(t, admin, `GRANT USAGE ON SCHEMA inbox TO `+role, `GRANT ALL ON ALL TABLES IN SCHEMA inbox TO `+role)
	assert.Regexp(t, `^failure: row-level security .* inbox.parked .* \| .*CREATE POLICY`, said(t, consumer, "inbox"))
	mends(t, p, admin, "inbox", `warning: row-level security .* inbox.parked`)
	exec(t, admin, secure, `CREATE POLICY every ON inbox.parked USING (true)`)
	assert.Empty(t, said(t, consumer, "inbox"))

	exec(t, admin, `CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'`,
		`CREATE TRIGGER skip BEFORE INSERT ON inbox.claims FOR EACH ROW EXECUTE FUNCTION skip()`,
		`CREATE RULE keep AS ON DELETE TO inbox.parked DO INSTEAD NOTHING`)
	mends(t, p, admin, "inbox", `warning: the trigger skip .* inbox.claims`)
	mends(t, p, admin, "inbox", `warning: the rule keep .* inbox.parked`)

	exec(t, admin, `DROP SCHEMA inbox CASCADE`)
	assert.Empty(t, said(t, p, "inbox"))
}
