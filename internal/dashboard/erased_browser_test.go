//go:build browser

package dashboard

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func TestBrowserShowsAnErasedMessageAsErased(t *testing.T) {
	r := newRig(t)
	id := r.add("dead", "jane", "no such user: jane")
	a := admin.New(outboxdb.New(r.db, outboxdb.DefaultSchema))
	erasure, err := a.PreviewErasure(t.Context(), outboxdb.Filter{Key: new("jane")})
	require.NoError(t, err)
	require.NoError(t, a.Erase(t.Context(), erasure, outboxdb.Operator{Name: "ann"}, func() {}))

	b := newBrowser(t, r.server.URL+"/")
	b.open("signin")
	b.signIn(testToken)
	b.open("messages?status=discarded")
	assert.Equal(t, "erased", b.value(`document.querySelector('td .status').innerText`))
	b.open("message?id=" + id)
	b.shows("It can never be sent or replayed")
	b.shows("by ann")
	assert.NotRegexp(t, `jane|tombstone|Retry|Discard…`, b.value(`document.querySelector('main').innerText`))
}
