package migrations_test

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// receive stores messages for billing. A message's key is the letter that its id starts with, and "-" is none.
func (s session) receive(ids ...string) (outcomes string) {
	s.t.Helper()
	for _, id := range ids {
		outcomes += " " + s.text(`inbox.receive('billing', $1, 'body', nullif(left($1, 1), '-')::bytea)`, id)
	}
	return outcomes[1:]
}

// take requires that exactly the messages in want can be taken, and returns their receipts.
func (s session) take(want string) (receipts []string) {
	s.t.Helper()
	var ids []string
	var id, receipt string
	rows, _ := s.conn.Query(s.t.Context(), `SELECT message_id, receipt FROM inbox.take('billing', 100) ORDER BY message_id COLLATE "C"`)
	_, err := pgx.ForEachRow(rows, []any{&id, &receipt}, func() error {
		ids, receipts = append(ids, id), append(receipts, receipt)
		return nil
	})
	require.NoError(s.t, err)
	require.Equal(s.t, want, strings.Join(ids, " "))
	return receipts
}

func (s session) finish(receipts ...string) {
	s.t.Helper()
	for _, receipt := range receipts {
		require.Equal(s.t, "true", s.text(`inbox.finish($1)`, receipt))
	}
}

// hurry ends every lease and every wait.
func (s session) hurry() {
	s.exec(`UPDATE inbox.parked SET run_after = now() WHERE run_after > now()`)
}

func (s session) parked() string {
	return s.text(`SELECT string_agg(concat_ws(':', message_id, reason, attempts, CASE WHEN run_after IS NULL THEN 'stopped' END), ' ' ORDER BY id) FROM inbox.parked`)
}

func (s session) leftovers() string {
	return s.text(`(SELECT count(*) FROM inbox.parked) + (SELECT count(*) FROM inbox.ready)`)
}

func TestTakeGivesEachKeyInOrderAndEachMessageOnce(t *testing.T) {
	s := newOutbox(t)
	require.Equal(t, "waiting waiting waiting waiting waiting duplicate", s.receive("a1", "a2", "b1", "-1", "-2", "a1"))
	s.exec(`SELECT inbox.receive('stock', 'a0', 'body', 'a')`)
	first := s.take("-1 -2 a1 b1")
	s.take("")
	s.finish(first...)
	assert.Equal(t, "false", s.text(`inbox.finish($1)`, first[2]))
	assert.Equal(t, "duplicate", s.receive("a1"))
	s.finish(s.take("a2")...)
	assert.Equal(t, "false", s.text(`inbox.claim('billing', 'a2')`), "finish made the claim")
	s.finish(s.text(`SELECT receipt FROM inbox.take('stock')`))
	assert.Equal(t, "0", s.leftovers())
}

func TestTakeAndFinishKeepTheirPlans(t *testing.T) {
	const messages = 200
	s := newOutbox(t)
	s.exec(`SELECT inbox.receive('billing', n::text, 'body', (n % 10)::text::bytea) FROM generate_series(1, $1::int) n`, messages)
	plans := 0
	config := s.conn.Config()
	config.RuntimeParams["debug_print_plan"], config.RuntimeParams["client_min_messages"] = "on", "log"
	config.OnNotice = func(*pgconn.PgConn, *pgconn.Notice) { plans++ }
	conn, err := pgx.ConnectConfig(t.Context(), config)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	worker := session{t: t, conn: conn}
	for range messages {
		worker.finish(worker.text(`SELECT receipt FROM inbox.take('billing')`))
	}
	assert.Positive(t, plans)
	assert.Less(t, plans, messages, "some query is planned for every message")
}

func TestTakeReturnsTheWholeMessage(t *testing.T) {
	s := newOutbox(t)
	s.exec(`SELECT inbox.receive('billing', 'm', '\x00ff', '\xfe', 'orders', '{"h": "v"}', 'paid', 'text/plain')`)
	assert.JSONEq(t, `{"message_id": "m", "topic": "orders", "key": "\\xfe", "type": "paid", "content_type": "text/plain", "headers": {"h": "v"},
		"body": "\\x00ff", "attempts": 1, "idempotency_key": "`+s.text(`inbox.idempotency_key('billing', 'm')`)+`"}`,
		s.text(`SELECT to_jsonb(m) - 'receipt' FROM inbox.take('billing') m`))
}

