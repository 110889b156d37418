package admin

import (
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (r *rig) listAll(f Filter, limit int) (seqs []int64, cutShort int) {
	seqs = []int64{}
	for after := ""; ; {
		page, err := r.List(r.t.Context(), f, after, limit)
		require.NoError(r.t, err)
		require.LessOrEqual(r.t, len(page.Messages), limit)
		for _, m := range page.Messages {
			seqs = append(seqs, m.Seq)
		}
		if !page.SearchedTo.IsZero() {
			cutShort++
		}
		if after = page.Next; after == "" {
			return seqs, cutShort
		}
	}
}

func TestPagesAddUpToWhatAPlainQueryFinds(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	// Many rows share a time, as those of one batch do. The seqs fill the first
	// eras of the index on keys, and later skip some.
	r.exec(`INSERT INTO outbox.messages (seq, destination, topic, key, status, last_error, created_at)
		OVERRIDING SYSTEM VALUE
		SELECT n * n * 2048, 'd' || n % 2, 't' || n % 5, nullif(n % 7, 0), ($1::text[])[n % 9 + 1], 'Error ' || n % 4,
		       '2020-01-01Z'::timestamptz + n % 11 * interval '1 day'
		FROM generate_series(1, 400) n`, Statuses)
	day := func(n int) time.Time { return time.Date(2020, 1, n, 0, 0, 0, 0, time.UTC) }
	for condition, f := range map[string]Filter{
		`true`:                                {},
		`destination = 'd1' AND topic = 't2'`: {Destination: "d1", Topic: "t2"},
		`key = '3'`:                           {Key: new("3")},
		`key = '3' AND destination = 'd0'`:    {Key: new("3"), Destination: "d0"},
		`status IN ('sent', 'held')`:          {Statuses: []string{"sent", "held"}},
		`status IN ('expired', 'discarded')`:  {Statuses: []string{"expired", "discarded", "expired"}},
		`last_error = 'Error 3'`:              {Error: "ROR 3"},

		`created_at >= '2020-01-03Z' AND created_at < '2020-01-06Z'`: {Since: day(3), Until: day(6)},
	} {
		order := fmt.Sprintf(`%[1]s AND %[2]t, CASE WHEN %[1]s AND %[2]t THEN created_at END DESC, seq DESC`, `status IN ('sent', 'discarded', 'expired', 'unconfirmed')`, f.Key == nil)
		rows, _ := r.db.Query(t.Context(), `SELECT seq FROM outbox.messages WHERE `+condition+` ORDER BY `+order)
		want, err := pgx.CollectRows(rows, pgx.RowTo[int64])
		require.NoError(t, err)
		require.Greater(t, len(want), 17, condition)
		got, _ := r.listAll(f, 17)
		assert.Equal(t, want, got, condition)
	}
}

func TestASearchThatRunsOutOfBudgetSaysSoAndGoesOn(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, status, sent_at)
		SELECT CASE WHEN n IN (1, 1000, 1001, 1002, 11000) THEN 'rare' ELSE 't' END, 'sent', now() + n / 300 * interval '1s'
		FROM generate_series(1, 11000) n`)
	got, cutShort := r.listAll(Filter{Topic: "rare"}, 50)
	assert.Equal(t, []int64{11000, 1002, 1001, 1000, 1}, got)
	assert.Equal(t, 1, cutShort)
	assert.EqualValues(t, 5, r.plan(Replay, Filter{Topic: "rare"}).Total)
	assert.EqualValues(t, 11000, r.plan(Replay, Filter{}).Total)
}

func TestBadRequestsAreToldApart(t *testing.T) {
	a := New(nil) // none of these reaches the database
	for _, f := range []Filter{
		{IDs: []string{"7"}}, {IDs: make([]string, 10_001)}, {Statuses: []string{"lost"}}, {Key: new("\x00")}, {Topic: "\xff"},
		{Since: time.Now().Add(time.Hour), Until: time.Now()},
	} {
		_, err := a.List(t.Context(), f, "", 0)
		assert.ErrorIs(t, err, ErrInvalid)
	}
	for _, by := range []Operator{{Reason: "r"}, {Name: "ann", Reason: " "}, {Name: "\x00", Reason: "r"}} {
		_, err := a.Apply(t.Context(), &Plan{Verb: Discard}, by, Options{})
		assert.ErrorIs(t, err, ErrInvalid)
	}
}
