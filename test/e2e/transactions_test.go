package e2e

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

const gapsMetric = "outbox_relay_transaction_gaps_total"

// onceRig runs relays with Kafka's transactions, and a state topic of their own.
type onceRig struct {
	*rig.Rig
	stateTopic string
	settings   []string
}

func newOnceRig(t *testing.T, settings ...string) *onceRig {
	t.Parallel()
	if rig.SharedKafka(t).StandIn() {
		t.Skip("needs Apache Kafka itself")
	}
	r := &onceRig{Rig: rig.New(t, rig.Kafka)}
	r.stateTopic = "state." + r.Topic
	r.settings = append([]string{"RELAY_KAFKA_TRANSACTIONS=true", "RELAY_KAFKA_TRANSACTIONAL_ID=" + r.Topic, "RELAY_KAFKA_STATE_TOPIC=" + r.stateTopic}, settings...)
	return r
}

func (r *onceRig) start(settings ...string) *rig.Relay {
	return r.Start(slices.Concat(r.settings, settings)...)
}

func (r *onceRig) client(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(rig.SharedKafka(r.T).Brokers()...))...)
	require.NoError(r.T, err)
	r.T.Cleanup(client.Close)
	return client
}

func (r *onceRig) transactionalID() string {
	return r.Topic + "/" + rig.Value[string](r.Rig, `SELECT current_database()`) + "/outbox/default"
}

// crashBeforeTheMark leaves rows that Kafka has committed and Postgres has not marked.
func (r *onceRig) crashBeforeTheMark(rows ...rig.Row) []string {
	r.Exec(`CREATE FUNCTION no_marks() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no marks today'; END $$;
		CREATE TRIGGER no_marks BEFORE UPDATE OR DELETE ON outbox.messages FOR EACH ROW EXECUTE FUNCTION no_marks()`)
	ids := r.Commit(rows...)
	relay := r.start()
	relay.AwaitLog("no marks today")
	require.NoError(r.T, relay.Kill())
	r.Exec(`DROP FUNCTION no_marks CASCADE`)
	require.Len(r.T, r.Messages(), len(rows))
	require.Equal(r.T, len(rows), r.Count(`status = 'pending'`))
	return ids
}

func TestRowsThatKafkaCommittedBeforeACrashAreMarkedAndNotSentAgain(t *testing.T) {
	for name, settings := range map[string][]string{
		"kept":        nil,
		"deleted":     {"RELAY_RETENTION=none"},
		"by a daemon": {"RELAY_SCHEMA=outbox*"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newOnceRig(t)
			r.crashBeforeTheMark(rig.Spread(300, "key", 20)...)
			r.Commit(rig.Spread(300, "key", 20)...)
			relay := r.start(settings...)
			verdict := r.Audit(0)
			require.Equal(t, 600, verdict.Arrived)
			require.Zero(t, verdict.Duplicates)
			require.Regexp(t, `committed_but_unmarked\W+300`, relay.Log())
			require.Zero(t, relay.Metric(gapsMetric))
		})
	}
}

// The last receipt lies far back, behind another's open transaction, and ahead of one that was never committed.
func TestTheLastReceiptIsFoundInABusyStateTopic(t *testing.T) {
	r := newOnceRig(t)
	require.NoError(t, rig.SharedKafka(t).AddTopic(t.Context(), r.stateTopic, 1, nil))
	leaveOpen := func(id string, records int) {
		producer := r.client(kgo.TransactionalID(id), kgo.TransactionTimeout(10*time.Minute))
		require.NoError(t, producer.BeginTransaction())
		batch := make([]*kgo.Record, records)
		for i := range batch {
			batch[i] = &kgo.Record{Topic: r.stateTopic, Key: []byte(id), Value: []byte("never committed")}
		}
		require.NoError(t, producer.ProduceSync(t.Context(), batch...).FirstErr())
	}
	leaveOpen("before."+r.Topic, 1)
	r.crashBeforeTheMark(rig.Spread(50, "key", 5)...)
	leaveOpen("after."+r.Topic, 5000)
	leaveOpen(r.transactionalID(), 1)

	relay := r.start()
	require.Zero(t, r.Audit(0).Duplicates)
	require.Zero(t, relay.Metric(gapsMetric))
}

