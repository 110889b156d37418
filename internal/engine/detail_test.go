package engine

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAFailedMarkShowsTheServersHintButNoRow(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ cause, reason string }{
		"hint": {
			`ALTER TABLE outbox.messages REPLICA IDENTITY NOTHING; CREATE PUBLICATION p FOR TABLE outbox.messages`,
			"hint: To enable updating the table, set REPLICA IDENTITY",
		},
		"detail": {
			`CREATE PUBLICATION p FOR TABLE outbox.messages WHERE (topic = 't')`,
			"detail: Column used in the publication WHERE expression is not part of the replica identity",
		},
		"constraint": {`ALTER TABLE outbox.messages ADD CONSTRAINT never_sent CHECK (status <> 'sent')`, "never_sent"},
		"trigger": {
			`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS
			 $$ BEGIN RAISE EXCEPTION 'not today' USING ERRCODE = '55000', DETAIL = NEW.payload, HINT = NEW.payload; END $$;
			 CREATE TRIGGER refuse BEFORE UPDATE ON outbox.messages FOR EACH ROW EXECUTE FUNCTION refuse()`,
			"not today",
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(c.cause)
			r.insert("t", "k", "card 4111")
			relay := r.start(Config{})
			r.await("the relay to say "+c.reason, func() bool {
				err := relay.Ready()
				return err != nil && assert.NotContains(t, err.Error(), "card 4111") && strings.Contains(err.Error(), c.reason)
			})
		})
	}
}
