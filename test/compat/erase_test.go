//go:build compat

package compat

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheReleaseSendsAndStoresNothingThatWasErased(t *testing.T) {
	t.Parallel()
	s := install(t, release).migrate(checkout)
	const enqueue = `SET ROLE outbox_writer; SELECT outbox.enqueue('poison', 'secret', key => 'jane', dedup_key => 'd'); RESET ROLE`
	s.exec(enqueue)
	stop := s.start(s.command(relayRole, release.relay, "run"))
	s.await(`SELECT 1 FROM outbox.messages WHERE status = 'sent'`)
	stop()
	first := s.sent()
	s.consume(release, first, "POISON=poison")
	s.exec(`INSERT INTO outbox.messages (topic, key, payload, status)
		SELECT 'poison', 'jane', 'secret', s FROM unnest('{dead,held,retrying,pending,scheduled}'::text[]) s`)

	s.run(s.command(owner, checkout.relay, "erase --key jane --yes"))
	out, _ := s.run(s.command(consumer, checkout.relay, "inbox erase --key jane --yes"))
	assert.Contains(t, out, "Erased 1 message")

	ids := s.value(`SELECT id FROM outbox.messages`)
	s.exec(enqueue)
	stop = s.start(s.command(relayRole, release.relay, "run"))
	for _, verb := range []string{"retry ", "replay "} {
		s.run(s.command(operator, release.relay, verb+ids), refused)
		s.run(s.command(operator, release.relay, verb+"--topic poison --yes"))
	}
	s.run(s.command(reader, release.relay, "trace "+s.value(`SELECT id FROM outbox.messages WHERE status = 'sent'`)))
	s.exec(`SELECT outbox.enqueue('paid', 'later', key => 'jane')`)
	s.await(`SELECT 1 FROM outbox.messages WHERE payload = 'later' AND status = 'sent'`)
	stop()
	later := strings.TrimPrefix(s.sent(), first)
	assert.Equal(t, 1, strings.Count(later, "\n"), later)

	s.consume(release, first+strings.Replace(first, "secret", "damaged", 1)+later)
	assert.Equal(t, "0", s.value(`SELECT count(*) FROM inbox.parked`))
	assert.Equal(t, "later", s.value(`SELECT coalesce(payload, 'erased') FROM effects JOIN outbox.messages ON message_id = id::text`))
}
