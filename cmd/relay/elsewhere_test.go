package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSearchesAndRepairsLookInOtherOutboxes(t *testing.T) {
	t.Parallel()
	e := newEstate(t, "a", "b")
	e.in("a", `INSERT INTO outbox.messages (topic, status) VALUES ('t', 'sent')`)
	e.in("b", `INSERT INTO outbox.messages (destination, topic, key, status, id)
		SELECT 'audit', 't', 'k', status, rpad('abcd' || n, 32, '0')::uuid FROM unnest('{sent,dead,sent}'::text[]) WITH ORDINALITY m (status, n)`)

	assert.Contains(t, e.says(0, "retry --key k --outbox a"), fmt.Sprintf("has 1 matching. For those, use --destination audit --outbox %s/b\n", e.database))
	var seqs []int64
	for after, more := "", true; more; more = after != "" {
		page := e.answers(0, "list --key k --limit 1 --after="+after)
		seqs, after = append(seqs, page.Messages[0].Seq), page.Next
	}
	assert.Equal(t, []int64{3, 2, 1}, seqs)
	assert.Regexp(t, `Outbox +\w+/b\nStatus +dead`, e.says(0, "trace “abcd2”"))
	assert.Regexp(t, `(?s)Several messages.*abcd1.*abcd2.*abcd3`, e.says(exitNotFound, "trace abcd"))
}
