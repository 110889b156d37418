package engine

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// Writers draw, commit and roll back between any two statements of a poll.
func TestFloorNeverPassesARowThatCanStillBePending(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		var last int64
		var pending []int64
		open := map[string][]int64{}
		names := []string{"a0", "b0", "c0"}
		act := func() {
			for range random.IntN(3) {
				i := random.IntN(len(names))
				switch n := random.IntN(6); {
				case n < 2:
					last++
					open[names[i]] = append(open[names[i]], last)
				case n < 4:
					if n == 2 {
						pending = append(pending, open[names[i]]...)
					}
					delete(open, names[i])
					names[i] = fmt.Sprint(names[i][:1], random.Uint64())
				case len(pending) > 0:
					slices.Sort(pending)
					pending = pending[1:]
				}
			}
		}
		f := newFloors()
		poll := func(between func()) {
			s := &outboxdb.Poll{Epoch: "one", LastSeq: last}
			between()
			for name := range open {
				s.Writers = append(s.Writers, name)
			}
			between()
			s.Lanes[0].Floor = f.lanes[0]
			if len(pending) > 0 {
				s.Lanes[0].Head = slices.Min(pending)
			}
			require.True(t, f.update(s, true))
		}
		for range 60 {
			poll(act)
			act()
			possible := append([]int64{last + 1}, pending...)
			for _, seqs := range open {
				possible = append(possible, seqs...)
			}
			require.LessOrEqual(t, f.lanes[0].Seq, slices.Min(possible), "seed %d", seed)
		}
		open, pending = nil, nil
		poll(func() {})
		require.Equal(t, last+1, f.lanes[0].Seq, "seed %d: with all quiet, the floor reaches the top", seed)
	}
}

// lagBehind sends later rows while a writer is open, and gives the floors every
// chance to pass the writer's seq.
func lagBehind(r *rig, relay running, seq int64) {
	before := r.sink.count()
	for i := range 5 {
		r.insert("t", "other", "later")
		r.awaitArrivals(before + i + 1)
		r.awaitRounds(1, &relay.rounds.writerPolls)
	}
	for _, floor := range relay.dispatcher.sharedFloors.Load() {
		assert.LessOrEqual(r.t, floor.Seq, seq)
	}
}

func TestFloorWaitsForAnOpenWriter(t *testing.T) {
	const write = `INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'k', 'late')`
	for name, statements := range map[string][]string{
		"plain":                         {write},
		"in a released savepoint":       {`SAVEPOINT s`, write, `RELEASE s`},
		"after a rolled-back savepoint": {`SAVEPOINT s`, write, `ROLLBACK TO s`, write},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			relay := r.start(Config{})
			tx := r.begin(statements...)
			seq := r.number(`SELECT last_value FROM outbox.messages_seq_seq`)
			lagBehind(r, relay, seq)

			require.NoError(t, tx.Commit(t.Context()))
			r.awaitArrivals(6)
			assert.Equal(t, "late", r.sink.bodies()[5])
			r.awaitFloorsAbove(relay, seq+5)
		})
	}
}

func TestFloorWaitsForAPreparedWriterAcrossARestart(t *testing.T) {
	r, server := newRigWithOwnServer(t, "max_prepared_transactions=2")
	relay := r.start(Config{})
	tx := r.begin(`INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'k', 'late')`)
	lagBehind(r, relay, 1)
	_, err := tx.Exec(t.Context(), `PREPARE TRANSACTION 'p'`)
	require.NoError(t, err, "a writer that notified could not be prepared")
	lagBehind(r, relay, 1)
	assert.False(t, relay.bell.listening.Load())

	require.NoError(t, server.Stop())
	require.NoError(t, server.Start(t.Context()))
	r.db.Reset()
	lagBehind(r, relay, 1)

	r.exec(`COMMIT PREPARED 'p'`)
	r.awaitRows(16, `status = 'sent'`)
}

func TestFloorsAreForgottenWhenTheSequenceGoesBack(t *testing.T) {
	above := outboxdb.Poll{Epoch: "one", LastSeq: 200}
	for name, back := range map[string]outboxdb.Poll{
		"new epoch, though it caught up": {Epoch: "two", LastSeq: 300},
		"lower value":                    {Epoch: "one", LastSeq: 2},
	} {
		f := newFloors()
		require.True(t, f.update(&above, true))
		require.EqualValues(t, 201, f.lanes[0].Seq)
		assert.False(t, f.update(&back, true), name)
		assert.Equal(t, floors{lanes: outboxdb.ZeroFloors(), lowerings: 1}, f, name)
	}
}

