package dashboard

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// These outboxes have no database, so the table cannot have asked one.
func TestTheTableNamesTheWorstFirst(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default")
	assert.Contains(t, m.get("").text(), "No outbox has been found yet")
	m.troubles()

	table := m.get("")
	rest := table.text()
	for _, want := range []string{
		"1 unreachable · All outboxes", "12 outboxes · 1 destination · 1,000,059 messages waiting", "1 unreachable 1 not migrated 1 locked",
		"l/* default unreachable The relay cannot look for the outboxes that the * stands for. not known",
		"k/old default not migrated", "j/locked default locked", "i/halted default halted", "h/broker default broker down",
		"g/stalled default stalled", "f/dead default dead letters", "discard them. paused", "0 – 1,200", "e/retrying default retrying", "7 – 0",
		"d/paused default paused Nothing", "c/behind default behind", "1,000,000 60 min 0", "b/starting default starting", "a/ok default ok 3 1 s 0",
	} {
		var found bool
		_, rest, found = strings.Cut(rest, want)
		require.True(t, found, "%q is missing or out of order in %s", want, table.text())
	}

	unserved := m.follow(table, "l/*")
	assert.Equal(t, http.StatusServiceUnavailable, unserved.status)
	assert.Contains(t, unserved.text(), "Outbox l/* to default This outbox is not being served Its database does not answer")
	assert.NotContains(t, table.html+unserved.html, "private")
	assert.Contains(t, m.signIn(m.get("signin")).text(), "private-cause")
	assert.Contains(t, m.follow(table, "l/*").text(), "private-cause")
}

func TestOnlyAFirstMeasurementCountsAsStarting(t *testing.T) {
	for err, want := range map[error]health{engine.ErrUnmeasured: starting, errors.New("permission denied"): stalled} {
		assert.Equal(t, want, conditions(working(), outboxdb.Backlog{}, err, admin.Flow{})[0].Health, err)
	}
}

func TestTheTableSaysWhatItLeavesOut(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default", "audit")
	for i := range 1000 {
		m.put(Outbox{Name: fmt.Sprintf("shop/Tenant_%03d", i), Engines: []Engine{working(), working()}})
	}
	m.put(Outbox{Name: "shop/Tenant_999", Engines: []Engine{working(waiting("dead", 1, 0)), working(waiting("dead", 2, 0))}})
	rows := func(p page) int { return strings.Count(p.html, `data-label="Outbox"`) }

	table := m.get("")
	assert.Equal(t, tableRows, rows(table))
	assert.Contains(t, table.text(), "Dead shop/Tenant_999 audit dead letters")
	assert.Contains(t, table.text(), "Left out: 1,800 ok.")
	assert.Equal(t, 2, rows(m.follow(table, "2 with dead letters")))
	filtered := m.get("?name=" + url.QueryEscape(` "tenant_50" `))
	assert.Equal(t, 20, rows(filtered))
	assert.NotContains(t, filtered.text(), "Left out")
	assert.Contains(t, m.get("?name=audit").text(), "Left out: 800 ok.")
	assert.Contains(t, m.get("?name=nobody").text(), "No row matches")
}

