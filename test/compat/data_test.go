//go:build compat

package compat

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// contents returns each value in the outbox and the inbox, with its table, its
// row's primary key and its column. A later schema may add to them.
func (s *site) contents() names {
	found := names{}
	for _, query := range s.column(`
		SELECT format($$SELECT format('%1$s %%s %%s = %%s', ROW(%2$s), c.column_name, c.value)
		                FROM %1$s r, jsonb_each(to_jsonb(r)) c (column_name, value)$$, indrelid::regclass,
		              (SELECT string_agg('r.' || attname, ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey)))
		FROM pg_index WHERE indisprimary AND indrelid::regclass::text ~ '^(in|out)box\.'
		UNION ALL
		SELECT $$SELECT sequencename || ' = ' || last_value FROM pg_sequences WHERE last_value IS NOT NULL$$`) {
		for _, value := range s.column(query) {
			found.add("%s", value)
		}
	}
	return found
}

// load pipes a pg_dump of another site into this one.
func (s *site) load(from *site, options ...string) *site {
	server := testenv.SharedPostgres(s.t)
	dump, _ := s.run(exec.CommandContext(s.t.Context(), server.Bin("pg_dump"), append(options, "--dbname", from.url)...))
	psql := exec.CommandContext(s.t.Context(), server.Bin("psql"), "-X", "-1", "-v", "ON_ERROR_STOP=1", "-f", "-", "--dbname", s.url)
	psql.Stdin = strings.NewReader(dump)
	s.run(psql)
	return s
}

// finishWork has the checkout take up what exercise left: the pause holds, each
// key goes on in order, and the old claims still stop copies.
func (s *site) finishWork(consumed string) {
	t := s.t
	stopPaused := s.start(s.command(relayRole, checkout.relay, "run", "RELAY_DESTINATION=paused"))
	stop := s.start(s.command(relayRole, checkout.relay, "run"))
	s.run(s.command(operator, checkout.relay, "retry --status dead,retrying --yes"))
	s.await(`SELECT 1 FROM outbox.messages HAVING every(status NOT IN ('retrying', 'held', 'dead') AND (status <> 'pending' OR key = 'pending'))`)
	stop()
	sent := s.sent()
	for _, key := range []string{"retrying", "dead"} {
		assert.Regexp(t, `(?s)"key":"`+key+`","payload":"1".*"key":"`+key+`","payload":"2"`, sent)
	}
	assert.Equal(t, 4, strings.Count(sent, "\n"), sent)
	s.run(s.command(operator, checkout.relay, "resume paused"))
	s.await(`SELECT 1 FROM outbox.messages WHERE key = 'pending' AND status = 'sent'`)
	stopPaused()

	s.exec(`TRUNCATE effects`)
	s.run(s.command(consumer, checkout.relay, "inbox retry --reason failed"))
	s.consume(checkout, "")
	effects := `SELECT key || payload FROM effects JOIN outbox.messages ON message_id = id::text ORDER BY n`
	assert.Equal(t, "parked1 parked2", s.value(effects))
	s.consume(checkout, matches(t, `.*"key":"claimed".*`, consumed)[0][0])
	assert.Equal(t, "parked1 parked2", s.value(effects), "after a copy")
}

func TestWhatTheReleaseWrote(t *testing.T) {
	t.Parallel()
	original := install(t, release)
	original.exercise(release)
	written, consumed := original.contents(), original.sent()

	statuses := matches(t, `status = ANY \(\s*'\{(.*)\}'`, release.read(t, "migrations/outbox/*.sql"))[0][1]
	require.ElementsMatch(t, strings.Split(statuses, ","), original.column(`SELECT DISTINCT status FROM outbox.messages`))
	for _, table := range []string{"outbox.actions", "outbox.pauses", "inbox.claims", "inbox.parked"} {
		require.Contains(t, written.String(), table)
	}

	t.Run("is whole in a dump, restored and migrated", func(t *testing.T) {
		s := emptySite(t).load(original).migrate(checkout)
		assert.Empty(t, written.without(s.contents()).String())
		s.finishWork(consumed)
	})
	t.Run("is whole in a dump of the data, loaded into the new schema", func(t *testing.T) {
		s := install(t, checkout).load(original, "--data-only")
		assert.Empty(t, written.without(s.contents()).String())
	})
	t.Run("is missed when it is gone", func(t *testing.T) {
		s := emptySite(t).load(original).migrate(checkout)
		s.exec(`UPDATE outbox.messages SET attempts = 9 WHERE status = 'dead'; DELETE FROM inbox.claims;
			SELECT setval('outbox.messages_seq_seq', 1)`)
		assert.Regexp(t, `(?s)inbox.claims .*messages_seq_seq = .*outbox.messages \S+ attempts = `, written.without(s.contents()).String())
		// A relay sends nothing while the sequence is behind.
		s.exec(`SELECT setval('outbox.messages_seq_seq', max(seq)) FROM outbox.messages`)
		assert.Contains(t, failureOf(t, func(t testing.TB) { s.t = t; s.finishWork(consumed) }), "after a copy")
	})
	t.Run("is whole after relay migrate", func(t *testing.T) {
		s := &site{t: t, url: original.url, conn: original.conn, dir: t.TempDir()}
		assert.Empty(t, written.without(s.migrate(checkout).contents()).String())
		s.finishWork(consumed)
	})
}