func TestALapsedLeaseCostsAnAttemptAndItsWorkerIsTold(t *testing.T) {
	s := newOutbox(t)
	s.exec(`SELECT inbox.configure('billing', max_attempts => 2)`)
	s.receive("a1", "a2")
	late := s.text(`SELECT receipt FROM inbox.take('billing', lease => '20ms')`)
	s.exec(`SELECT pg_sleep(0.02)`)
	s.take("a1")
	assert.Equal(t, "false", s.text(`inbox.finish($1)`, late))
	assert.Equal(t, "false", s.text(`inbox.fail($1, 'late', true)`, late))
	assert.Equal(t, "0", s.text(`SELECT count(*) FROM inbox.claims`))
	s.hurry()
	s.take("")
	assert.Equal(t, "a1:crashed:2:stopped a2:waiting:0", s.parked())

	s.exec(`UPDATE inbox.parked SET run_after = now(), attempts = 0 WHERE message_id = 'a1'`) // an operator's retry
	again := s.take("a1")
	assert.Equal(t, "false", s.text(`inbox.finish($1)`, late))
	s.finish(again...)
	s.take("a2")
}

func TestAWorkerThatLosesItsLeaseInsideFinishLeavesNoClaim(t *testing.T) {
	s := newOutbox(t)
	rival, late := s.another(), s.another()
	s.receive("a1")
	receipt := s.take("a1")[0]
	rival.exec(`BEGIN; SELECT inbox.claim('billing', 'a1')`)
	late.exec(`CREATE TEMP TABLE result (won boolean)`)
	finished := late.block(`INSERT INTO result SELECT inbox.finish('` + receipt + `')`)
	s.hurry()
	fresh := s.take("a1")
	rival.exec(`ROLLBACK`)
	require.NoError(t, <-finished)
	assert.Equal(t, "false", late.text(`TABLE result`))
	s.finish(fresh...)
}

func TestRetriesDoubleForAboutAnHourAndHoldOnlyTheirKey(t *testing.T) {
	s := newOutbox(t)
	assert.Equal(t, "true", s.text(`SELECT bool_and(extract(epoch FROM inbox.retry_wait('billing', n)) / least(2 ^ (n - 1), 300) BETWEEN 0.9 AND 1) FROM generate_series(1, 19) n`))
	assert.Equal(t, "NULL", s.text(`inbox.retry_wait('billing', 20)`))

	s.exec(`SELECT inbox.configure('billing', max_attempts => 3); SELECT inbox.configure('billing', retry_min => '1 hour')`)
	s.receive("a1", "a2")
	s.exec(`SELECT inbox.fail($1, 'declined')`, s.take("a1")[0])
	assert.Equal(t, "true", s.text(`SELECT run_after - now() BETWEEN '50 minutes' AND '1 hour' AND error = 'declined' FROM inbox.parked WHERE message_id = 'a1'`))
	s.receive("b1")
	s.exec(`SELECT inbox.fail($1, 'no such account', permanent => true)`, s.take("b1")[0])
	s.exec(`SELECT inbox.configure('billing', retry_min => '20ms', retry_max => '20ms')`)
	s.hurry()
	for range 2 {
		s.exec(`SELECT inbox.fail($1, 'declined'), pg_sleep(0.02)`, s.take("a1")[0])
	}
	s.take("")
	assert.Equal(t, "a1:failed:3:stopped a2:waiting:0 b1:failed:1:stopped", s.parked())
	s.exec(`DELETE FROM inbox.parked WHERE message_id = 'a1'`)
	s.take("a2")
}

