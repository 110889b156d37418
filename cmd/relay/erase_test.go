package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
)

func TestEraseAmongSeveralOutboxes(t *testing.T) {
	t.Parallel()
	e := newEstate(t, "acme", schematest.Odd, "empty")
	const insert = `INSERT INTO outbox.messages (topic, key, payload, status, sent_at) VALUES ('t', 'jane', 'secret', 'sent', now()) RETURNING id`
	id := e.in("acme", insert)
	e.in(schematest.Odd, insert)

	for args, want := range map[string]string{
		"erase": "give message ids or --key", "erase ,": "give message ids or --key", "erase --key=": "--key is empty",
		"erase --key jane " + id: "not both", "erase --key jane --yes": "name one with --outbox", "erase jane --outbox acme": "not a message id",
	} {
		assert.Contains(t, e.says(exitFailed, args), want, args)
	}
	assert.Regexp(t, `(?s)Found 1 message to erase.*`+id+` +default +sent +yes.*Another outbox has 1 message.*add --yes`, e.says(exitNeedsYes, "erase --key jane --outbox acme"))
	e.says(exitNeedsYes, "erase --outbox acme "+id)
	assert.Equal(t, "secret", e.in("acme", `SELECT payload FROM outbox.messages`))

	done := e.says(exitNotFound, "erase --key jane --outbox acme --yes --by ann")
	assert.Contains(t, done, "1 message had already been sent")
	other := regexp.MustCompile(`again with (.*)`).FindStringSubmatch(done)[1]
	assert.Contains(t, e.pastes("relay erase --key jane --yes --json "+other, `(.*)`), `"changed":1,"skipped":0,"applied":true}`)

	assert.Regexp(t, `(?s)Status +erased.*erase +by ann.*were erased`, e.says(0, "trace --body "+id))
	assert.Regexp(t, id+` +default +erased`, e.says(0, "list"))
	assert.Contains(t, e.says(exitNotFound, "replay --outbox acme "+id), "it was erased")
	assert.Regexp(t, `(?s)no such message.*1 message erased before`, e.says(exitNotFound, "erase --yes --outbox acme "+id+" "+uuid.NewString()))
	assert.Contains(t, e.says(0, "erase --key jane --outbox acme"), "acme.\n"+keysMatchExactly)
}

func TestInboxEraseWithAConsumersGrants(t *testing.T) {
	t.Parallel()
	owner, role := testenv.SharedPostgres(t).NewOutbox(t), "c"+strings.ReplaceAll(uuid.NewString(), "-", "")
	page, err := os.ReadFile("../../docs/inbox.md")
	assert.NoError(t, err)
	grants := regexp.MustCompile("(?s)```sql\n(GRANT .*?)```").FindStringSubmatch(string(page))[1]
	mustQuery(t, owner, "CREATE ROLE "+role+" LOGIN;"+strings.ReplaceAll(grants, "TO consumer", "TO "+role))
	mustQuery(t, owner, `SELECT inbox.receive('billing', 'm' || n, 'secret', ('k' || n)::bytea), inbox.claim('mail', n::text, repeat('0', 64)) FROM generate_series(1, 3) n`)
	e := &estate{t: t, env: []string{"RELAY_DATABASE_URL=postgres://" + role + "@" + strings.SplitN(owner, "@", 2)[1]}}

	assert.Regexp(t, `(?s)Found 1 message.*1 +billing +m1 +waiting +no`, e.says(exitNeedsYes, "inbox erase --key k1"))
	assert.Contains(t, e.says(exitFailed, "inbox erase --key 'k1' --yes"), "give --key k1")
	assert.Contains(t, e.says(0, "inbox erase --key k1 --yes --json"), `"changed":1,"applied":true}`)
	done := e.says(exitNotFound, "inbox erase 2, m3 99 --message-id 3 --yes")
	assert.Regexp(t, `(?s)Cannot erase 99.*Erased 3 messages.*1 message had already run`, done)
	assert.Equal(t, "0 2 "+role, mustQuery(t, owner, `SELECT concat_ws(' ', (SELECT count(*) FROM inbox.parked), count(body_sha256),
		(SELECT min(role) FROM inbox.erasures)) FROM inbox.claims`))

	id := mustQuery(t, owner, `SELECT id FROM gen_random_uuid() id, inbox.claim('mail', id::text)`)
	assert.Contains(t, e.says(exitNeedsYes, "inbox erase {"+strings.ToUpper(id)+"}."), "Found 1 message")
	assert.Contains(t, e.says(0, "inbox erase --key K2"), keysMatchExactly)

	mustQuery(t, owner, `SELECT inbox.receive('billing', 'b1', 'his', 'bob'), inbox.receive('billing', 'b2', 'his', 'bob'), inbox.receive('billing', 'b1', 'secret', 'zoe')`)
	e.pastes(e.says(exitAttention, "inbox erase --key zoe --yes"), `(relay inbox retry \d+)`)
	assert.Equal(t, "his", mustQuery(t, owner, `SELECT encode(body, 'escape') FROM inbox.take('billing')`))
}
