//go:build examples

package languages

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
)

func TestConsumers(t *testing.T) {
	all := languages(t)
	for _, consumer := range all {
		t.Run(consumer.name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, consumer)
			for _, producer := range all {
				if producer.name != consumer.name {
					r.duplicatesHaveOneEffect(producer)
				}
			}
			r.failureHoldsItsKeyUntilRetried()
			r.badInputIsParked()
			r.outagesLoseNothing()
			r.killLosesNothing()
		})
	}
}

func (r *rig) duplicatesHaveOneEffect(producer language) {
	account := producer.name + `'größe"注文`
	first := r.send(producer, account, producer.name+"-1", 1)
	second := r.send(producer, account, producer.name+"-2", 2)
	require.Equal(r, first, r.send(producer, account, producer.name+"-1", 1), "a repeated reference keeps its id")
	r.awaitRows([]string{first}, "SELECT outbox.derive_id($1, $2)::text", topic, producer.name+"-1")
	r.resend()
	// A key keeps its order, so once this is booked the copies have been through.
	last := r.deposit(account, 3)
	r.awaitLedger(account, "1", "2", "3")

	var keys, delivered []string
	for _, id := range []string{first, second, last} {
		keys = append(keys, inbox.IdempotencyKey("ledger", id))
	}
	r.awaitRows(keys, "SELECT idempotency_key FROM ledger WHERE account = $1 ORDER BY seq", account)
	r.awaitParked()

	r.awaitSent()
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	require.NoError(r, r.witness.Read(ctx, func(m broker.Message) {
		if m.Key != nil && *m.Key == account {
			delivered = append(delivered, m.ID)
		}
	}))
	require.Equal(r, []string{first, second, first, second, last}, delivered)
}

func (r *rig) failureHoldsItsKeyUntilRetried() {
	r.exec("ALTER TABLE ledger ADD CONSTRAINT unlucky CHECK (cents <> 13)")
	r.deposit("held", 13)
	r.deposit("held", 14)
	r.awaitParked("failed", "waiting")
	r.awaitRows([]string{"5"}, "SELECT attempts::text FROM inbox.parked WHERE error LIKE '%unlucky%'")
	r.deposit("free", 15)
	r.awaitLedger("free", "15")
	r.awaitLedger("held")

	r.exec("ALTER TABLE ledger DROP CONSTRAINT unlucky")
	r.retryParked()
	r.awaitLedger("held", "13", "14")
}

func (r *rig) retryParked() {
	var ids []string
	require.NoError(r, r.db.QueryRow(r.Context(), "SELECT array_agg(id::text) FROM inbox.parked WHERE reason <> 'waiting'").Scan(&ids))
	r.run("retry", append([]string{testenv.RelayBinary(r), "inbox", "retry"}, ids...), []string{"RELAY_DATABASE_URL=" + r.db.Config().ConnString()})
	r.awaitParked()
}

func (r *rig) badInputIsParked() {
	body := func(cents string) string { return `{"account": "bad", "cents": ` + cents + `}` }
	r.publish("taken", body("1"), map[string]string{"binary": "\x00\xff"})
	r.awaitLedger("bad", "1")

	r.publish("taken", body("2"), nil)
	r.publish("", body("3"), map[string]string{"binary": "\x00\xff"})
	r.publish("zero\x00", body("4"), nil)
	r.publish("altered", body("5"), map[string]string{"outbox-sha256": strings.Repeat("0", 64)})
	r.publish("no time", body("6"), map[string]string{"outbox-created-at": "yesterday"})
	r.publish("no such day", body("7"), map[string]string{"outbox-created-at": "2020-02-31T00:00:00Z"})
	r.publish("old", body("8"), map[string]string{"outbox-created-at": "2020-01-01T00:00:00Z"})
	r.awaitParked("conflict", "corrupt", "corrupt", "corrupt", "no_id", "no_id", "too_old")
	r.awaitRows([]string{"AP8="}, "SELECT headers #>> '{binary,base64}' FROM inbox.parked WHERE headers ? 'binary'")
	r.awaitLedger("bad", "1")

	r.retryParked()
	r.awaitRows(strings.Fields("1 2 3 4 5 6 7 8"), "SELECT cents::text FROM ledger WHERE account = 'bad' ORDER BY cents")
}

// whileBooking interrupts the consumer between its claim and its commit.
func (r *rig) whileBooking(account string, interrupt func()) {
	locker, err := connect(r.T, r.db.Config().ConnString()).Begin(r.Context())
	require.NoError(r, err)
	_, err = locker.Exec(r.Context(), "LOCK ledger")
	require.NoError(r, err)
	r.deposit(account, 1)
	r.awaitRows([]string{"RowExclusiveLock"}, `SELECT DISTINCT mode FROM pg_locks JOIN pg_database d ON d.oid = database
		WHERE datname = current_database() AND relation = 'ledger'::regclass AND NOT granted`)
	interrupt()
	require.NoError(r, locker.Rollback(r.Context()))
	r.deposit(account, 2)
	r.awaitLedger(account, "1", "2")
	r.awaitParked()
}

func (r *rig) outagesLoseNothing() {
	r.whileBooking("database outage", func() {
		r.toDatabase.Refuse(true)
		r.await("the consumer to miss its database", func(c *assert.CollectT) {
			assert.Contains(c, r.consumer.Log(), "waiting for the database")
		})
		r.toDatabase.Refuse(false)
	})
	if r.toRabbitMQ != nil {
		r.whileBooking("lost acknowledgement", r.toRabbitMQ.Cut)
	}
}

func (r *rig) killLosesNothing() {
	r.whileBooking("kill", func() {
		require.NoError(r, r.consumer.Kill())
		r.startConsumer()
	})
}