func TestEveryPageStaysWithItsOutbox(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default", "..")
	odd, other := m.tenant(oddName, waiting("dead", 1, 0)), m.tenant("shop/other")
	odd.add("dead", "order-1", "private-error")
	other.add("dead", "order-1", "another error")
	about := func(p page, want string) page {
		t.Helper()
		assert.Contains(t, p.text(), want)
		assert.Contains(t, p.text(), "Outbox "+oddName)
		assert.NotContains(t, p.html, "<img src=x")
		assert.Equal(t, "/", m.follow(p, "All outboxes").url.Path)
		assert.Equal(t, http.StatusOK, m.get(m.address(p, `stylesheet" href="([^"]*)"`)).status)
		return p
	}

	overview := about(m.follow(m.get(""), "eu/"), "Destination default")
	form := about(m.follow(overview, "Dead letters"), "Your name")
	assert.NotContains(t, overview.html+form.html, "private")
	assert.Equal(t, http.StatusForbidden, m.get("search?q=order-1").status)
	dead := about(m.signIn(m.submit(form, signInTag, "name", "on-call", "token", "wrong")), "private-error")
	assert.Contains(t, m.get(folder("shop/other", "default")+"dead").text(), "another error", "one sign-in serves all")
	about(m.get(folder(oddName, "..")+"dead"), "There are no dead letters")

	message := about(m.follow(about(m.follow(dead, "List"), "order-1"), "…"), "Timeline")
	about(m.get(m.address(message, `<form action="(search)"`)+"?q=order-1"), "private-error")
	preview := about(m.follow(dead, "Discard…"), "Discard 1 message? In the outbox "+oddName+", for the destination default.")
	about(m.submit(preview, confirmTag, "note", "a test"), "Discarded 1 message")
	assert.Equal(t, "discarded, dead", odd.statuses()+", "+other.statuses())

	signedOut := about(m.submit(dead, signOutTag), "Destination default")
	assert.Equal(t, http.StatusForbidden, m.get(folder("shop/other", "default")+"dead").status)
	about(m.signIn(m.submit(preview, confirmTag, "note", "too late")), "Discarded 1 message By on-call")
	m.submit(dead, signOutTag)
	about(m.signIn(m.follow(signedOut, "Sign in")), "Sign out")
}

func TestAdviceNamesTheOutbox(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default")
	r := m.tenant(oddName)
	_, err := r.config.Admin.Pause(t.Context(), "default", outboxdb.Operator{Name: "on-call", Reason: "a test"})
	require.NoError(t, err)
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Contains(c, m.get(folder(oddName, "default")).text(), "relay resume --destination default --outbox "+term.Word(oddName)+".")
	}, time.Minute, 20*time.Millisecond)
}

func TestADaemonWithOnePlaceHasNoTable(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default")
	m.many.daemon.Several = false
	m.server = httptest.NewServer(m.many.Handler())
	t.Cleanup(m.server.Close)
	assert.Contains(t, m.get("").text(), "PostgreSQL is down or out of reach")
	m.put(Outbox{Name: "shop/outbox", Err: errors.New("private-cause")})
	assert.Regexp(t, "PostgreSQL is down or out of reach.* Pending – not known", m.get("").text())
	assert.Equal(t, http.StatusOK, m.get("").status)
	assert.Contains(t, m.get("dead").text(), "Its database does not answer")
	assert.NotContains(t, m.get("").text(), "private")

	r := m.tenant("shop/outbox").signedIn()
	id := r.add("dead", "order-1", "no route")
	m.signedIn()
	times := regexp.MustCompile(`just now|[\d.]+ \w+ ago`)
	for _, path := range []string{"dead", "blocked", "message?id=" + id, "search?q=nothing"} {
		assert.Equal(t, times.ReplaceAllString(r.get(path).html, ""), times.ReplaceAllString(m.get(path).html, ""), path)
	}
}

func TestALinkToADroppedOutboxSaysSo(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default")
	before := m.tenant("shop/acme")
	before.add("dead", "order-1", "the old error")
	m.signIn(m.get("signin"))
	preview := m.get(folder("shop/acme", "default") + "discard?status=dead")

	m.drop("shop/acme")
	gone := m.submit(preview, confirmTag, "note", "a test")
	assert.Equal(t, http.StatusNotFound, gone.status)
	assert.Contains(t, gone.text(), "Outbox shop/acme to default This outbox is not here It was dropped")
	assert.Contains(t, gone.text(), "Nothing was changed")
	assert.NotContains(t, gone.html, "data-refresh")
	assert.Equal(t, "/", m.follow(gone, "Back to all outboxes").url.Path)
	assert.Equal(t, "dead", before.statuses())
	for _, path := range []string{"outbox/typo/", "outbox/~zz,~/dead", "outbox/~00~FF,/message"} {
		assert.Contains(t, m.get(path).text(), "This outbox is not here", path)
	}

	m.tenant("shop/acme").add("dead", "order-1", "the new error")
	assert.Contains(t, m.get(folder("shop/acme", "default")+"dead").text(), "the new error")
}

