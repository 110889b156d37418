package engine

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestAWriteThatTheDatabaseIgnoresIsNoticedAndCausesNoStorm(t *testing.T) {
	for name, test := range map[string]struct {
		event, body string
		config      Config
		outcome     sinks.Outcome
	}{
		"a skipped mark":    {"UPDATE", "RETURN NULL", Config{}, sinks.Confirmed},
		"an undone mark":    {"UPDATE", "RETURN OLD", Config{}, sinks.Confirmed},
		"a skipped delete":  {"DELETE", "RETURN NULL", Config{Retention: RetainNone}, sinks.Confirmed},
		"a skipped failure": {"UPDATE", "RETURN NULL", Config{}, sinks.Invalid},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(`CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN ` + test.body + `; END'`)
			r.exec(`CREATE TRIGGER guard BEFORE ` + test.event + ` ON outbox.messages FOR EACH ROW EXECUTE FUNCTION guard()`)
			r.exec(`INSERT INTO outbox.messages (topic) SELECT 't' FROM generate_series(1, 100)`)
			r.sink.failTopic("t", test.outcome)
			relay := r.start(test.config)
			r.awaitUnready(relay, "the database ignored the change")

			r.exec(`DROP TRIGGER guard ON outbox.messages`)
			r.awaitRows(0, `status = 'pending'`)
			if test.outcome == sinks.Confirmed {
				assert.Equal(t, 100, r.sink.count())
			}
		})
	}
}

func TestARowThatMovesDuringItsPublishIsMarked(t *testing.T) {
	r := newRig(t)
	entered, resume := r.sink.stall()
	r.insert("t", "k", "moves")
	r.start(Config{})
	r.awaitClosed("the publish", entered)
	r.exec(`UPDATE outbox.messages SET type = 'changed'`)
	resume()
	r.awaitRows(1, `status = 'sent'`)
	assert.Equal(t, 1, r.sink.count())
}
