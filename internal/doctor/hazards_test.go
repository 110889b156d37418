package doctor

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWhatCanUndoAMarkIsNamed(t *testing.T) {
	p, admin := newPatient(t)
	exec(t, admin, `CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'`,
		`CREATE TRIGGER audit AFTER UPDATE ON outbox.messages FOR EACH ROW EXECUTE FUNCTION guard()`,
		`CREATE TRIGGER "Guard" BEFORE UPDATE ON outbox.messages FOR EACH ROW EXECUTE FUNCTION guard()`,
		`CREATE RULE keep AS ON DELETE TO outbox.messages DO INSTEAD NOTHING`)
	mends(t, p, admin, "schema", `warning: the trigger "Guard" on outbox.messages`)
	mends(t, p, admin, "schema", `warning: the rule keep on outbox.messages`)
	assert.Regexp(t, `^ok: `, said(t, p, "schema"))
}

func TestATriggerThatFiresAfterTheLaneIsSetIsNamed(t *testing.T) {
	p, admin := newPatient(t)
	exec(t, admin, `CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'`,
		`CREATE TRIGGER set_key BEFORE INSERT ON outbox.messages FOR EACH ROW EXECUTE FUNCTION keep()`,
		`CREATE TRIGGER "~last" BEFORE INSERT ON outbox.messages FOR EACH ROW EXECUTE FUNCTION keep()`)
	mends(t, p, admin, "schema", `warning: the trigger "~last" on outbox.messages`)
	exec(t, admin, `ALTER TABLE outbox.messages DISABLE TRIGGER "~admit"`)
	mends(t, p, admin, "schema", `warning: the trigger "~admit" is disabled`)
	assert.Regexp(t, `^ok: `, said(t, p, "schema"))
}
