package dashboard

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestMarkupAndEscapeCodesStayText(t *testing.T) {
	r := newRig(t).signedIn()
	id := r.addNasty()
	r.unready.Store(new(nasty))
	for path, times := range map[string]int{
		"": 1, "dead": 2, "blocked": 2, "messages": 4, "search?q=" + url.QueryEscape(nasty): 5, "discard?id=" + id: 3, "message?id=" + id: 10,
	} {
		p := r.get(path)
		assert.Equal(t, http.StatusOK, p.status, path)
		assert.Equal(t, times, strings.Count(p.text(), nastyShown), path)
		for _, raw := range []string{"<script>", "<img src=x", "\x1b", "\u202e"} {
			assert.NotContains(t, p.html, raw, path)
		}
	}

	// The reason survives its trip through a link and a form.
	r.confirm(r.get(r.get("dead").find(t, `href="(discard\?status=dead&reason[^"]*)"`)), nasty)
	assert.Equal(t, "discarded pending", r.statuses())
	assert.Equal(t, 11, strings.Count(r.get("message?id="+id).text(), nastyShown))
}

func TestBulkActionsChangeWhatWasPreviewed(t *testing.T) {
	r := newRig(t).signedIn()
	first := r.add("dead", "a", "no route")
	r.add("dead", "b", "no route")
	r.add("dead", "c", "too large")
	late := r.add("pending", "d", "")
	r.exec(`INSERT INTO outbox.messages (destination, topic, status, last_error) VALUES ('other', 'orders', 'dead', 'no route')`)
	assert.Regexp(t, `2 no route .* 1 too large`, r.get("dead").text())

	preview := r.get("retry?status=dead&reason=no+route")
	assert.Contains(t, preview.text(), "Retry 2 messages?")
	r.exec(`UPDATE outbox.messages SET status = 'dead', last_error = 'no route' WHERE id = $1`, late)
	r.add("dead", "written after the preview", "no route")
	preview = r.confirm(preview, "bound the queue")
	assert.Equal(t, http.StatusConflict, preview.status)
	assert.Contains(t, preview.text(), "Retry 3 messages?")
	assert.Equal(t, "dead dead dead dead dead dead", r.statuses())

	assert.Contains(t, r.confirm(preview, "bound the queue").text(), "Retrying 3 messages")
	assert.Equal(t, "retrying retrying dead retrying dead dead", r.statuses())
	assert.Regexp(t, `retry .* by on-call via the dashboard .*: bound the queue`, r.get("message?id="+first).text())
	assert.Regexp(t, `Retried 3 messages By on-call .*: bound the queue`, r.confirm(preview, "sent twice").text())

	preview = r.get("discard?status=dead&reason=too+large")
	assert.Contains(t, r.confirm(preview, " ").text(), "a discard needs a reason")
	assert.Contains(t, r.confirm(preview, "obsolete").text(), "Discarded 1 message")
	assert.Equal(t, "retrying retrying discarded retrying dead dead", r.statuses())
	assert.Equal(t, "retry 3 bound the queue, discard 1 obsolete",
		r.value(`SELECT string_agg(concat_ws(' ', action, messages, reason), ', ' ORDER BY id) FROM outbox.actions`))
}

func TestAnEqualCountOfOtherMessagesIsNotDiscarded(t *testing.T) {
	r := newRig(t).signedIn()
	r.add("dead", "a", "no route")
	r.add("retrying", "b", "no route")
	preview := r.get("discard?status=dead")
	r.exec(`UPDATE outbox.messages SET status = CASE key WHEN 'a' THEN 'sent' ELSE 'dead' END`)
	assert.Equal(t, http.StatusConflict, r.confirm(preview, "obsolete").status)
	assert.Equal(t, "sent dead", r.statuses())
}

func TestTheRelaysOwnGrantsShowEveryPageAndChangeNothing(t *testing.T) {
	r := newRig(t).signedIn()
	r.exec(`DROP OWNED BY ` + r.role)
	r.grant("relay")
	id := r.add("dead", "a", "no route")
	r.add("held", "a", "")
	r.overviewSays("1 message is dead")
	for _, path := range []string{"dead", "blocked", "messages", "search?q=a", "message?id=" + id} {
		assert.Equal(t, http.StatusOK, r.get(path).status, path)
	}
	assert.Contains(t, r.confirm(r.get("discard?id="+id), "obsolete").text(), "docs/schema.md lists the grants")
	assert.Equal(t, "dead held", r.statuses())
}

