//go:build browser

package dashboard

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

func TestBrowserFindsAndRepairsOneOutboxOfMany(t *testing.T) {
	m := newManyRig(t, "default")
	m.troubles()
	other := m.tenant("shop/other")
	other.add("dead", "order-1", "too large")
	target, err := url.Parse(m.server.URL)
	require.NoError(t, err)
	proxy := httptest.NewServer(http.StripPrefix("/relay", httputil.NewSingleHostReverseProxy(target)))
	t.Cleanup(proxy.Close)
	b := newBrowser(t, proxy.URL+"/relay/")
	fits := func() {
		t.Helper()
		for _, width := range []int64{340, 768, 1280} {
			b.do(chromedp.EmulateViewport(width, 800))
			assert.Equal(t, "0,undefined", b.value(`[document.documentElement.scrollWidth - document.documentElement.clientWidth, typeof ran]`), width)
		}
	}

	b.open("")
	b.shows("13 outboxes")
	b.do(chromedp.Focus(chromedp.CSS(`[name=name]`)))
	b.keys("ac m")
	odd := m.tenant(oddName, waiting("dead", 1, 0))
	odd.add("dead", "order-1", "no route")
	b.shows(oddName)
	fits()
	b.keys("e" + kb.Enter) // the refresh left the typing alone
	b.until(`document.querySelectorAll("tbody tr").length == 1`)
	b.press(oddName)
	b.shows("1 message is dead")
	b.press("See why")
	b.signIn(testToken)
	b.press("Retry…")
	b.shows("In the outbox " + oddName)
	fits()
	b.press("Retry 1 message")
	b.shows("Retrying 1 message")
	assert.Equal(t, "retrying, dead", odd.statuses()+", "+other.statuses())

	b.press("Overview")
	b.shows("1 message is being retried")
	m.put(Outbox{Name: oddName, Err: migrate.ErrOutdated})
	b.shows("This outbox is not being served")
	m.drop(oddName)
	b.shows("It was dropped")
	m.tenant(oddName)
	b.shows("The relay is working")
	b.press("All outboxes")
	b.shows("private-cause")
	b.open(folder("shop/other", "default") + "dead")
	b.shows("too large")
}