func TestNobodyWaitsForAHandlerOrOvertakesIt(t *testing.T) {
	for _, end := range []struct{ command, next string }{{"COMMIT", "a2"}, {"ROLLBACK", "a1"}} {
		t.Run(end.command, func(t *testing.T) {
			s := newOutbox(t)
			handler := s.another()
			s.exec(`SET lock_timeout = '1ms'`)
			s.receive("a1")
			handler.exec(`BEGIN`)
			handler.finish(s.text(`SELECT receipt FROM inbox.take('billing', lease => '1ms')`))
			assert.Equal(t, "duplicate waiting waiting", s.receive("a1", "a2", "b1"))
			s.exec(`SELECT pg_sleep(0.002)`)
			s.finish(s.take("b1")...)
			s.take("")
			handler.exec(end.command)
			s.take(end.next)
		})
	}
}

func TestAnArrivalIsNotStrandedByAHandlerThatCannotSeeIt(t *testing.T) {
	for _, level := range []string{"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"} {
		t.Run(level, func(t *testing.T) {
			s := newOutbox(t)
			handler, receiver := s.another(), s.another()
			s.receive("a1")
			receipt := s.take("a1")[0]
			handler.exec(`BEGIN ISOLATION LEVEL ` + level + `; SELECT 1`)
			receiver.exec(`BEGIN`)
			receiver.receive("a2")
			finished := handler.block(`SELECT inbox.finish('` + receipt + `')`)
			receiver.exec(`COMMIT`)
			require.NoError(t, <-finished)
			s.take("")
			handler.exec(`COMMIT`)
			handler.exec(`BEGIN ISOLATION LEVEL ` + level)
			handler.finish(s.take("a2")...)
			handler.exec(`COMMIT; SELECT inbox.drop_gaps()`)
			assert.Equal(t, "0", s.leftovers())
		})
	}
}

func TestWhatCommitsLateIsStillFound(t *testing.T) {
	s := newOutbox(t)
	slow, quitter := s.another(), s.another()
	slow.exec(`BEGIN; SELECT inbox.park('billing', 'waiting', message_id => 'a1', key => 'a')`)
	s.receive("b1")
	quitter.exec(`BEGIN`)
	quitter.take("b1")
	s.receive("c1")
	s.take("c1")
	s.take("")
	slow.exec(`COMMIT`)
	quitter.exec(`ROLLBACK`)
	receipts := s.take("a1 b1")

	s.exec(`SELECT inbox.configure('billing', retry_min => '5ms')`)
	slow.exec(`BEGIN; SELECT inbox.fail('` + receipts[0] + `', 'declined'), pg_sleep(0.005)`)
	s.take("")
	slow.exec(`COMMIT`)
	s.take("a1")
}

func TestTakeWorksInsideATestsTransaction(t *testing.T) {
	s := newOutbox(t)
	s.exec(`BEGIN; SELECT pg_current_xact_id()`)
	s.another().exec(`SELECT pg_current_xact_id()`)
	s.take("")
	s.receive("a1", "a2")
	s.finish(s.take("a1")...)
	s.finish(s.take("a2")...)
}

func TestAConsumerCanMoveBetweenClaimAndTake(t *testing.T) {
	s := newOutbox(t)
	s.receive("a1", "a2", "b1", "b2", "c1", "c2")
	s.exec(`SELECT inbox.claim('billing', 'a1'), inbox.claim('billing', 'b1', repeat('0', 64))`)
	s.exec(`DELETE FROM inbox.parked WHERE message_id = 'c1'`)
	receipts := s.take("a2 c2")
	assert.Equal(t, "a2:waiting:1 b1:conflict:0:stopped b2:waiting:0 c2:waiting:1", s.parked())
	s.exec(`SELECT inbox.claim('billing', 'a2')`)
	assert.Equal(t, "false", s.text(`inbox.finish($1)`, receipts[0]))
}