func TestSearchLooksAcrossOutboxes(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default", "audit")
	a, b := m.tenant("shop/a"), m.tenant(oddName)
	m.put(Outbox{Name: "shop/old", Err: migrate.ErrOutdated})
	for range foundInEach + 1 {
		a.add("pending", "order-1", "")
	}
	id := b.value(`INSERT INTO outbox.messages (destination, topic, key, payload) VALUES ('audit', 'orders', 'order-1', '1') RETURNING id`)
	b.exec(`INSERT INTO outbox.messages (destination, topic, key, payload) VALUES ('unknown', 'orders', 'order-1', '1')`)
	m.signIn(m.get("signin"))

	found := m.get("search?q=" + url.QueryEscape(` "order-1"`))
	for _, want := range []string{
		"Looked in 2 outboxes.", "Outbox shop/a", "Outbox " + oddName, "unknown which this relay does not send",
		"Could not look in these: shop/old the database is not migrated",
	} {
		assert.Contains(t, found.text(), want)
	}
	assert.Equal(t, foundInEach+1, strings.Count(m.follow(found, "Search this outbox").html, `data-label="Id"`))
	assert.Contains(t, m.follow(m.get("search?q="+id), id).text(), "Outbox "+oddName+" to audit")

	elsewhere := m.get(folder("shop/a", "default") + "search?q=" + id)
	assert.Contains(t, elsewhere.text(), "No message has this id or key in this outbox.")
	assert.Contains(t, m.follow(elsewhere, "Search all outboxes").text(), "Outbox "+oddName)
	assert.Contains(t, m.get("search?q=nothing").text(), "No message has this id or key in the outboxes that were looked in.")
	assert.Equal(t, http.StatusBadRequest, m.get("search?q=%00").status)
}

func TestSearchEndsInTimeAndCanGoOn(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default")
	r := m.tenant("shop/0")
	m.many.site.readLimit = time.Second
	for _, name := range []string{"shop/1", "shop/2", "shop/3", "shop/4", "shop/5"} {
		m.put(Outbox{Name: name, DB: m.list[0].DB})
	}
	m.put(Outbox{Name: "shop/last", Err: errors.New("the last one")})
	tx, err := r.db.Begin(t.Context())
	require.NoError(t, err)
	defer func() { assert.NoError(t, tx.Rollback(t.Context())) }()
	_, err = tx.Exec(t.Context(), `LOCK outbox.messages`)
	require.NoError(t, err)
	m.signIn(m.get("signin"))

	p := m.get("search?q=order-1")
	assert.Contains(t, p.text(), "Could not look in these: shop/0 it did not answer in time")
	require.Contains(t, p.text(), "Not yet looked in")
	for strings.Contains(p.text(), "Not yet looked in") {
		p = m.follow(p, "Search those")
		require.NotContains(t, p.text(), "shop/0")
	}
	assert.Contains(t, p.text(), "shop/last the last one")
}

func TestOnlyWorkOrAViewerGetsCharts(t *testing.T) {
	t.Parallel()
	m := newManyRig(t, "default")
	for i := range 2000 {
		m.put(Outbox{Name: fmt.Sprintf("shop/%04d", i), Engines: []Engine{working()}})
	}
	places, now := m.many.places(), time.Now()
	m.get("")
	m.many.survey(now)
	assert.Empty(t, m.many.boards)
	assert.Empty(t, m.many.activity)

	for _, p := range places[:3*mostBoards] {
		p.engine.(*played).state.Settled[rules.Sent]++
	}
	m.many.survey(now)
	assert.Len(t, m.many.boards, mostBoards)
	viewed := m.many.open(places[1999])
	m.many.open(places[1998])
	m.many.survey(now)
	assert.Len(t, m.many.boards, mostBoards)
	assert.Same(t, viewed, m.many.open(places[1999]), "work does not take a viewer's charts")

	go m.many.Record(t.Context())
	require.Eventually(t, func() bool { return len(viewed.history.counters.between(time.Time{}, time.Now())) > 0 }, time.Minute, 10*time.Millisecond)
	m.many.survey(time.Now().Add(boardRest))
	assert.Empty(t, m.many.boards)
}
