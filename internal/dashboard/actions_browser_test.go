//go:build browser

package dashboard

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/cdproto/cdp"
	cdppage "github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// secondTab opens an address beside the first tab, with its cookies.
func (b *browser) secondTab(path string) *browser {
	ctx, cancel := chromedp.NewContext(b.ctx)
	b.t.Cleanup(cancel)
	tab := &browser{t: b.t, ctx: ctx, base: b.base}
	tab.open(path)
	return tab
}

// toFront lets a tab refresh, which a hidden one does not.
func (b *browser) toFront() {
	_, err := chromedp.Call(b.ctx, cdppage.BringToFront, cdp.Empty{})
	require.NoError(b.t, err)
}

const confirmButton = `document.querySelector("form.confirm button")`

func (b *browser) confirmWith(note string) {
	b.t.Helper()
	b.until(confirmButton)
	b.value(`document.querySelectorAll("[name=note]").forEach((input) => input.value = "` + note + `")`)
	b.value(confirmButton + `.click()`)
}

func TestBrowserRetriesOnceAndFollowsTheMessages(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.add("dead", "a", "no route")
	r.add("dead", "b", "no route")
	b := newBrowser(t, r.server.URL+"/")
	b.open("dead?retry=7&discard=7&skipped=7")
	b.signIn(testToken)
	assert.NotContains(t, b.value(`document.body.innerText`), "7 messages")

	_, err := r.config.Admin.Pause(t.Context(), "default", colleague)
	assert.NoError(t, err)
	b.press("Retry…")
	b.shows("Nothing will be sent until you run relay resume")
	tab := b.secondTab("retry?status=dead&reason=no+route")
	b.toFront()
	b.confirmWith("bound the queue")
	b.shows("Retrying 2 messages")
	b.shows("is paused, since")
	address := b.value(`location.href`)

	r.exec(`UPDATE outbox.messages SET status = 'dead', last_error = 'still no route'`)
	b.shows("2 messages are dead again")
	b.shows("still no route")
	leadsToTheAction := func(b *browser) {
		t.Helper()
		b.until(`!window.left && location.href == "` + address + `"`)
		assert.Regexp(t, `By on-call via the dashboard .*, at 2\d+-.* UTC: bound the queue`, b.value(`document.body.innerText`))
	}
	b.value(`window.left = true, location.reload()`)
	leadsToTheAction(b)
	b.value(`window.left = true, history.back()`)
	b.until(`!window.left`)
	// A browser may bring the form back from its memory, without asking for it.
	b.value(confirmButton + `?.click()`)
	leadsToTheAction(b)
	tab.confirmWith("from the other tab")
	leadsToTheAction(tab)
	assert.Equal(t, "dead dead", r.statuses())
	assert.Equal(t, "retry 2", r.repairs())

	b.toFront()
	b.open("retry?status=dead")
	b.confirmWith("mended")
	b.shows("Retrying 2 messages")
	r.exec(`UPDATE outbox.messages SET status = 'sent', sent_at = now()`)
	b.shows("2 messages are sent")
}

func TestBrowserDiscardsOnceAndOnlyWhatItShowed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	twice, retried, sent, kept := r.add("dead", "a", "x"), r.add("dead", "b", "x"), r.add("pending", "c", ""), r.add("dead", "d", "x")
	var discards atomic.Int64
	handler := r.Handler()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, asked *http.Request) {
		if asked.Method == http.MethodPost && asked.URL.Path == "/discard" {
			discards.Add(1)
		}
		handler.ServeHTTP(w, asked)
	}))
	t.Cleanup(server.Close)
	b := newBrowser(t, server.URL+"/")
	b.open("?range=1h")
	b.press("Sign in")
	b.signIn(testToken)
	assert.Equal(t, "?range=1h", b.value(`location.search`))

	// The second click comes while the first waits for a claim.
	b.open("discard?id=" + twice)
	release := r.holdLanes()
	b.value(`document.querySelector("[name=note]").value = "obsolete", setTimeout(() => ` + confirmButton + `.click(), 300), ` + confirmButton + `.click()`)
	require.Eventually(t, func() bool { return discards.Load() == 2 }, time.Minute, 10*time.Millisecond)
	release()
	b.shows("Discarded 1 message")
	assert.Equal(t, "discard 1", r.repairs())

	b.open("discard?id=" + retried)
	plan, err := r.config.Admin.Preview(t.Context(), outboxdb.Retry, outboxdb.Filter{IDs: []string{retried}})
	assert.NoError(t, err)
	_, err = r.config.Admin.Apply(t.Context(), plan, colleague, admin.Options{})
	assert.NoError(t, err)
	b.confirmWith("obsolete")
	b.shows("out of date")
	b.shows("now retrying, after a retry at")
	b.shows("by a colleague")

	b.open("discard?id=" + sent)
	r.exec(`UPDATE outbox.messages SET status = 'sent', sent_at = now() WHERE id = $1`, sent)
	b.confirmWith("obsolete")
	b.shows("Too late for 1 message: sent before the discard")

	b.open("discard?id=" + kept)
	r.token.Store(new("another-token-ends-the-sign-in"))
	b.confirmWith("typed once; 100% é")
	b.shows("Your sign-in has ended")
	b.until(`document.activeElement.name == "name"`)
	b.keys("on-call" + kb.Tab + "a wrong token" + kb.Enter)
	b.shows("not this relay's token")
	b.value(`document.querySelector("[name=name]").value = ""`)
	b.signIn("another-token-ends-the-sign-in")
	b.shows("Confirm it again")
	assert.Equal(t, "discarded retrying sent dead", r.statuses())
	b.value(confirmButton + `.click()`)
	b.shows("UTC: typed once; 100% é")
	assert.Equal(t, "discarded retrying sent discarded", r.statuses())
}

func TestBrowserRetriesTheInboxOnce(t *testing.T) {
	t.Parallel()
	r := newInboxRig(t)
	b := newBrowser(t, r.server.URL+"/")
	b.open("retry?consumer=billing&reason=failed")
	b.signIn(testToken)
	preview := b.value(`location.href.slice(location.origin.length + 1)`)
	tab := b.secondTab("discard?id=1")
	b.toFront()
	b.confirmWith("")
	b.shows("Retrying 2 messages")
	r.exec(`SELECT inbox.fail(receipt, 'declined again', true) FROM inbox.take('billing', 2)`)
	b.shows("2 messages are parked again")
	b.open(preview)
	b.shows("By on-call via the dashboard, at")
	tab.confirmWith("")
	tab.shows("Since the preview, there was a retry at")
	assert.Equal(t, "3", r.value(`SELECT count(*)::text FROM inbox.parked WHERE run_after IS NULL`))
}
