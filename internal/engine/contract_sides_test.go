package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// side is Postgres or the model, with what writers and operators can do to it.
type side interface {
	database
	key(name string, lane int) rules.Key
	begin(rows ...given) (commit func())
	statuses() string // "name:status" for each row, in seq order
	setByHand(name, status string)
	replayAll(lane int)
	setPaused(bool)
	loseEpoch()
}

// given is a row to insert. Its name is its topic, and its times count from now, with zero for none.
type given struct {
	name, key, status         string
	lane, size                int
	retryIn, dueIn, expiresIn time.Duration
}

type postgresSide struct {
	database
	r *rig
}

func newPostgresSide(t *testing.T) side {
	r := rigOn(t, testenv.SharedPostgres(t))
	return postgresSide{r.queue(), r}
}

func (p postgresSide) key(name string, lane int) rules.Key {
	n := p.r.number(`SELECT min(n) FROM generate_series(1, 1000) n WHERE hashtext($1::text || n) & 31 = $2`, name, lane)
	return rules.Key{Lane: lane, Name: fmt.Sprint(name, n)}
}

func (p postgresSide) begin(rows ...given) func() {
	tx, t := p.r.begin(), p.r.t
	for _, g := range rows {
		_, err := tx.Exec(t.Context(), `
			INSERT INTO outbox.messages (topic, key, status, payload, next_attempt_at, deliver_at, expires_at)
			VALUES ($1, $2, $3, repeat('x', $4), now() + $5::interval, now() + nullif($6::interval, '0'), now() + nullif($7::interval, '0'))`,
			g.name, p.key(g.key, g.lane).Name, cmp.Or(g.status, "pending"), g.size, g.retryIn, g.dueIn, g.expiresIn)
		require.NoError(t, err)
	}
	return func() { require.NoError(t, tx.Commit(t.Context())) }
}

func (p postgresSide) statuses() (all string) {
	require.NoError(p.r.t, p.r.db.QueryRow(p.r.t.Context(),
		`SELECT coalesce(string_agg(topic || ':' || status, ' ' ORDER BY seq), '') FROM outbox.messages`).Scan(&all))
	return all
}

func (p postgresSide) setByHand(name, status string) {
	p.r.exec(`UPDATE outbox.messages SET status = $2 WHERE topic = $1`, name, status)
}

func (p postgresSide) admin() (*admin.Admin, outboxdb.Operator) {
	return admin.New(outboxdb.New(p.r.db, outboxdb.DefaultSchema)), outboxdb.Operator{Name: "the contract"}
}

func (p postgresSide) replayAll(lane int) {
	a, by := p.admin()
	filter := outboxdb.Filter{Statuses: []string{"sent"}}
	require.NoError(p.r.t, p.r.db.QueryRow(p.r.t.Context(),
		`SELECT array_agg(id::text) FROM outbox.messages WHERE lane = $1 AND status = 'sent'`, lane).Scan(&filter.IDs))
	ctx, cancel := context.WithCancel(p.r.t.Context())
	defer cancel()
	plan, err := a.Preview(ctx, outboxdb.Replay, filter)
	require.NoError(p.r.t, err)
	// Uninterrupted, it would wait for a relay to send them.
	_, err = a.Apply(ctx, plan, by, admin.Options{Rate: 1000, Progress: func(admin.Result) { cancel() }})
	require.ErrorIs(p.r.t, err, context.Canceled)
}

func (p postgresSide) setPaused(paused bool) {
	a, by := p.admin()
	toggle := a.Resume
	if paused {
		toggle = a.Pause
	}
	_, err := toggle(p.r.t.Context(), "default", by)
	require.NoError(p.r.t, err)
}

func (p postgresSide) loseEpoch() { p.r.exec(`DELETE FROM outbox.epoch`) }

type modelSide struct{ *simNode }

func newModelSide(t *testing.T) side {
	return modelSide{&simNode{world: &world{t: t, calm: true, tables: newTables(func(*simRow) {})}}}
}

func (modelSide) key(name string, lane int) rules.Key { return rules.Key{Lane: lane, Name: name} }

func (m modelSide) begin(rows ...given) func() {
	writer, now := m.world.begin(), time.Now()
	in := func(d time.Duration) (t time.Time) {
		if d != 0 {
			t = now.Add(d)
		}
		return t
	}
	for _, g := range rows {
		row := &simRow{nextAttempt: now.Add(g.retryIn), expires: in(g.expiresIn)}
		row.ID, row.Topic, row.Body, row.DueAt = fmt.Sprint(m.world.lastSeq), g.name, make([]byte, g.size), in(g.dueIn)
		row.Key, row.HasKey, row.Lane = g.key, true, g.lane
		m.world.draw(writer, row, cmp.Or(g.status, "pending"))
	}
	return func() { m.world.end(writer, true) }
}

func (m modelSide) statuses() string {
	var all []string
	for _, row := range m.world.rows {
		all = append(all, row.Topic+":"+row.status)
	}
	return strings.Join(slices.DeleteFunc(all, func(s string) bool { return strings.HasSuffix(s, ":deleted") }), " ")
}

func (m modelSide) setByHand(name, status string) {
	m.world.where(func(row *simRow) bool { return row.Topic == name })[0].status = status
}

func (m modelSide) loseEpoch() { m.world.crash() }

func (m modelSide) replayAll(lane int) {
	require.NoError(m.world.t, m.replay(m.world.t.Context(), lane, func(*simRow) bool { return true }))
}

func (m modelSide) setPaused(paused bool) {
	if m.world.paused = paused; paused {
		require.NoError(m.world.t, m.pause(m.world.t.Context(), simLanes))
	}
}
