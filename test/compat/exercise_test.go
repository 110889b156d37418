//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/outbox"
)

// Exit statuses, from the release's manual.
const failed, attention, refused, preview = 1, 3, 4, 5

// exercise uses a version's libraries, relay and commands, each in its own
// role, and returns the names that they showed. It leaves rows in every status,
// actions, a pause, claims and parked messages.
func (s *site) exercise(v version) names {
	found := names{}
	s.write(v)
	stop := s.start(s.command(relayRole, v.app, "relay"))
	s.await(`SELECT 1 FROM outbox.messages HAVING count(*) FILTER (WHERE status = 'pending') = 1`)
	s.operate(v, found)
	stop()
	s.serve(v, found)
	s.receive(v, found)
	return found
}

func (s *site) write(v version) {
	tomorrow := time.Now().Add(24 * time.Hour)
	messages, err := json.Marshal([]outbox.Message{
		{Topic: "paid", Key: "sent", Payload: []byte("é"), Type: "t", ContentType: "text/plain", Exchange: "e",
			Headers: map[string]string{"h": "v"}, ExpiresAt: tomorrow, LockKey: true},
		{Topic: "paid", Payload: []byte{0, 0xff}, DedupKey: "twice"},
		{Topic: "paid", Payload: []byte{0, 0xff}, DedupKey: "twice"},
		{Topic: "refused", Key: "retrying", Payload: []byte("1")},
		{Topic: "paid", Key: "retrying", Payload: []byte("2")},
		{Topic: "invalid", Key: "dead", Payload: []byte("1"), ExpiresAt: tomorrow},
		{Topic: "paid", Key: "dead", Payload: []byte("2")},
		{Topic: "invalid", Key: "discarded"},
		{Topic: "paid", Key: "expired", ExpiresAt: time.Unix(1, 0)},
		{Topic: "paid", Key: "scheduled", DeliverAt: tomorrow},
		{Topic: "unknown", Key: "unconfirmed", Destination: "once"},
		{Topic: "paid", Key: "pending", Destination: "paused", Payload: []byte(strings.Repeat("long ", 10_000))},
	})
	require.NoError(s.t, err)
	cmd := s.command(writer, v.app, "write")
	cmd.Stdin = strings.NewReader(string(messages))
	s.run(cmd)
}

// ask runs a command with --json and notes the fields of its answer. An
// argument such as @dead stands for the id of that key's first message.
func (s *site) ask(v version, found names, role, args string, status ...int) {
	words := strings.Fields(args)
	for i, word := range words {
		if key, ok := strings.CutPrefix(word, "@"); ok {
			words[i] = s.value(`SELECT id FROM outbox.messages WHERE '` + key + `' IN (key, status) ORDER BY seq LIMIT 1`)
		}
	}
	out, _ := s.run(s.command(role, v.relay, strings.Join(words, " ")+" --json"), status...)
	found.addJSON(s.t, "relay "+args, out)
}

func (s *site) operate(v version, found names) {
	s.ask(v, found, operator, "retry --status dead", preview)
	s.ask(v, found, operator, "retry @sent", refused)
	s.ask(v, found, operator, "discard --key discarded --reason r", preview)
	s.ask(v, found, operator, "discard @discarded --reason r --by ann")
	s.ask(v, found, operator, "retry --key dead --topic invalid --status dead --error topic --since 1h --until 2100-01-01 --yes")
	s.await(`SELECT 1 FROM outbox.messages WHERE key = 'dead' AND status = 'dead'`)
	s.ask(v, found, operator, "replay --key sent", preview)
	s.ask(v, found, operator, "replay --key sent --yes")
	s.ask(v, found, operator, "pause")
	s.ask(v, found, operator, "resume")
	s.ask(v, found, operator, "pause paused --reason r")

	s.ask(v, found, reader, "status", attention)
	s.ask(v, found, relayRole, "doctor")
	for _, args := range []string{"version", "list", "list --key sent", "list --blocked", "trace @sent --body", "trace @dead", "trace @held"} {
		s.ask(v, found, reader, args)
	}
	s.exec(`INSERT INTO outbox.messages (topic, destination, status) SELECT 't', 'many', 'sent' FROM generate_series(0, 10000)`)
	s.ask(v, found, reader, "list --destination many --topic none") // too many to search in one page
	s.exec(`DELETE FROM outbox.messages WHERE destination = 'many'`)
	for _, selection := range s.column(`SELECT selection FROM outbox.actions WHERE selection IS NOT NULL`) {
		found.addJSON(s.t, "outbox.actions.selection", selection)
	}
}