func TestAnExpiredMessageIsNotOfferedForRetry(t *testing.T) {
	r := newRig(t).signedIn()
	id := r.add("dead", "a", "no route")
	r.exec(`UPDATE outbox.messages SET expires_at = now()`)
	assert.Regexp(t, `Nothing to retry .* past their expiry: 1 message`, r.get("retry?id="+id).text())
}

func TestSearch(t *testing.T) {
	r := newRig(t).signedIn()
	const uuidKey = "0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a"
	id, spaced, byUUID := r.add("sent", "order-1", ""), r.add("sent", " order-1", ""), r.add("sent", uuidKey, "")
	stray := r.value(`INSERT INTO outbox.messages (destination, topic, key, payload) VALUES ('defualt', 'orders', 'stray', 'private') RETURNING id`)
	search := func(text string) page { return r.get("search?q=" + url.QueryEscape(text)) }

	assert.Equal(t, "/message?id="+id, search(` "`+strings.ToUpper(id)+`" `).url.RequestURI())
	for text, want := range map[string]string{"order-1": id, `"order-1" `: id, " order-1": spaced, uuidKey: byUUID} {
		assert.Equal(t, want, search(text).find(t, `message\?id=([^"]*)`), text)
	}
	assert.Contains(t, search("order").text(), "No message has this id or key")
	for _, text := range []string{stray, "stray"} {
		assert.Regexp(t, `Found only in another destination.* defualt`, search(text).text())
	}
	assert.Equal(t, http.StatusNotFound, r.get("message?id="+stray).status)
	assert.Contains(t, r.get("discard?id="+stray).text(), "Nothing to discard")
	for _, path := range []string{"search?q=%00", "search?q=%ff", "message?id=7", "messages?status=lost", "messages?after=x", "retry?status=sent"} {
		assert.Equal(t, http.StatusBadRequest, r.get(path).status, path)
	}

	r.exec(`INSERT INTO outbox.messages (topic, key, status) SELECT 'orders', 'busy', 'sent' FROM generate_series(1, $1::int)`, pageRows+3)
	newest := search("busy")
	assert.Equal(t, pageRows, strings.Count(newest.html, "message?id="))
	assert.Equal(t, 3, strings.Count(r.get(newest.find(t, `href="([^"]*)">Older`)).html, "message?id="))
}

func TestAnEmptyPageNamesTheDestinationsThatHaveMatches(t *testing.T) {
	r := newRig(t).signedIn()
	r.exec(`INSERT INTO outbox.messages (destination, topic, status) VALUES ('audit', 'orders', 'dead')`)
	for _, path := range []string{"dead", "retry?status=dead"} {
		assert.Contains(t, r.get(path).text(), "Other destinations have some: 1 in audit.", path)
	}
}

func TestBodies(t *testing.T) {
	r := newRig(t).signedIn()
	for columns, want := range map[string]string{
		`NULL, NULL`:                                   "this is a tombstone",
		`'', NULL`:                                     "Body Empty.",
		`NULL, ''`:                                     "Body Empty.",
		`'{"n":12345678901234567890}', NULL`:           `as JSON, indented { "n": 12345678901234567890 }`,
		`NULL, '\x00ff3c623e'`:                         "as hex 00000000 00 ff 3c 62 3e |..<b>|",
		`NULL, 'plain'`:                                "as text plain",
		`repeat('€', 1000000), NULL`:                   "the first 64 KiB of 2.9 MiB, as text €€€",
		`NULL, repeat('\377', 100000)::bytea`:          "the first 4.0 KiB of 98 KiB, as hex",
		`repeat('[', 4000) || repeat(']', 4000), NULL`: "as text [[[",
	} {
		p := r.get("message?id=" + r.value(`INSERT INTO outbox.messages (topic, payload, payload_binary) VALUES ('t', `+columns+`) RETURNING id`))
		assert.Contains(t, p.text(), want, columns)
		assert.Less(t, len(p.html), 100<<10, columns)
	}
}
