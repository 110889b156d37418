package doctor

import (
	"context"
	"encoding/binary"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDurability(t *testing.T) {
	p, admin := newPatient(t)
	_, writer := asNewRole(t, p, admin)
	database := admin.Config().Database
	for _, owner := range []string{"DATABASE " + database, "ROLE " + writer, "ROLE " + writer + " IN DATABASE " + database} {
		exec(t, admin, "ALTER "+owner+" SET synchronous_commit = 'False'")
		mends(t, p, admin, "durability", "warning: synchronous_commit is off for "+owner+",")
	}
	exec(t, admin, `ALTER TABLE outbox.messages SET UNLOGGED`)
	mends(t, p, admin, "durability", `warning: outbox.messages is unlogged`)
}

// The test speaks the replication protocol, as a standby with feedback would.
func TestAStandbyAndTheSlotThatItLeaves(t *testing.T) {
	p, admin := newPatient(t)
	assert.NotContains(t, said(t, p, "durability"), "standby")
	standby, err := pgconn.Connect(t.Context(), p.Database.URL+"&replication=true")
	require.NoError(t, err)
	defer func() { _ = standby.Close(context.Background()) }()
	assert.Contains(t, said(t, p, "durability"), "warning: commits do not wait for any standby")

	var position string
	var xid uint32
	require.NoError(t, admin.QueryRow(t.Context(),
		`SELECT lsn::text, txid_current() FROM pg_create_physical_replication_slot('lagging', true)`).Scan(&position, &xid))
	standby.Frontend().Send(&pgproto3.Query{String: "START_REPLICATION SLOT lagging " + position})
	feedback := append([]byte{'h'}, make([]byte, 24)...)
	binary.BigEndian.PutUint32(feedback[9:], xid)
	standby.Frontend().Send(&pgproto3.CopyData{Data: feedback})
	require.NoError(t, standby.Frontend().Flush())
	exec(t, admin, `SELECT txid_current()`, `SELECT txid_current()`)

	p.limits = limits{transactionTime: time.Hour, transactionAge: 1}
	require.Eventually(t, func() bool { return strings.Contains(said(t, p, "transactions"), "slot lagging") }, time.Minute, 50*time.Millisecond)
	// Hang up: the server's end may be stuck writing to a client that never reads.
	require.NoError(t, standby.Conn().Close())
	require.Eventually(t, func() bool {
		var active bool
		return admin.QueryRow(t.Context(), `SELECT active FROM pg_replication_slots`).Scan(&active) == nil && !active
	}, time.Minute, 50*time.Millisecond)
	mends(t, p, admin, "transactions", `warning: replication slot lagging has held back vacuum for \d+ transactions`)
}

func TestLongTransactions(t *testing.T) {
	p, admin := newPatient(t)
	hold := func() {
		exec(t, open(t, p.Database.URL+"&application_name=report"), `BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 'hunter2', pg_sleep(0.01)`)
	}
	hold()
	assert.Regexp(t, `^ok: none has been open for over 5m`, said(t, p, "transactions"))
	p.limits = limits{transactionTime: time.Millisecond, transactionAge: 1_000_000}
	assert.NotContains(t, said(t, p, "transactions"), "hunter2")
	mends(t, p, admin, "transactions", `warning: session \d+ of role postgres \(report\) has held back vacuum for \d+m?s`)

	// Another role's times are hidden, but not the age of its snapshot.
	hold()
	stranger, _ := asNewRole(t, p, admin)
	assert.Regexp(t, `^ok: .* pg_read_all_stats`, said(t, stranger, "transactions"))
	stranger.limits.transactionAge = 2
	exec(t, admin, `SELECT txid_current()`, `SELECT txid_current()`, `SELECT txid_current()`)
	mends(t, stranger, admin, "transactions", `warning: session .*\(report\) has held back vacuum for \d+ transactions`)
}

func TestBloat(t *testing.T) {
	p, admin := newPatient(t)
	p.limits = limits{deadRows: 1000, tableBytes: 100_000}
	const flush = `SELECT pg_stat_force_next_flush()`
	exec(t, admin, `INSERT INTO outbox.messages (topic) SELECT 't' FROM generate_series(1, 3000)`, flush)
	assert.Regexp(t, `^ok: .* 3,000 rows`, said(t, p, "bloat"))

	exec(t, admin, `ALTER TABLE outbox.messages SET (autovacuum_enabled = off)`, `DELETE FROM outbox.messages WHERE seq > 1`, flush)
	mends(t, p, admin, "bloat", `warning: autovacuum is off for outbox.messages`)
	mends(t, p, admin, "bloat", `warning: vacuum is behind: about 2,999 old row versions`)
	assert.Regexp(t, `^warning: the table is mostly empty`, said(t, p, "bloat"))
	exec(t, admin, `VACUUM FULL outbox.messages`)
	assert.Regexp(t, `^ok: `, said(t, p, "bloat"))
}