// serve sends through `relay run`, and asks it for the release's routes.
func (s *site) serve(v version, found names) {
	port, err := testenv.FreePort()
	require.NoError(s.t, err)
	addr := fmt.Sprint("127.0.0.1:", port)
	stop := s.start(s.command(relayRole, v.relay, "run", "RELAY_HTTP_ADDR="+addr))
	defer stop()

	s.exec(`SET ROLE outbox_writer;
		INSERT INTO outbox.messages (topic, key, payload) VALUES ('poison', 'parked', '1'), ('paid', 'parked', '2'), ('poison', 'junk', '1');
		INSERT INTO outbox.messages (topic, payload_binary, deliver_at) VALUES ('binary', '\xff', now());
		RESET ROLE`)
	s.ask(v, found, owner, "enqueue --topic paid --key claimed --payload p --header h=v --type t --content-type c --exchange e")
	s.until("five messages", func() bool { return strings.Count(s.sent(), "\n") == 5 })
	for line := range strings.Lines(s.sent()) {
		found.addJSON(s.t, "the stdout sink", line)
	}

	for _, route := range matches(s.t, `"(GET|POST) (/\S*)"`, release.read(s.t, "cmd/relay/*.go", "internal/dashboard/*.go")) {
		path := strings.NewReplacer("{$}", "", "{name}", "icon.svg").Replace(route[2])
		request, err := http.NewRequestWithContext(s.t.Context(), route[1], "http://"+addr+path, nil)
		require.NoError(s.t, err)
		response, err := (&http.Client{Timeout: patience}).Do(request)
		require.NoError(s.t, err)
		body, err := io.ReadAll(response.Body)
		require.NoError(s.t, err)
		require.NoError(s.t, response.Body.Close())
		found.add("route %s %s answers %d", route[1], path, response.StatusCode)
		if path == "/metrics" {
			found.addMetrics(s.t, string(body))
		}
	}
}

func (s *site) receive(v version, found names) {
	found.addMetrics(s.t, s.consume(v, s.sent()+s.sent(), "POISON=poison"))
	require.Equal(s.t, "1", s.value(`SELECT count(*) FROM effects JOIN outbox.messages ON message_id = id::text WHERE key = 'claimed'`))
	s.exec(`SET ROLE consumer; SELECT inbox.park('audit', 'no_id', body => '\xff', key => '\xff'); RESET ROLE`)
	parked := func(where string) string { return s.value(`SELECT min(id) FROM inbox.parked WHERE ` + where) }
	for _, c := range [][2]string{
		{"inbox list", ""}, {"inbox expire", ""},
		// Keys arrive in any order, so the first message may or may not have one.
		{"inbox list --limit 1", "--after " + s.value(`SELECT min(id) - 1 FROM inbox.parked WHERE key = 'parked'`)},
		{"inbox show", parked(`key = 'parked'`)},
		{"inbox show", parked(`consumer = 'audit'`)},
		{"inbox retry", parked(`key = 'junk'`)},
		{"inbox discard", parked(`key = 'junk'`)},
		{"inbox discard", parked(`consumer = 'audit'`)},
	} {
		out, _ := s.run(s.command(consumer, v.relay, c[0]+" --json "+c[1]))
		found.addJSON(s.t, "relay "+c[0], out)
	}
	s.ask(v, found, reader, "trace @claimed")
}
