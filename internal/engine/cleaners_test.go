package engine

import (
	"context"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const everyTable = `outbox.schema_migrations, outbox.pauses, outbox.messages, outbox.lanes, outbox.epoch, outbox.actions`

func TestARelayGoesOnAfterATestCleaner(t *testing.T) {
	r := newRig(t)
	relay := r.start(Config{})
	var want []string
	write := func() {
		for range 20 {
			want = append(want, strconv.Itoa(len(want)))
			r.insert("t", "k", want[len(want)-1])
		}
		r.awaitArrivals(len(want))
		r.awaitRows(0, `status <> 'sent'`)
	}
	write()
	for _, clean := range []string{
		`TRUNCATE outbox.messages RESTART IDENTITY`,
		`TRUNCATE ` + everyTable + ` RESTART IDENTITY CASCADE`,
		`SET LOCAL session_replication_role = replica; DELETE FROM outbox.messages; DELETE FROM outbox.lanes;
		 DELETE FROM outbox.epoch; DELETE FROM outbox.schema_migrations; ALTER SEQUENCE outbox.messages_seq_seq RESTART`,
		`ALTER TABLE outbox.messages DISABLE TRIGGER ALL; TRUNCATE ` + everyTable + `; ALTER TABLE outbox.messages ENABLE TRIGGER ALL`,
	} {
		r.awaitFloorsAbove(relay, r.number(`SELECT max(seq) FROM outbox.messages`))
		r.exec(clean)
		write()
	}

	relay.stop()
	r.exec(`TRUNCATE ` + everyTable + ` RESTART IDENTITY`)
	r.start(Config{})
	write()
	assert.Equal(t, want, r.sink.bodies())
}

// A cleaner locks the tables in an order of its own. Of two that wait for each
// other, the server ends the one that has waited longer.
func TestATruncateIsNotTheVictimOfADeadlockWithAPoll(t *testing.T) {
	r := newRig(t)
	r.exec(`DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET deadlock_timeout = 5000', current_database()); END $$`)
	queue := r.queue()
	poll := func() error {
		_, err := queue.Poll(t.Context(), outboxdb.PollRequest{Floors: outboxdb.ZeroFloors()})
		return err
	}
	require.NoError(t, queue.Prepare(t.Context()))
	require.NoError(t, poll())
	awaitWaiter := func(table string, done chan error) {
		r.await("a wait for "+table, func() bool {
			return len(done) > 0 || r.number(`SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
				WHERE datname = current_database() AND relation = $1::regclass AND NOT granted`, table) > 0
		})
	}

	// This stops the poll halfway, as the scheduler of a busy machine can.
	delay := r.begin(`LOCK outbox.lanes`)
	polled, truncated := make(chan error, 1), make(chan error, 1)
	go func() { polled <- poll() }()
	awaitWaiter("outbox.lanes", polled)
	cleaner := r.begin()
	go func() {
		_, err := cleaner.Exec(context.Background(), `TRUNCATE outbox.messages RESTART IDENTITY; COMMIT`)
		truncated <- err
	}()
	awaitWaiter("outbox.messages_seq_seq", truncated)
	require.NoError(t, delay.Commit(t.Context()))

	assert.NoError(t, <-truncated)
	assert.NoError(t, <-polled)
}
