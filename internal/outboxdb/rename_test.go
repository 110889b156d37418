package outboxdb

import (
	"context"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// renamedOutbox has no schema called outbox, so a statement that names that one
// fails. The name needs quoting both as an identifier and in a literal. Each
// status has one row, whose topic and key are that status.
func renamedOutbox(t *testing.T) *DB {
	const name = schematest.Odd
	pool, err := Address{URL: schematest.Add(t, testenv.SharedPostgres(t).NewDatabase(t), name)}.Pool(name, "default", 3)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	db := New(pool, name)
	_, err = pool.Exec(t.Context(), db.bind(`INSERT INTO outbox.messages (topic, key, status) SELECT s, s, s FROM unnest($1::text[]) s`), Statuses)
	require.NoError(t, err)

	require.NoError(t, db.Queue("default").Prepare(t.Context()))
	return db
}

// run sends statements on the outbox as they are.
func run(t *testing.T, db *DB, sql string) {
	t.Helper()
	require.NoError(t, db.WithConn(t.Context(), func(conn *pgx.Conn) error {
		_, err := conn.Exec(t.Context(), sql)
		return err
	}))
}

// must takes a call's two results, and then the test.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func TestARelayWorksInARenamedSchema(t *testing.T) {
	t.Parallel()
	ctx, q, floors := t.Context(), renamedOutbox(t).Queue("default"), ZeroFloors()
	assert.Equal(t, map[string]int64{"pending": 1, "scheduled": 1, "retrying": 1, "held": 1, "dead": 1}, must(q.Backlog(ctx, floors))(t).Rows)
	assert.Zero(t, must(q.NextDue(ctx))(t))
	assert.Equal(t, 1, must(q.Promote(ctx, 10))(t))
	assert.Zero(t, must(q.EndOverdue(ctx))(t))
	assert.Equal(t, 4, must(q.Purge(ctx, &PurgeCursor{}, 0, 10))(t))

	assert.Zero(t, must(q.ProbeRoutes(ctx, 1))(t))
	assert.Zero(t, must(q.WakeRoute(ctx, sinks.Route{}, 0, 1))(t))

	keys, _, err := q.HeldKeys(ctx, BeforeAllKeys, 10)
	require.NoError(t, err)
	require.Len(t, keys, 1)
	require.NoError(t, q.Reopen(ctx, keys[0].Lane, []rules.Release{{Key: keys[0], Rows: 1}}))

	poll := must(q.Poll(ctx, PollRequest{Floors: floors, Writers: true}))(t)
	read := Read{Limits: Limits{Rows: 320, Bytes: 1 << 20}}
	for lane, state := range poll.Lanes {
		read.Cursors, read.Retries = append(read.Cursors, Cursor{Lane: lane, Last: 99, Rows: 10}), append(read.Retries, lane)
		floors[lane] = state.Floor
	}
	claim := must(q.Claim(ctx, Request{Epoch: poll.Epoch, Floors: floors[:], Read: read, Timeout: time.Minute}))(t)
	defer claim.End(ctx)
	require.GreaterOrEqual(t, len(claim.Rows), 3)
	assert.Empty(t, must(claim.Look(ctx, Look{Limits: read.Limits}))(t).Rows)
	assert.False(t, must(q.AnyFree(ctx))(t))
	batch := &rules.Batch{Rows: claim.Rows[:3], Verdicts: []rules.Verdict{{Status: rules.Sent}, {Status: rules.Dead}, {Status: rules.Expired}}}
	require.NoError(t, claim.Settle(ctx, batch, false))
	assert.EqualValues(t, 2, must(q.Backlog(ctx, ZeroFloors()))(t).Rows["dead"])
}

func TestAnOperatorWorksInARenamedSchema(t *testing.T) {
	t.Parallel()
	ctx, s, ann := t.Context(), renamedOutbox(t).Store(), Operator{Name: "ann", Reason: "a test"}
	assert.True(t, must(s.Pause(ctx, "default", ann))(t))
	measures, _, served, err := s.Measure(ctx, []string{"default"})
	require.NoError(t, err)
	assert.Equal(t, []string{"default"}, served)
	assert.NotNil(t, measures[0].Paused)
	for _, status := range Statuses {
		assert.Equal(t, Count{N: 1}, measures[0].Counts[status], status)
	}
	assert.True(t, must(s.Resume(ctx, "default", ann))(t))
	assert.Len(t, must(s.List(ctx, Filter{}, "", 0))(t).Messages, len(Statuses))
	keys, _, err := s.BlockedKeys(ctx, "", 0)
	require.NoError(t, err)
	assert.Len(t, keys, 1)

	for verb, status := range map[Verb]string{Retry: "dead", Discard: "held", Replay: "sent"} {
		f := Filter{Key: &status, Statuses: []string{status}}
		m := must(s.List(ctx, f, "", 0))(t).Messages[0]
		targets := []Target{m.Target()}
		repair := s.NewRepair(verb, "default", Selection{Filter: f, Identity: Identity{Seen: status}, Total: 2, Followed: []uuid.UUID{targets[0].ID}}, ann)
		assert.Len(t, must(repair.Change(ctx, targets))(t), 1, verb)
		assert.Equal(t, repair.Action(), must(s.ActionWith(ctx, verb, "default", Identity{Seen: status}))(t))
		assert.Equal(t, m.ID, must(s.Outcome(ctx, "default", repair.Action()))(t).Fates[0].Example)
		assert.Equal(t, verb, must(s.ActionsSince(ctx, "default", time.Time{}))(t)[0].Verb)
		_, _, err := repair.Unsent(ctx, targets)
		require.NoError(t, err)
		assert.Equal(t, verb, must(s.Records(ctx, m.ID, ""))(t)[0].Actions[0].Verb)
	}
}

func TestTheDoctorAndAdoptionWorkInARenamedSchema(t *testing.T) {
	t.Parallel()
	db := renamedOutbox(t)
	require.NoError(t, db.Examine(t.Context(), time.Minute, func(ctx context.Context, x Exam) error {
		assert.True(t, x.HasSchema)
		assert.Empty(t, must(x.MissingGrants(ctx))(t))
		assert.EqualValues(t, 1, must(x.Schema(ctx))(t).SequenceCache)
		assert.False(t, must(x.Durability(ctx))(t).Unlogged)
		assert.Positive(t, must(x.Bloat(ctx))(t).Bytes)
		assert.Equal(t, "dead", must(x.Routes(ctx, "default"))(t)[0].Topic)
		_, err := x.PausedSince(ctx, "default")
		assert.ErrorIs(t, err, pgx.ErrNoRows)
		return nil
	}))

	run(t, db, db.renumbering(`ORDER BY seq`))
	assert.Contains(t, must(db.Namespace(t.Context()))(t), "/Shop's")

	_, err := db.TableToAdopt(t.Context(), db.schema+".messages")
	assert.ErrorContains(t, err, "the relay's own table")
	script := must(db.TriggerScript(Trigger{
		Table: "events", Name: "copy", Function: "public.copy", ID: "gen_random_uuid()", Destination: "'default'",
		Topic: "'outbox.event'", Key: "NULL", Payload: "NULL", PayloadBinary: "NULL", Headers: "NULL",
	}))(t)
	run(t, db, `CREATE TABLE events ();`+script+`INSERT INTO events DEFAULT VALUES`)
	assert.Len(t, must(db.Store().List(t.Context(), Filter{Topic: "outbox.event"}, "", 0))(t).Messages, 1, "a user's text keeps its name")
}