func TestALostReceiptGivesDuplicatesAndSaysSo(t *testing.T) {
	for name, lose := range map[string]func(*onceRig){
		"the state topic is deleted": func(r *onceRig) {
			_, err := kadm.NewClient(r.client()).DeleteTopic(r.T.Context(), r.stateTopic)
			require.NoError(r.T, err)
		},
		"the record is overwritten": func(r *onceRig) {
			record := &kgo.Record{Topic: r.stateTopic, Key: []byte(r.transactionalID()), Value: []byte("{}")}
			require.NoError(r.T, r.client().ProduceSync(r.T.Context(), record).FirstErr())
		},
		"the prefix is changed": func(r *onceRig) { r.settings = append(r.settings, "RELAY_KAFKA_TRANSACTIONAL_ID="+rand.Text()) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newOnceRig(t)
			r.crashBeforeTheMark(rig.Spread(10, "key", 3)...) // even the very first transaction
			lose(r)
			relay := r.start()
			require.Equal(t, 10, r.Audit(0).Duplicates)
			require.Regexp(t, `ERROR.*messages may be sent twice`, relay.Log())
			require.EqualValues(t, 1, relay.Metric(gapsMetric))
			require.Contains(t, r.Command(nil, "status"), "may have been sent twice")
			require.Contains(t, r.Command(r.settings, "doctor"), "may have sent messages twice")
		})
	}
}

func TestAReceiptDoesNotMarkAnotherSendingOfItsRow(t *testing.T) {
	for name, change := range map[string]string{
		"a replay":              `UPDATE outbox.messages SET replays = 1`,
		"a new row with the id": `WITH old AS (DELETE FROM outbox.messages RETURNING *) INSERT INTO outbox.messages (id, topic, key, payload) SELECT id, topic, key, payload FROM old`,
		"and with the seq too":  `UPDATE outbox.messages SET created_at = created_at + interval '1 microsecond'`,
	} {
		t.Run(name, func(t *testing.T) {
			r := newOnceRig(t)
			r.crashBeforeTheMark(rig.Following(1, "key")...)
			r.Exec(change)
			r.start()
			require.Equal(t, 1, r.Audit(0).Duplicates)
		})
	}
}

func TestAReplayIsTheOnlyRepeat(t *testing.T) {
	r := newOnceRig(t)
	ids := r.Commit(rig.Spread(5, "key", 5)...)
	first := r.start()
	r.Audit(0)
	require.NoError(t, first.Kill())
	r.start() // which takes over only once it has a row to send
	require.Contains(t, r.Command(nil, "replay", ids[0]), "Replayed 1")
	require.Equal(t, 1, r.Audit(0).Duplicates)
}

func TestARefusedRecordAbortsATransactionAndTheRestGoOnce(t *testing.T) {
	r := newOnceRig(t, "RELAY_MAX_ATTEMPTS=1")
	compacted := broker.NewKafka(rig.SharedKafka(t), map[string]string{"cleanup.policy": "compact", "max.message.bytes": "4096"})
	small := "small." + r.Topic
	require.NoError(t, compacted.AddTopic(t.Context(), small))
	noise := make([]byte, 8*rig.KiB)
	_, _ = rand.Read(noise)

	good := rig.Spread(400, "key", 40)
	for i := range good {
		if i%3 == 0 { // each key alternates between topics, and these are too many for one batch
			good[i].Topic = small
		}
	}
	good = append(good, rig.Row{Topic: small, Key: "squeezed", Binary: make([]byte, 8*rig.KiB)})
	bad := []rig.Row{
		{Topic: small, Key: "large", Binary: noise},
		{Topic: small, Text: new("a compacted topic needs a key")},
		{Topic: "missing." + r.Topic, Key: "lost", Text: new("")},
	}
	behind := slices.Concat(rig.Following(2, "large"), rig.Following(2, "lost"))
	r.Commit(slices.Concat(good[:200], bad, behind, good[200:])...)
	relay := r.start()

	r.AwaitRows(0, `status = 'pending'`)
	require.NoError(t, compacted.Read(t.Context(), func(m broker.Message) { r.Arrivals = append(r.Arrivals, m.Arrival()) }))
	require.Zero(t, r.Audit(len(bad)+len(behind)).Duplicates)
	for _, cause := range []string{"max.message.bytes is 4096", "INVALID_RECORD", "UNKNOWN_TOPIC"} {
		require.Equal(t, 1, r.Count(fmt.Sprintf(`status = 'dead' AND last_error LIKE '%%%s%%'`, cause)), cause)
	}
	require.NotContains(t, relay.Log(), "delivery failed")
}

