//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// roll upgrades under the traffic of a released writer: it migrates beside the
// released relay, adds a new one, takes the old one away, and then goes back.
func roll(t testing.TB, migrate func(*site)) {
	s := install(t, release)
	startRelay := func(v version) (stop func()) {
		stop = s.start(s.command(relayRole, v.relay, "run"))
		log := s.logs[len(s.logs)-1]
		s.until("a relay to start", func() bool { return readFile(t, log) != "" })
		return stop
	}
	flows := func() {
		s.await(`SELECT 1 FROM outbox.messages WHERE status = 'sent' AND seq > 100 + ` + s.value(`SELECT coalesce(max(seq), 0) FROM outbox.messages`))
	}
	stopWriter, stopOld := s.start(s.command(writer, release.app, "stream")), startRelay(release)
	flows()
	migrate(s)
	flows()
	stopNew := startRelay(checkout)
	flows()
	stopOld()
	flows()
	stopOld = startRelay(release)
	flows()
	stopNew()
	flows()
	stopWriter()
	s.await(`SELECT 1 FROM outbox.messages HAVING every(status = 'sent')`)
	stopOld()

	written := s.value(`SELECT count(*) FROM outbox.messages`)
	assert.Equal(t, written, fmt.Sprint(countInOrder(t, s.sent())))

	// Consumers of both versions share the claims.
	firstHalf := s.sent()[:strings.LastIndex(s.sent()[:len(s.sent())/2], "\n")]
	s.consume(release, firstHalf)
	s.consume(checkout, s.sent())
	s.consume(release, s.sent())
	assert.Equal(t, written+" "+written, s.value(`SELECT count(*) || ' ' || count(DISTINCT message_id) FROM effects`))
}

// countInOrder counts the lines, whose numbers must rise within each key.
func countInOrder(t testing.TB, lines string) (count int) {
	next := map[string]int{}
	for line := range strings.Lines(lines) {
		var m struct{ Key, Payload string }
		require.NoError(t, json.Unmarshal([]byte(line), &m))
		number, err := strconv.Atoi(m.Payload)
		require.NoError(t, err)
		require.GreaterOrEqual(t, number, next[m.Key], "%s is out of order", m.Key)
		next[m.Key] = number + 1
		count++
	}
	return count
}

func TestAnUpgradeRolls(t *testing.T) {
	t.Parallel()
	roll(t, func(s *site) { s.migrate(checkout) })
}

func TestABadMigrationStopsTheRoll(t *testing.T) {
	t.Parallel()
	for migration, complaint := range map[string]string{
		`ALTER TABLE outbox.messages RENAME sent_at TO confirmed_at`: "SQLSTATE 42703",
		`CREATE FUNCTION outbox.new_id() RETURNS uuid RETURN gen_random_uuid();
		 ALTER TABLE outbox.messages ALTER id SET DEFAULT outbox.new_id()`: "permission denied for function new_id",
	} {
		assert.Contains(t, failureOf(t, func(t testing.TB) { roll(t, func(s *site) { s.exec(migration) }) }), complaint)
	}
	assert.Contains(t, failureOf(t, func(t testing.TB) {
		countInOrder(t, `{"key": "k", "payload": "1"}`+"\n"+`{"key": "k", "payload": "0"}`)
	}), "k is out of order")
}

func TestABinaryRefusesASchemaThatItDoesNotFit(t *testing.T) {
	t.Parallel()
	s := install(t, release)
	refuses := func(advice string, commands ...string) {
		for _, args := range commands {
			_, stderr := s.run(s.command(owner, checkout.relay, args), failed)
			assert.Contains(t, stderr, advice, args)
		}
		report, _ := s.run(s.command(relayRole, checkout.relay, "doctor"), attention)
		assert.Contains(t, strings.Join(strings.Fields(report), " "), advice)
	}
	refuses("run `relay migrate`", "run", "status", "pause")
	_, stderr := s.run(s.command(owner, checkout.relay, "inbox list"), failed)
	assert.Contains(t, stderr, "run `relay migrate --inbox`")

	s.migrate(checkout).exec(`ALTER TABLE outbox.schema_migrations ALTER version SET DEFAULT 99, ALTER oldest_binary SET DEFAULT 99`)
	refuses("this build is too old for the database", "run", "status", "pause", "migrate")
}
