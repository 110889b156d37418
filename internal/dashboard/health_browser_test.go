//go:build browser

package dashboard

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// selectText selects what an element holds, as a drag would.
func (b *browser) selectText(selector string) {
	b.t.Helper()
	b.value(fmt.Sprintf(`getSelection().selectAllChildren(document.querySelector(%q))`, selector))
}

func (b *browser) hides(text string) {
	b.t.Helper()
	b.until(fmt.Sprintf(`!document.body.innerText.includes(%q)`, text))
}

func TestBrowserShowsHealthAsItIs(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.config.Retains = false
	r.readCounters()
	r.history.counters.add(r.readCounters())
	r.set(func(s *engine.State) { s.Settled[rules.Sent] = 7; s.Delays.Observe(68) })
	r.history.counters.add(r.readCounters())
	r.exec(`INSERT INTO outbox.messages (topic, created_at) VALUES ('orders', now() - interval '2 min')`)
	b := newBrowser(t, r.server.URL+"/")
	b.open("")
	b.shows("The relay is behind")
	b.shows("Median 68 s")
	b.hides("The relay is working")
	assert.Equal(t, "7", b.value(`document.querySelector("#tile-sent b").innerText`))

	b.selectText("main")
	r.add("pending", "k", "")
	r.set(func(s *engine.State) { s.DatabaseUp = false })
	b.shows("PostgreSQL answers, but the relay is not using it yet")
	b.shows("does not refresh while its text is selected")
	const pending = `document.querySelector("#tile-pending b").innerText`
	assert.Equal(t, "1", b.value(pending))

	b.selectText("#tile-dead")
	r.set(func(s *engine.State) { s.DatabaseUp = true })
	b.until(pending + ` == "2"`)
	b.hides("PostgreSQL")
	b.hides("does not refresh")
	assert.Contains(t, b.value(`getSelection()`), "awaiting an operator", "text that does not change stays selected")
}

func TestBrowserKeepsListsLiveOrSaysWhyNot(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	id := r.add("scheduled", "order-1", "")
	r.add("held", "order-2", "")
	b := newBrowser(t, r.server.URL+"/")
	b.open("message?id=" + id)
	b.signIn(testToken)
	b.selectText("h1")
	r.exec(`UPDATE outbox.messages SET status = 'sent', sent_at = now() WHERE id = $1`, id)
	b.shows("the broker confirmed it")

	b.open("messages?status=held")
	b.shows("order-2")
	r.proxy.Refuse(true)
	b.shows("The database cannot be read. What you see is from")
	r.exec(`UPDATE outbox.messages SET key = 'order-3' WHERE status = 'held'`)
	r.proxy.Refuse(false)
	b.shows("order-3")
	b.hides("What you see is from")

	r.token.Store(new("the-token-that-replaced-it"))
	b.shows("Your sign-in has ended, so this page does not refresh")
	b.press("Sign in again")
	b.signIn("the-token-that-replaced-it")
	b.shows("order-3")
}

func TestEveryListIsLive(t *testing.T) {
	t.Parallel()
	outbox, inbox := newRig(t).signedIn(), newInboxRig(t)
	inbox.signIn()
	for r, paths := range map[*rig][]string{outbox: {"dead", "blocked", "messages?status=scheduled"}, inbox: {"", "messages?state=retrying", "message?id=4"}} {
		for _, path := range paths {
			assert.Contains(t, r.get(path).html, "data-live data-refresh", path)
		}
	}
}

func TestBrowserLeadsBackFromAnUnknownPath(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	target, err := url.Parse(r.server.URL)
	require.NoError(t, err)
	proxy := httptest.NewServer(http.StripPrefix("/relay", httputil.NewSingleHostReverseProxy(target)))
	t.Cleanup(proxy.Close)
	b := newBrowser(t, proxy.URL+"/relay/")
	for _, path := range []string{"daed", "dead/", "static/none.css", "a/b%2Fc/d?e=/"} {
		assert.Equal(t, http.StatusNotFound, r.get(path).status, path)
		b.open(path)
		b.until(`document.documentElement.classList.contains("scripted")`)
		b.press("Back to the overview")
		b.shows("Destination default")
	}
}

func TestBrowserCanBeReadAndTapped(t *testing.T) {
	t.Parallel()
	audit, err := os.ReadFile("testdata/audit.js")
	require.NoError(t, err)
	one, inbox, many := newRig(t), newInboxRig(t), newManyRig(t, "default")
	dead := one.addNasty()
	for _, status := range []string{"pending", "scheduled", "retrying", "sent", "discarded", "expired", "unconfirmed"} {
		one.add(status, "k", "no route")
	}
	one.add("dead", "j", "too large")
	one.unready.Store(new("a cause"))
	many.troubles()
	searched := newManyRig(t, "default")
	searched.put(Outbox{Name: "shop/old", Err: migrate.ErrOutdated})
	searched.tenant("shop/a", waiting("dead", 1, time.Second)).add("dead", "k", "no route")

	b := newBrowser(t, "http://127.0.0.1:")
	check := func(page string) {
		t.Helper()
		for width, least := range map[int64]int{1280: 24, 360: 44} {
			b.do(chromedp.EmulateViewport(width, 800))
			assert.Empty(t, b.value(fmt.Sprintf("%s(%d)", audit, least)), "%s at %d", page, width)
		}
	}
	for r, paths := range map[*rig][]string{
		one: {
			"", "dead", "blocked", "messages", "search?q=none", "message?id=" + dead, "message?id=x",
			"retry?status=dead", "discard?id=" + dead, "none",
		},
		inbox:        {"", "messages?state=parked", "messages", "message?id=1", "message?id=4", "retry?id=3"},
		many.rig:     {"", "?name=a", folder("k/old", "default")},
		searched.rig: {"search?q=k", folder("shop/a", "default")},
	} {
		b.do(chromedp.Navigate(r.server.URL + "/signin"))
		check("signin")
		b.signIn(testToken)
		for _, path := range paths {
			b.do(chromedp.Navigate(r.server.URL + "/" + path))
			check(path)
		}
	}
	b.do(chromedp.Navigate(one.server.URL + "/retry?id=" + dead))
	b.press("Retry 1 message")
	b.until(`!location.pathname.endsWith("retry")`)
	check("the outcome")
	b.do(chromedp.Navigate(one.server.URL))
	b.value(`tell("bad", "Old.", "Very.", "A link")`)
	check("an old page")
}