func TestOneRelayHoldsTheDestinationUntilItFreezes(t *testing.T) {
	r := newOnceRig(t, "RELAY_CLAIM_TIMEOUT=10s", "RELAY_FORMAT=cloudevents")
	write := func(rounds int) {
		for range rounds {
			r.Commit(rig.Spread(10, "key", 4)...)
			r.AwaitRows(0, `status <> 'sent'`)
		}
	}
	first := r.start()
	write(1)
	second := r.start()
	second.AwaitReady()
	write(30)
	// A stall of the machine can cause one. Relays that raced for each batch would cause many.
	require.Less(t, strings.Count(first.Log()+second.Log(), "took over"), 6)

	for _, relay := range []*rig.Relay{first, second} {
		r.Commit(rig.Spread(2000, "key", 4)...)
		require.NoError(t, relay.Freeze())
		write(2)
		require.NoError(t, relay.Thaw())
		write(2)
	}
	require.Contains(t, second.Log(), "took over")
	for _, m := range r.Messages() {
		require.Equal(t, m.ID, m.Headers["ce_id"])
	}
	require.Zero(t, r.Audit(0).Duplicates)
}

func TestMarksThatAFailoverLostAreReported(t *testing.T) {
	r := newOnceRig(t)
	relay := r.start()
	for range 3 {
		r.Commit(rig.Following(1, "key")...)
		r.AwaitRows(0, `status <> 'sent'`)
	}
	r.Exec(`UPDATE outbox.lanes SET receipts = CASE lane WHEN -2 THEN 1 END, generation = generation + 2;
		UPDATE outbox.messages SET status = 'pending' WHERE seq > 1`)
	relay.AwaitLog("lost commits in a failover")
	require.Equal(t, 1, r.Audit(0).Duplicates, "the last transaction's row is known")
}

func TestBatchesShrinkUntilTheirReceiptFits(t *testing.T) {
	r := newOnceRig(t, "RELAY_KAFKA_MAX_REQUEST_BYTES=8KiB")
	r.Commit(rig.Spread(600, "key", 100)...)
	relay := r.start()
	require.Zero(t, r.Audit(0).Duplicates)
	require.Contains(t, relay.Log(), "RELAY_KAFKA_MAX_REQUEST_BYTES")
}

func TestALockedRowStopsATransactionalRelayAndItSaysSo(t *testing.T) {
	r := newOnceRig(t)
	r.Commit(rig.Spread(5, "key", 5)...)
	locker := r.Begin()
	_, err := locker.Exec(t.Context(), `SELECT FROM outbox.messages LIMIT 1 FOR UPDATE`)
	require.NoError(t, err)
	r.start().AwaitUnready("another transaction has locked a row")
	require.NoError(t, locker.Rollback(t.Context()))
	require.Zero(t, r.Audit(0).Duplicates)
}

func TestTransactionsAreRefusedWithSettingsThatDoNotFit(t *testing.T) {
	r := newOnceRig(t)
	for want, settings := range map[string][]string{
		"RELAY_KAFKA_TRANSACTIONAL_ID is not set": {"RELAY_KAFKA_TRANSACTIONAL_ID="},
		`the state topic "a b" is not a legal`:    {"RELAY_KAFKA_STATE_TOPIC=a b"},
		"RELAY_DELIVERY is at-most-once":          {"RELAY_DELIVERY=at-most-once", "RELAY_DESTINATION=metrics"},
	} {
		require.Contains(t, r.Command(slices.Concat(r.settings, settings), "run"), want)
	}
}
