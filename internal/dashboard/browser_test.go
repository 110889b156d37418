//go:build browser

package dashboard

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

type browser struct {
	t    *testing.T
	ctx  context.Context
	base string

	mu         sync.Mutex
	complaints []string
}

// newBrowser fails the test at its end if a page threw, broke its policy, or
// asked for anything outside base. chromedp turns the sandbox off only as root.
func newBrowser(t *testing.T, base string) *browser {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(testenv.Chromium(t)), chromedp.StartTimeout(3*time.Minute), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true))...)
	t.Cleanup(cancel)
	b := &browser{t: t, base: base}
	b.ctx, cancel = chromedp.NewContext(ctx, chromedp.WithListener(b.listen))
	t.Cleanup(cancel)
	t.Cleanup(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		assert.Empty(t, b.complaints)
	})
	b.do(chromedp.EmulateViewport(1280, 800))
	return b
}

func (b *browser) listen(event any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch e := event.(type) {
	case *runtime.EventExceptionThrown:
		b.complaints = append(b.complaints, e.ExceptionDetails.Exception.Description)
	case *log.EventEntryAdded:
		if e.Entry.Source == "security" {
			b.complaints = append(b.complaints, e.Entry.Text)
		}
	case *network.EventRequestWillBeSent:
		if !strings.HasPrefix(e.Request.URL, b.base) {
			b.complaints = append(b.complaints, "asked for "+e.Request.URL)
		}
	}
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, steps...))
}

func (b *browser) open(path string) { b.t.Helper(); b.do(chromedp.Navigate(b.base + path)) }
func (b *browser) keys(keys string) { b.t.Helper(); b.do(chromedp.KeyEvent(keys)) }

// until waits for an expression to hold, through any navigation.
func (b *browser) until(expression string) {
	b.t.Helper()
	require.Eventually(b.t, func() bool {
		holds, _ := chromedp.Run(b.ctx, chromedp.Evaluate[bool](`document.readyState == "complete" && !!(`+expression+`)`))
		return holds
	}, time.Minute, 50*time.Millisecond, expression)
}

func (b *browser) shows(text string) {
	b.t.Helper()
	b.until(fmt.Sprintf(`document.body.innerText.includes(%q)`, text))
}

func (b *browser) value(expression string) string {
	b.t.Helper()
	text, err := chromedp.Run(b.ctx, chromedp.Evaluate[string](`String(`+expression+`)`))
	require.NoError(b.t, err)
	return text
}

// press tabs to the link or button with this text, and presses Enter.
func (b *browser) press(text string) {
	b.t.Helper()
	for range 40 {
		b.keys(kb.Tab)
		if b.value(`document.activeElement.innerText`) == text {
			b.keys(kb.Enter)
			return
		}
	}
	require.Fail(b.t, "the keyboard cannot reach "+text)
}

func (b *browser) signIn(token string) {
	b.t.Helper()
	b.until(`document.activeElement.name == "name"`)
	b.keys("on-call" + kb.Tab + token + kb.Enter)
	b.shows("Sign out")
}

func (b *browser) prefer(scheme string) {
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(b.t, err)
}

func TestBrowserRepairsByKeyboardUnderAProxyPath(t *testing.T) {
	r := newRig(t)
	retried := r.add("dead", "order-1", "no route")
	r.add("dead", "order-2", "no route")
	r.add("dead", "order-3", "too large")
	target, err := url.Parse(r.server.URL)
	require.NoError(t, err)
	proxy := httptest.NewServer(http.StripPrefix("/outbox", httputil.NewSingleHostReverseProxy(target)))
	t.Cleanup(proxy.Close)
	b := newBrowser(t, proxy.URL+"/outbox/")

	b.open("")
	b.shows("3 messages are dead")
	b.press("See why")
	b.signIn(testToken)
	b.press("Retry…")
	b.shows("Retry 2 messages?")
	b.press("Retry 2 messages")
	b.shows("Retrying 2 messages")

	// KeyEvent would type the slash apart from its key press, which the page could not prevent.
	_, err = chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: input.DispatchKeyEventTypeKeyDown, Key: "/", Text: "/"})
	require.NoError(t, err)
	b.keys("order-3" + kb.Enter)
	b.until(`document.title.startsWith("Search")`)
	b.press(b.value(`document.querySelector("tbody a").innerText`))
	b.shows("Timeline")
	b.press("Discard…")
	b.shows("Discard 1 message?")
	b.do(chromedp.Focus(chromedp.CSS(`[name=note]`)))
	b.keys("a test/order" + kb.Enter)
	b.shows("UTC: a test/order")
	assert.Equal(t, "retrying retrying discarded", r.statuses())

	b.open("message?id=" + retried)
	b.shows("no evidence")
	r.exec(`UPDATE outbox.messages SET status = 'sent', sent_at = now() WHERE id = $1`, retried)
	b.shows("the broker confirmed it")
	b.press("Sign out")
	b.shows("Sign in")
}

func TestBrowserShowsAnyTextOnAnyScreen(t *testing.T) {
	r := newRig(t)
	id := r.addNasty()
	long := r.value(`INSERT INTO outbox.messages (status, topic, key, last_error, headers, payload_binary)
		VALUES ('dead', $1::text, $1, $1, jsonb_build_object($1, $1), '\x00ff') RETURNING id`, strings.Repeat("w", 1000))
	r.add("held", strings.Repeat("w", 1000), "")
	r.unready.Store(new(nasty))
	b := newBrowser(t, r.server.URL+"/")
	b.open("signin")
	b.signIn(testToken)

	for _, width := range []int64{1280, 768, 340} {
		b.do(chromedp.EmulateViewport(width, 800))
		for _, path := range []string{"", "dead", "blocked", "messages", "message?id=" + id, "discard?status=dead", "message?id=" + long} {
			b.open(path)
			if !strings.Contains(path, long) {
				b.shows(nastyShown)
			}
			assert.Equal(t, "undefined,0", b.value(`[typeof ran, document.querySelectorAll("main :is(script, img)").length]`), path)
			assert.Equal(t, "0", b.value(`document.documentElement.scrollWidth - document.documentElement.clientWidth`),
				"%s scrolls sideways at %d", path, width)
		}
	}
}

func TestBrowserKeepsTheOverviewLive(t *testing.T) {
	r := newRig(t)
	go r.Record(t.Context())
	b := newBrowser(t, r.server.URL+"/")
	b.open("")
	b.shows("The relay is working")

	b.do(chromedp.Focus(chromedp.ID("plot-backlog")))
	r.add("dead", "a", "no route")
	const dead = `document.querySelector("#chart-backlog li.red b").innerText`
	b.until(dead + ` == "1"`)
	b.shows("1 message is dead")
	assert.Equal(t, "plot-backlog", b.value(`document.activeElement.id`), "a refresh keeps the focus")
	b.keys(strings.Repeat(kb.ArrowLeft, 100))
	b.until(dead + ` == "–"`)
	b.keys(kb.Escape)
	b.until(dead + ` == "1"`)

	const light, dark, background = "rgb(245, 246, 248)", "rgb(15, 18, 23)", `getComputedStyle(document.body).backgroundColor`
	b.prefer("light")
	assert.Equal(t, light, b.value(background))
	b.prefer("dark")
	assert.Equal(t, dark, b.value(background))
	b.do(chromedp.Click(chromedp.ID("theme")))
	b.open("")
	assert.Equal(t, light, b.value(background), "the choice outlasts the page")

	r.set(func(s *engine.State) { s.SinkUp = false })
	b.until(`document.title.startsWith("The broker is down")`)
	r.server.Close()
	b.shows("The relay does not answer")
}
