package admin

import (
	"context"
	"encoding/json"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/relay"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func (r *rig) text(sql string) (text string) {
	r.t.Helper()
	require.NoError(r.t, r.db.QueryRow(r.t.Context(), `SELECT coalesce((`+sql+`)::text, '')`).Scan(&text))
	return text
}

// everything is the text of all tables in a schema, in lower case.
func (r *rig) everything(schema string) string {
	return strings.ToLower(r.text(`SELECT string_agg(query_to_xml(format('SELECT t::text FROM %I.%I t', schemaname, tablename), true, false, '')::text, '')
		FROM pg_tables WHERE schemaname = '` + schema + `'`))
}

func (r *rig) previewErasure(f Filter) *Erasure {
	r.t.Helper()
	e, err := r.PreviewErasure(r.t.Context(), f)
	require.NoError(r.t, err)
	return e
}

func (r *rig) erase(f Filter) *Erasure {
	r.t.Helper()
	e := r.previewErasure(f)
	require.NoError(r.t, r.Erase(r.t.Context(), e, ann, func() {}))
	return e
}

func TestErasingAKeyLeavesNothingOfItInAnyStatusDestinationOrEra(t *testing.T) {
	t.Parallel()
	r, key := newRig(t), "jane-4"
	for _, destination := range []string{"default", "audit"} {
		r.exec(`INSERT INTO outbox.messages (destination, status, key, topic, exchange, type, content_type, payload, headers, properties, last_error, failures, sent_at)
			SELECT $2, s, $3::text, 'users/' || $3, 'jane', 'jane', 'jane', 'jane', '{"jane": 1}', '{"app_id": "jane"}', 'jane', '[{"error": "jane"}]', CASE s WHEN 'sent' THEN now() END
			FROM unnest($1::text[]) s`, Statuses, destination, key)
		r.exec(`SELECT setval('outbox.messages_seq_seq', nextval('outbox.messages_seq_seq') + 3000000)`)
	}
	r.exec(`INSERT INTO outbox.messages (topic, key, payload_binary, status) SELECT 't', $1, 'jane', 'sent' FROM generate_series(1, 1500)`, key)
	r.exec(`INSERT INTO outbox.messages (topic, key, payload, status, first_sent_at) VALUES ('t', $1, 'jane', 'pending', now()), ('t', 'joe-42', 'his', 'dead', NULL)`, key)
	byID := r.plan(Retry, Filter{IDs: []string{r.text(`SELECT id FROM outbox.messages WHERE status = 'dead' AND destination = 'audit'`)}})
	_, err := r.Apply(t.Context(), byID, Operator{Name: "ann", Reason: "Jane Doe called"}, Options{})
	require.NoError(t, err)
	r.exec(`INSERT INTO outbox.actions (destination, action, actor, reason, selection) VALUES
		('default', 'discard', 'ann', 'Jane Doe has moved', '{"key": "jane-4", "error": "no Jane here"}'),
		('default', 'pause', 'ann', 'for JANE-4, and others', NULL),
		('audit', 'retry', 'ann', NULL, '{"reason": "bad key jane-4", "topic": "t"}'),
		('default', 'retry', 'ann', 'not ane-4', '{"key": "joe-42"}')`)
	before := r.everything("outbox")

	e := r.previewErasure(Filter{Key: &key})
	assert.EqualValues(t, 2*len(Statuses)+1501, e.Total)
	assert.Equal(t, 4, e.Records)
	require.Equal(t, before, r.everything("outbox"))
	require.NoError(t, r.Erase(t.Context(), e, Operator{Name: "ann", Reason: "request 7 of Jane-4"}, func() {}))
	assert.Equal(t, Result{Changed: e.Total}, e.Result)

	shown, err := json.Marshal(e)
	require.NoError(t, err)
	for _, text := range []string{r.everything("outbox"), string(shown)} {
		assert.False(t, strings.Contains(text, "jane") || strings.Contains(text, "6a616e65"), "%.3000s", text)
	}
	assert.Equal(t, 1503, strings.Count(string(shown), `"delivery":"sent"`))
	assert.Equal(t, `[erased]|[erased]|for [erased], and others|not ane-4|request 7 of [erased]|request 7 of [erased]`,
		r.text(`SELECT string_agg(reason, '|' ORDER BY id) FROM outbox.actions`))
	assert.Equal(t, "audit ann 9, default ann 1510",
		r.text(`SELECT string_agg(concat_ws(' ', destination, actor, messages), ', ' ORDER BY id) FROM outbox.actions WHERE action = 'erase'`))
	assert.Equal(t, "joe-42 his", r.text(`SELECT key || ' ' || payload FROM outbox.messages WHERE erased_at IS NULL`))
	assert.EqualValues(t, 1, r.number(`SELECT count(*) FROM outbox.actions WHERE selection ->> 'key' = 'joe-42'`))

	assert.Zero(t, r.plan(Replay, Filter{Topic: "t"}).Total)
	again := r.previewErasure(Filter{Key: &key})
	assert.Zero(t, again.Total+int64(again.Records))
}

