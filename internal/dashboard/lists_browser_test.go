//go:build browser

package dashboard

import (
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func signedInBrowser(t *testing.T, r *rig) *browser {
	b := newBrowser(t, r.server.URL+"/")
	b.open("signin")
	b.signIn(testToken)
	return b
}

// leave does something that loads another page, and waits for that.
func (b *browser) leave(step func()) {
	b.t.Helper()
	b.value(`window.left = true`)
	step()
	b.until(`!window.left`)
}

// clickBeside clicks the link with a label in the first group of dead letters that has a text.
func (b *browser) clickBeside(text, label string) {
	b.t.Helper()
	b.leave(func() {
		b.value(fmt.Sprintf(`[...[...document.querySelectorAll(".group")].find(g => g.innerText.includes(%q)).querySelectorAll("a")].find(a => a.innerText == %q).click()`, text, label))
	})
}

func (b *browser) column(label string) string {
	b.t.Helper()
	return b.value(fmt.Sprintf(`[...document.querySelectorAll("td[data-label=%s]")].map(td => td.innerText.trim()).join(" ")`, label))
}

func (b *browser) pasteInSearch(text string) {
	b.t.Helper()
	b.value(`document.getElementById("search").value = ""`)
	b.do(chromedp.Focus(chromedp.ID("search")))
	_, err := chromedp.Call(b.ctx, input.InsertText, input.InsertTextParams{Text: text})
	require.NoError(b.t, err)
	b.leave(func() { b.keys(kb.Enter) })
}

func TestBrowserCountsEveryReasonAndKey(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, status, last_error)
		SELECT 't', 'dead', CASE WHEN n <= 10050 THEN 'no route' ELSE 'rare ' || n - 10050 END FROM generate_series(1, 10200) n`)
	r.exec(`INSERT INTO outbox.messages (topic, status, key, created_at)
		SELECT 't', 'held', 'k' || n, now() - n * interval '1 minute' FROM generate_series(1, 1500) n`)
	b := signedInBrowser(t, r)

	b.open("dead")
	b.shows("In all, 10,200 messages with 151 reasons. This page has 1 to 100")
	assert.Equal(t, "10,050", b.value(`document.querySelector(".count").innerText`))
	b.leave(func() { b.do(chromedp.Click(chromedp.CSS(`a[href*="skip=100"]`))) })
	b.shows("This page has 101 to 151")
	b.shows("rare 150")

	b.open("discard?status=dead")
	b.shows("Discard 10,200 messages?")
	b.shows("with 51 other reasons")

	b.open("blocked")
	b.shows("the 100 longest blocked of 1,500 keys")
	keys := strings.Fields(b.column("Key"))
	assert.Equal(t, []string{"k1500", "k1401"}, []string{keys[0], keys[99]})
}

func TestBrowserSplitsAReasonAndKeepsAKeyInOrder(t *testing.T) {
	r := newRig(t)
	for _, tenant := range []string{"1001", "2002", "1001", "10010"} {
		r.add("dead", "other", "no queue for tenant-"+tenant)
	}
	for _, status := range []string{"sent", "dead", "sent", "scheduled", "discarded", "pending"} {
		r.add(status, "order-1", "")
	}
	b := signedInBrowser(t, r)

	b.open("dead")
	b.clickBeside("tenant-N", "Split into 3 errors")
	b.clickBeside("tenant-2002", "List")
	assert.Equal(t, "2", b.column("Seq"))
	b.open("dead?reason=no+queue+for+tenant-N")
	b.clickBeside("tenant-1001", "Retry…")
	b.shows("Retry 2 messages?")
	b.leave(func() { b.do(chromedp.Click(chromedp.CSS(`form.confirm button`))) })
	assert.True(t, strings.HasPrefix(r.statuses(), "retrying dead retrying dead sent dead "), r.statuses())

	b.pasteInSearch("order-1")
	assert.Equal(t, "10 9 8 7 6 5", b.column("Seq"))
	b.shows(r.value(`SELECT to_char(created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.MS') FROM outbox.messages WHERE seq = 5`))
}

func TestBrowserFindsWhatIsPasted(t *testing.T) {
	r := newRig(t)
	const id, twin = "0195d2f4-6c1e-7b3a-9f10-3c5a8e21d7b4", "0195d2f4-ffff-7b3a-9f10-000000000002"
	r.exec(`INSERT INTO outbox.messages (id, topic, key) VALUES ($1, 't', 'order-1'), ($2, 't', 'order-1.')`, id, twin)
	b := signedInBrowser(t, r)

	for _, text := range []string{"“" + id + "”", "\u200b" + id + "\u00a0", "{ " + strings.ToUpper(id) + " }", id + ".", id[:13], "…" + id[24:]} {
		b.pasteInSearch(text)
		assert.Equal(t, "?id="+id, b.value(`location.search`), text)
	}
	for text, seqs := range map[string]string{"‘order-1’.": "1", "order\u2011\u200b1": "1", "order-1.": "2", "“order-1.”": "2", id[:8]: "1 2"} {
		b.pasteInSearch(text)
		assert.Equal(t, seqs, b.column("Seq"), text)
	}
	b.pasteInSearch("“order-2”")
	b.shows("; the key order-2.")
	assert.NotContains(t, b.value(`document.body.innerText`), "commit")
}

func TestBrowserFindsWhatIsPastedInTheInbox(t *testing.T) {
	r := newInboxRig(t)
	r.exec(`SELECT inbox.park('billing', 'failed', 'no', '0195d2f4-6c1e-7b3a-9f10-3c5a8e21d7b4')`)
	b := signedInBrowser(t, r)
	for text, ids := range map[string]string{"“key1”.": "1 4", "\u200bm3\u00a0": "3", "{ 0195D2F46C1E7B3A9F103C5A8E21D7B4 }": "5", "0195D2F4…": "5"} {
		b.pasteInSearch(text)
		assert.Equal(t, ids, b.column("Id"), text)
	}
	b.open("search?q=" + url.QueryEscape("“m9”"))
	b.shows("; the id or key m9.")
}
