package admin

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func TestGroupsAndPreviewsAccountForEveryMessage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	// The largest reason comes last, after any sample would have ended.
	r.exec(`INSERT INTO outbox.messages (topic, status, last_error)
		SELECT 't', 'dead', CASE WHEN n <= 150 THEN 'rare ' || n ELSE 'tenant-' || 1000 + n % 3 END FROM generate_series(1, 10350) n`)
	var groups []Group
	for skip := 0; skip < 151; skip += 60 {
		page, err := r.Groups(t.Context(), Filter{}, false, skip, 60)
		require.NoError(t, err)
		assert.Equal(t, outboxdb.Tally{Groups: 151, Messages: 10350}, page.Total)
		groups = append(groups, page.Groups...)
	}
	require.Len(t, groups, 151)
	assert.Equal(t, []any{"tenant-N", Count{N: 10200}, int64(3), "rare 150"}, []any{groups[0].Text(), groups[0].Count, groups[0].Errors, groups[150].Text()})

	plan := r.plan(Discard, Filter{})
	assert.Equal(t, groups[:100], plan.Reasons)
	assert.Equal(t, outboxdb.Tally{Groups: 51, Messages: 51}, plan.OtherReasons)

	split, err := r.Groups(t.Context(), Filter{Reason: &groups[0].Reason}, true, 0, 0)
	require.NoError(t, err)
	require.Len(t, split.Groups, 3)
	for _, g := range split.Groups {
		plan := r.plan(Retry, Filter{ErrorID: g.ErrorID})
		assert.EqualValues(t, 3400, plan.Total)
		assert.Equal(t, g.Text(), plan.Reasons[0].Text())
	}
}

func TestAReasonIsTheSameInGoAndInSQL(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for _, text := range []string{
		"", "1234", "123", "a12b12345c1234", "N 50% _\\ (.*)", "٣٣٣٣ １２３４", "line\n2020-01-01", strings.Repeat("é", 297) + "12345", strings.Repeat("é", 296) + "12345 more",
	} {
		r.exec(`INSERT INTO outbox.messages (topic, status, last_error) VALUES ('t', 'dead', nullif($1, ''))`, text)
		r.exec(`INSERT INTO outbox.messages (topic, status, last_error) VALUES ('t', 'dead', 'x' || $1)`, text)
		assert.EqualValues(t, 1, r.do(Discard, Filter{Reason: new(outboxdb.ReasonOf(text))}).Changed, text)
	}
}

func TestTheStartOfAnIDSaysWhenMoreMatch(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, id) SELECT 't', rpad(start, 32, fill)::uuid
		FROM (VALUES ('abcc', 'f'), ('abcd', '0'), ('abcd', 'f'), ('abce', '0')) v (start, fill)`)
	for limit, more := range map[int]bool{1: true, 2: false} {
		found, page, err := Search(t.Context(), r, Readings("ABCD…"), "", limit)
		require.NoError(t, err)
		assert.Equal(t, Reading{"id_start", "abcd"}, found)
		assert.Len(t, page.Messages, limit)
		assert.Equal(t, more, page.Next != "")
	}
}