func TestErasingAKeysFirstMessageLetsTheOthersGoInOrder(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.setDecide(refuseBad)
	r.write(1, 30, `'0'`, `CASE n WHEN 1 THEN 'bad' ELSE 't' END`)
	r.serve()
	r.awaitRows(29, `status = 'held'`)
	id := r.text(`SELECT id FROM outbox.messages WHERE payload = '1'`)

	assert.Equal(t, "tried", r.erase(Filter{IDs: []string{id}}).Messages[0].Delivery)
	r.awaitRows(29, `status = 'sent'`)
	assert.Equal(t, byKey(2, 30, 1), r.takeArrivals())
	assert.Equal(t, 1, r.previewErasure(Filter{IDs: []string{id}}).AlreadyErased)
}

func TestAnErasureWaitsForTheBatchInFlightAndSaysWhatWasSent(t *testing.T) {
	t.Parallel()
	for name, retention := range map[string]time.Duration{"retained": time.Hour, "not retained": relay.RetainNone} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, key := newRig(t), "jane"
			inFlight, confirm := make(chan struct{}), make(chan struct{})
			r.setDecide(func(sinks.Message) error { close(inFlight); <-confirm; return nil })
			const later = `SELECT outbox.enqueue('t', '2', key => 'jane', dedup_key => 'd', deliver_at => 'tomorrow')`
			r.exec(`SELECT outbox.enqueue('t', '1', key => 'jane'); ` + later)
			engine, err := relay.New(relay.Config{DatabaseURL: r.url, Sink: r, Retention: retention, ClaimTimeout: 5 * time.Minute, Logger: slog.New(slog.DiscardHandler)})
			require.NoError(t, err)
			ctx, cancel := context.WithCancel(t.Context())
			done := make(chan error, 2)
			go func() { done <- engine.Run(ctx) }()
			defer func() { cancel(); assert.NoError(t, <-done) }()
			<-inFlight

			e := r.previewErasure(Filter{Key: &key})
			go func() { done <- r.Erase(ctx, e, ann, func() {}) }()
			r.await(1, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE 'SELECT FROM%'`)
			close(confirm)
			require.NoError(t, <-done)
			assert.Equal(t, "sent unsent", e.Messages[0].Delivery+" "+e.Messages[1].Delivery)

			_, err = outboxdb.New(r.db, outboxdb.DefaultSchema).Queue("default").Purge(ctx, &outboxdb.PurgeCursor{}, max(0, retention), 10)
			require.NoError(t, err)
			r.exec(later)
			assert.NotContains(t, r.everything("outbox"), "jane")
		})
	}
}

func TestAnErasureThatWouldMissRowsFails(t *testing.T) {
	t.Parallel()
	r, key := newRig(t), "jane"
	r.write(1, 2, `'jane'`, `'t'`)
	_, err := r.PreviewErasure(t.Context(), Filter{Key: new("“jane”\u00a0")})
	assert.ErrorContains(t, err, "give --key jane")

	r.exec(`CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
		CREATE TRIGGER skip BEFORE UPDATE ON outbox.messages FOR EACH ROW WHEN (OLD.payload = '1') EXECUTE FUNCTION skip()`)
	assert.ErrorContains(t, r.Erase(t.Context(), r.previewErasure(Filter{Key: &key}), ann, func() {}), "kept 1 of the rows")
}

func TestScrubbingTakesWholeKeysOnly(t *testing.T) {
	s := newScrubber(map[string]bool{"user-4": true, "a.b+c@x.org": true, "张三": true, "": true, "\xff": true})
	for text, want := range map[string]string{
		"user-4":                  "[erased]",
		"user-42 and xuser-4":     "user-42 and xuser-4",
		"“USER-4”,user-4.":        "“[erased]”,[erased].",
		"to:a.b+c@x.org axb+c@x.": "to:[erased] axb+c@x.",
		"客户张三要求":                  "客户[erased]要求",
	} {
		assert.Equal(t, want, s.text(text, false))
	}
}

func TestAShortKeyLeavesUnrelatedActionsAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, key, status) VALUES ('t', '2', 'dead'), ('t', '3', 'dead'), ('u', '77', 'dead')`)
	for _, topic := range []string{"t", "u"} {
		_, err := r.Apply(t.Context(), r.plan(Discard, Filter{Destination: "default", Topic: topic}), Operator{Name: "ann", Reason: "step 2"}, Options{})
		require.NoError(t, err)
	}
	r.erase(Filter{Key: new("2")})
	assert.Equal(t, "step [erased]|step 2", r.text(`SELECT string_agg(reason, '|' ORDER BY id) FROM outbox.actions WHERE action = 'discard'`))
}

func TestAnActionIsNamedWithItsArticle(t *testing.T) {
	assert.Regexp(t, "after an erase at", Tell(Retry, outboxdb.Fate{Other: &outboxdb.Action{Verb: outboxdb.Erase}}))
	assert.Regexp(t, "after a discard at", Tell(Retry, outboxdb.Fate{Other: &outboxdb.Action{Verb: Discard}}))
}