func TestEpochChangesWithEachWayOfTurningTheSequenceBack(t *testing.T) {
	r, server := newRigWithOwnServer(t)
	db := r.queue()
	seen := map[string]bool{}
	expectNewEpoch := func(after string) {
		var poll *outboxdb.Poll
		var err error
		r.await("the database", func() bool {
			if err = db.Prepare(t.Context()); err == nil {
				poll, err = db.Poll(t.Context(), outboxdb.PollRequest{Floors: outboxdb.ZeroFloors()})
			}
			return err == nil && !seen[poll.Epoch]
		})
		t.Log("after", after, "the epoch is", poll.Epoch)
		seen[poll.Epoch] = true
	}
	expectNewEpoch("the start")
	r.exec(`TRUNCATE outbox.messages RESTART IDENTITY`)
	expectNewEpoch("a restart of the identity")

	// One backend's crash restarts all the others under the same postmaster.
	backend, err := os.FindProcess(int(r.number(`SELECT pg_backend_pid()`)))
	require.NoError(t, err)
	require.NoError(t, backend.Kill())
	expectNewEpoch("a backend's crash")

	require.NoError(t, server.Stop())
	require.NoError(t, server.Start(t.Context()))
	expectNewEpoch("a clean restart")
}

func TestAnUnrelatedTransactionDoesNotHoldTheFloor(t *testing.T) {
	r := newRig(t)
	r.exec(`CREATE TABLE other (n serial)`)
	r.begin(`INSERT INTO other DEFAULT VALUES`, `SELECT count(*) FROM outbox.messages`)
	relay := r.start(Config{})
	r.insert("t", "k", "one")
	r.awaitFloorsAbove(relay, 1)
}

func TestARowResetByHandIsSentAgain(t *testing.T) {
	r := newRig(t)
	relay := r.start(Config{})
	r.insert("t", "k", "one")
	r.awaitFloorsAbove(relay, 1)
	r.exec(`UPDATE outbox.messages SET status = 'pending'`)
	r.awaitArrivals(2)
}

func TestACachedSequenceIsRefused(t *testing.T) {
	r := newRig(t)
	r.exec(`ALTER TABLE outbox.messages ALTER seq SET CACHE 20`)
	r.insert("t", "k", "one")
	relay := r.start(Config{})
	r.awaitUnready(relay, "CACHE 20")
	assert.Zero(t, r.sink.count())

	r.exec(`ALTER TABLE outbox.messages ALTER seq SET CACHE 1`)
	r.awaitArrivals(1)
}

// pinned has a writer open below 6,000 sent rows, and floors that have passed it.
func pinned(r *rig, statements ...string) pgx.Tx {
	relay := r.start(Config{})
	tx := r.begin(statements...)
	r.exec(`INSERT INTO outbox.messages (topic, key) SELECT 't', n::text FROM generate_series(1, 6000) n`)
	r.awaitArrivals(6000)
	r.awaitFloorsAbove(relay, 6000)
	return tx
}

func TestFloorsPassASlowWriterAndReturnForIt(t *testing.T) {
	const write = `INSERT INTO outbox.messages (topic, key, payload) VALUES ('t', 'k', 'first')`
	for name, statements := range map[string][]string{
		"plain":                {write},
		"in an open savepoint": {`SAVEPOINT s`, write, `ROLLBACK TO s`, write},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			tx := pinned(r, statements...)
			_, err := tx.Exec(t.Context(), insertSQL, "t", "k", "second")
			require.NoError(t, err)
			require.NoError(t, tx.Commit(t.Context()))
			r.insert("t", "k", "third")
			r.awaitArrivals(6003)
			assert.Equal(t, []string{"first", "second", "third"}, r.sink.bodies()[6000:])
		})
	}
}

// The writer commits between a poll and its claim, where no test of the whole relay can aim.
func TestAClaimIsEmptyOnceAPassedWriterHasEnded(t *testing.T) {
	r := newRig(t)
	db := r.queue()
	require.NoError(t, db.Prepare(t.Context()))
	tx := r.begin(`INSERT INTO outbox.messages (topic, key) VALUES ('t', 'k')`)
	r.insert("t", "k", "above the floor")

	poll, err := db.Poll(t.Context(), outboxdb.PollRequest{Floors: outboxdb.ZeroFloors(), Writers: true})
	require.NoError(t, err)
	ids, err := db.Transactions(t.Context(), poll.Writers)
	require.NoError(t, err)
	require.Len(t, ids, 1)
	lane := int(r.number(`SELECT lane FROM outbox.messages`))
	claimed := func() int {
		claim, err := db.Claim(t.Context(), outboxdb.Request{
			Epoch: poll.Epoch, Floors: []outboxdb.Floor{{Lane: lane, Seq: 2}}, Timeout: time.Minute,
			Read: outboxdb.Read{
				Cursors: []outboxdb.Cursor{{Lane: lane, First: 2, Last: 9, Rows: 10}},
				Limits:  outboxdb.Limits{Passed: []uint64{ids[poll.Writers[0]]}, Rows: 10, Bytes: 1000},
			},
		})
		require.NoError(t, err)
		claim.End(t.Context())
		return len(claim.Rows)
	}
	assert.Equal(t, 1, claimed())
	require.NoError(t, tx.Commit(t.Context()))
	assert.Zero(t, claimed())
}
