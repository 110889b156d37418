package engine

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestDueMessagesJoinTheirKeyInOrderOfDueTime(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload, deliver_at)
		SELECT 't', 'K', n::text, '2020-01-01Z'::timestamptz + (n / 2) * interval '1 second'
		FROM generate_series(1, 2500) n ORDER BY n / 2 DESC, n`)
	r.exec(`INSERT INTO outbox.messages (topic, key, deliver_at) VALUES ('later', 'K', 'infinity'), ('later', 'K', now() + interval '1 hour')`)
	r.start(Config{})
	relay := r.start(Config{})
	r.awaitRows(2500, `status = 'sent'`)
	r.requireNumbered("K", 2500)
	r.awaitRounds(1, &relay.rounds.scheduler)
	r.awaitRows(2, `status = 'scheduled'`)
	first := r.sink.messages()[0]
	assert.Equal(t, header(first, sinks.HeaderCreatedAt), header(first, sinks.HeaderDueAt), "it was not due before it was written")

	r.exec(`UPDATE outbox.messages SET deliver_at = NULL WHERE deliver_at = 'infinity'`)
	r.awaitRows(2501, `status = 'sent'`)
}

func TestAScheduledMessageWakesTheRelayAndIsNotEarly(t *testing.T) {
	r := newRig(t)
	relay := r.start(Config{PollInterval: never})
	r.await("the relay to sleep", relay.bell.armed.Load)
	r.exec(`INSERT INTO outbox.messages (topic, deliver_at) VALUES ('t', now() + interval '500 ms')`)
	r.awaitRows(1, `status = 'sent' AND sent_at >= deliver_at`)
}

func TestExpiry(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("refused", sinks.Refused)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload, expires_at) VALUES
		('t', 'A', 'too late', now()), ('t', 'A', 'in time', 'infinity'),
		('refused', 'B', 'gives up', now() + interval '1 second'), ('t', 'B', 'behind it', NULL)`)
	r.exec(`INSERT INTO outbox.messages (topic, status, expires_at) VALUES ('t', 'dead', now())`)
	r.start(Config{RetryMin: time.Hour})
	r.awaitRows(2, `status = 'sent'`)
	r.awaitRows(2, `status = 'expired' AND closed_at IS NOT NULL AND sent_at IS NULL`)
	r.awaitRows(1, `status = 'dead'`)
	assert.ElementsMatch(t, []string{"in time", "behind it"}, r.sink.bodies())
}

func TestRetentionDeletesOnlyFinalRowsOfItsDestination(t *testing.T) {
	r := newRig(t)
	r.sink.setDown(errors.New("down"))
	r.exec(`
		CREATE TABLE deletes (rows bigint);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.deletes SELECT count(*) FROM gone; RETURN NULL; END';
		CREATE TRIGGER note AFTER DELETE ON outbox.messages REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note();

		INSERT INTO outbox.messages (topic, key, destination, status, created_at, sent_at, closed_at)
		SELECT 'old', 'k', destination, status, at, at, at
		FROM unnest('{default,other}'::text[]) destination, CAST('2020-01-01Z' AS timestamptz) at,
		     unnest('{pending,scheduled,dead,retrying,held,sent,discarded,expired,unconfirmed}'::text[]) status;
		INSERT INTO outbox.messages (topic, status, sent_at) SELECT 'old', 'sent', '2020-01-01Z' FROM generate_series(1, 2500);
		INSERT INTO outbox.messages (topic, status, created_at, sent_at, closed_at) VALUES
			('final of late', 'sent', '2020-01-01Z', now() + interval '1 hour', NULL),
			('final of late', 'discarded', '2020-01-01Z', NULL, now() + interval '1 hour')`)
	relay := r.start(Config{Retention: time.Second})

	r.awaitRows(0, `destination = 'default' AND topic = 'old' AND status IN ('sent', 'discarded', 'expired', 'unconfirmed')`)
	r.awaitRounds(1, &relay.rounds.cleaner)
	r.awaitRows(5, `destination = 'default' AND topic = 'old'`)
	r.awaitRows(9, `destination = 'other'`)
	r.awaitRows(2, `topic = 'final of late'`)
	assert.EqualValues(t, jobRows, r.number(`SELECT max(rows) FROM deletes`))
}

func TestRetentionNoneDeletesOnConfirmAndForeverKeeps(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, destination, status, sent_at) VALUES ('t', 'kept', 'sent', '2000-01-01Z')`)
	r.exec(`INSERT INTO outbox.messages (topic, destination) VALUES ('t', 'kept'), ('t', 'default')`)
	// Marked sent, the row would soon be purged, and look as if it was deleted on confirm.
	r.exec(`ALTER TABLE outbox.messages ADD CHECK (destination = 'kept' OR status <> 'sent')`)
	forever := r.start(Config{Retention: RetainForever, Destination: "kept"})
	none := r.start(Config{Retention: RetainNone})
	r.awaitArrivals(2)
	r.awaitRows(0, `destination = 'default'`)
	r.awaitRows(0, `status <> 'sent'`)

	// A cleaner would start with the relay's other jobs, and purge at once.
	r.awaitRounds(2, &forever.rounds.scheduler, &none.rounds.cleaner)
	forever.stop()
	assert.Zero(t, forever.rounds.cleaner.Load())
	r.awaitRows(2, `destination = 'kept' AND status = 'sent'`)
}

func TestOverdueClaimsOfTheSameRoleAreEnded(t *testing.T) {
	r := newRig(t)
	overdue := r.begin(`SET LOCAL application_name = 'outbox-relay claim 1ms'`)
	inTime := r.begin(`SET LOCAL application_name = 'outbox-relay claim 3600000ms'`)
	stranger := r.begin(`SET LOCAL application_name = 'billing claim 1ms'`)
	r.start(Config{ClaimTimeout: time.Second})
	r.await("the claim to end", func() bool {
		_, err := overdue.Exec(t.Context(), `SELECT`)
		return err != nil
	})
	assert.NoError(t, inTime.Commit(t.Context()))
	assert.NoError(t, stranger.Commit(t.Context()))
}