func TestReceiveParksWhatCannotRun(t *testing.T) {
	s := newOutbox(t)
	s.exec(`SELECT inbox.claim('billing', 'done', repeat('0', 64))`)
	for _, c := range []struct{ arguments, want string }{
		{`' ', 'body'`, "no_id"},
		{`'done', 'body'`, "conflict"},
		{`'done', 'body'`, "duplicate"},
		{`'old', 'body', message_time => '2000-01-01Z'`, "too_old"},
		{`'old', 'body', message_time => '2000-01-01Z'`, "duplicate"},
		{`'old', 'body'`, "waiting"},
		{`'torn', 'bo', headers => '{"outbox-sha256": "00"}', reason => 'corrupt'`, "corrupt"},
		{`'early', 'body', message_time => '2999-01-01Z'`, "waiting"},
	} {
		assert.Equal(t, c.want, s.text(`inbox.receive('billing', `+c.arguments+`)`), c.arguments)
	}
	s.finish(s.take("early old")...)
	assert.Equal(t, "2999", s.text(`SELECT extract(year FROM claimed_at AT TIME ZONE 'UTC') FROM inbox.claims WHERE message_id = 'early'`))

	s.exec(`UPDATE inbox.parked SET run_after = now()`)
	s.finish(s.take("parked-1 parked-2 torn")...)
	assert.Equal(t, "duplicate", s.text(`inbox.receive('billing', 'torn', 'body')`), "the sound copy of one that ran")
}

func TestEntriesFollowLoadsAndCleaners(t *testing.T) {
	s := newOutbox(t)
	s.receive("b1", "a1", "a2")
	s.finish(s.take("a1 b1")...)
	s.exec(`TRUNCATE inbox.parked RESTART IDENTITY`)
	assert.Equal(t, "0", s.leftovers())

	s.receive("c1", "c2", "-1", "-2")
	s.exec(`TRUNCATE inbox.ready`)
	assert.Equal(t, "3", s.text(`inbox.rescue('billing')`))
	assert.Equal(t, "0", s.text(`inbox.rescue('billing')`))
	s.take("-1 -2 c1")

	// A dump of single inserts is in no order.
	for _, id := range []string{"102", "101"} {
		s.exec(`INSERT INTO inbox.parked (id, consumer, reason, run_after, claim_id, key) OVERRIDING SYSTEM VALUE
			VALUES (` + id + `, 'billing', 'waiting', now(), 'd` + id + `', 'd')`)
	}
	s.finish(s.take("d101")...)
	s.take("d102")
}

func TestTakeAndItsKinRefuseBadInput(t *testing.T) {
	s := newOutbox(t)
	for call, message := range map[string]string{
		`take('')`:                            "consumer must have",
		`take(NULL)`:                          "consumer must have",
		`take('billing', 0)`:                  "count must be",
		`take('billing', NULL)`:               "count must be",
		`take('billing', 10001)`:              "count must be",
		`take('billing', 1, '0')`:             "lease more than 0",
		`configure('billing', 0)`:             "max_attempts must be",
		`configure('billing', 1, '-1s')`:      "from 0 to 30 days",
		`configure('billing', 1, '2s', '1s')`: "at least retry_min",
		`receive(repeat('x', 256), 'm')`:      "consumer must have",
	} {
		requireRefused(t, s.try(`SELECT inbox.`+call), "22023", message)
	}
	for _, receipt := range []string{`NULL`, `''`, `'1'`, `'1:x'`, `repeat('9', 30) || ':'`} {
		assert.Equal(t, "false", s.text(`inbox.finish(`+receipt+`) OR inbox.fail(`+receipt+`, 'x')`), receipt)
	}
}

func TestASkippedWriteStopsTakeFinishAndFail(t *testing.T) {
	s := newOutbox(t)
	s.receive("a1", "a2")
	receipt := s.take("a1")[0]
	s.receive("b1")
	s.exec(`CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'`)
	take, finish, fail := `take('billing')`, `finish('`+receipt+`')`, `fail('`+receipt+`', 'x')`
	for write, calls := range map[string][]string{
		"UPDATE ON inbox.parked":   {take, fail},
		"DELETE ON inbox.parked":   {finish},
		"INSERT ON inbox.ready":    {take, finish, fail, `receive('billing', 'c1')`},
		"DELETE ON inbox.ready":    {take},
		"INSERT ON inbox.policies": {`configure('billing', 2)`},
	} {
		for _, call := range calls {
			s.exec(`BEGIN; CREATE TRIGGER skip BEFORE ` + write + ` FOR EACH ROW EXECUTE FUNCTION skip()`)
			requireRefused(t, s.try(`SELECT inbox.`+call), "IB004", "changed fewer rows")
			s.exec(`ROLLBACK`)
		}
	}
}
