package engine

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestARowBecomesAMessage(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (id, topic, exchange, key, payload, type, content_type, created_at, headers) VALUES (
		'94152e3b-a299-8790-b434-97999fef2788', 'orders', 'shop', '', 'abc', 'created', 'text/plain', '2026-01-02 03:04:05+01',
		'{"s": "a\"b", "n": 12345678901234567890, "o": {"a": [true]}, "null": null, "id": "x", "outbox-seq": "x", "Outbox-Key": "x"}')`)
	r.start(Config{})
	r.awaitArrivals(1)
	got := r.sink.messages()[0]
	got.CreatedAt = time.Time{}
	assert.Equal(t, sinks.Message{
		ID: "94152e3b-a299-8790-b434-97999fef2788", Topic: "orders", Exchange: "shop", HasKey: true,
		Body: []byte("abc"), Type: "created", ContentType: "text/plain",
		Headers: []sinks.Header{
			{Name: "id", Value: "x"},
			{Name: "n", Value: "12345678901234567890"},
			{Name: "o", Value: `{"a": [true]}`},
			{Name: "s", Value: `a"b`},
			{Name: "outbox-seq", Value: "1"},
			{Name: "outbox-created-at", Value: "2026-01-02T02:04:05.000000Z"},
			{Name: "outbox-sha256", Value: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"},
		},
	}, got)
}

func TestNewNamesEveryMistakeAndNoSecret(t *testing.T) {
	_, err := New(Config{Workers: 33, RetryMin: time.Minute, RetryMax: time.Second})
	for _, field := range []string{"DatabaseURL", "Sink", "Workers", "RetryMax"} {
		assert.ErrorContains(t, err, "Config."+field)
	}
	_, err = New(Config{DatabaseURL: "postgres://user:hunter2/x@127.0.0.1:port/db", Sink: &memorySink{}})
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestRunFailsWithoutASchema(t *testing.T) {
	relay, err := New(Config{DatabaseURL: testenv.SharedPostgres(t).NewDatabase(t), Sink: &memorySink{}})
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	assert.ErrorIs(t, relay.Run(ctx), migrate.ErrOutdated)
}

func TestAnOutageCostsNothingAndIsNamed(t *testing.T) {
	r := newRig(t)
	r.sink.setDown(fmt.Errorf("low on memory: %w", sinks.ErrBlocked))
	r.sink.failTopic("t", sinks.Unknown)
	r.insertNumbered("K", 3)
	relay := r.start(Config{MaxAttempts: 1})
	r.awaitUnready(relay, "broker: low on memory")
	r.sink.setDown(nil)
	r.awaitUnready(relay, "outcome unknown: no, thanks")
	assert.NoError(t, relay.Live())
	r.awaitRows(3, `status = 'pending' AND attempts = 0`)

	r.sink.setDecide(nil)
	r.awaitRows(3, `status = 'sent'`)
	r.await("the relay to be ready", func() bool { return relay.Ready() == nil })
}

func TestRowsAreNotSentAgainWhileMarkingFails(t *testing.T) {
	r := newRig(t)
	r.exec(`
		CREATE SEQUENCE failures;
		CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM nextval(''public.failures''); RAISE ''disk full''; END';
		CREATE TRIGGER fail BEFORE UPDATE ON outbox.messages EXECUTE FUNCTION fail()`)
	r.insertNumbered("K", 20)
	relay := r.start(Config{})
	r.await("several failures", func() bool { return r.number(`SELECT last_value FROM failures`) >= 4 })
	assert.ErrorContains(t, relay.Ready(), "disk full")

	r.exec(`DROP TRIGGER fail ON outbox.messages`)
	r.awaitRows(20, `status = 'sent'`)
	r.requireNumbered("K", 20)
}

func TestARowThatReplacesOneInFlightIsNotMarked(t *testing.T) {
	r := newRig(t)
	entered, resume := r.sink.stall()
	r.exec(`SELECT outbox.enqueue('t', 'old', key => 'k', dedup_key => 'same')`)
	r.start(Config{ClaimTimeout: time.Hour})
	r.awaitClosed("the publish", entered)
	r.exec(`DELETE FROM outbox.messages`)
	r.exec(`VACUUM outbox.messages`)
	r.exec(`SELECT outbox.enqueue('t', 'new', key => 'k', dedup_key => 'same')`)
	resume()
	r.awaitRows(1, `status = 'sent'`)
	assert.Equal(t, []string{"old", "new"}, r.sink.bodies())
}

func TestAnotherRelayTakesOverFromOneThatIsCutOff(t *testing.T) {
	r := newRig(t)
	address, proxy := r.throughProxy()
	stuck := &memorySink{}
	entered, _ := stuck.stall()
	r.insertNumbered("K", 5)
	r.start(Config{DatabaseURL: address, Sink: stuck, ClaimTimeout: 4 * time.Second, ShutdownTimeout: 2 * time.Second})
	r.awaitClosed("the publish", entered)
	proxy.Freeze()
	defer proxy.Refuse(true)

	r.start(Config{})
	r.awaitRows(5, `status = 'sent'`)
	r.requireNumbered("K", 5)
}

func TestStoppingMarksWhatIsInFlight(t *testing.T) {
	r := newRig(t)
	entered, resume := r.sink.stall()
	r.insertNumbered("K", 5)
	relay := r.start(Config{ShutdownTimeout: time.Hour, ClaimTimeout: time.Hour})
	r.awaitClosed("the publish", entered)
	time.AfterFunc(200*time.Millisecond, resume)
	relay.stop()
	assert.Positive(t, r.sink.count())
	assert.EqualValues(t, r.sink.count(), r.number(`SELECT count(*) FROM outbox.messages WHERE status = 'sent'`))
	assert.Error(t, relay.Ready())
}

func TestAHotKeySavesItsProgressAndLetsOthersBy(t *testing.T) {
	r := newRig(t)
	r.sink.setDecide(func(context.Context, sinks.Message) sinks.Result {
		time.Sleep(claimTime / 4)
		return sinks.Result{Outcome: sinks.Confirmed}
	})
	r.insertNumbered("K", 10_000)
	r.start(Config{Workers: 1})
	r.awaitArrivals(10)
	r.insert("t", "L", "other")
	r.awaitRows(1, `key = 'L' AND status = 'sent'`)
	assert.LessOrEqual(t, r.number(`SELECT max(n) FROM (SELECT count(*) n FROM outbox.messages WHERE status = 'sent' GROUP BY sent_at) passes`), int64(6))
}

// weighingSink notes the largest batch of more than one message.
type weighingSink struct {
	memorySink
	heaviest int
}

func (s *weighingSink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	weight := 0
	for _, m := range batch {
		weight += len(m.Body)
	}
	if len(batch) > 1 {
		s.mu.Lock()
		s.heaviest = max(s.heaviest, weight)
		s.mu.Unlock()
	}
	return s.memorySink.Publish(ctx, batch)
}

func TestBatchesAreBoundedInBytesAndALargerRowGoesAlone(t *testing.T) {
	r := newRig(t)
	r.exec(`INSERT INTO outbox.messages (topic, payload) SELECT 't', repeat('x', CASE WHEN n % 50 = 0 THEN 50000 ELSE 1000 END) FROM generate_series(1, 500) n`)
	sink := &weighingSink{}
	relay := r.start(Config{Sink: sink, BatchBytes: 10_000})
	r.awaitRows(500, `status = 'sent'`)
	relay.stop()
	assert.Equal(t, 500, sink.count())
	assert.Equal(t, 10_000, sink.heaviest)
}

// Collector is metrics.New.
var Collector func(*Engine) prometheus.Collector

func TestMetricsKeepStuckRowsOutOfTheOldestAge(t *testing.T) {
	r := newRig(t)
	r.sink.failTopic("bad", sinks.Invalid)
	r.exec(`INSERT INTO outbox.messages (topic, key, created_at) VALUES ('bad', 'K', '2020-01-01Z'), ('t', 'K', '2020-01-01Z'), ('t', 'L', now())`)
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(Collector(r.start(Config{}).Engine))
	awaitMetrics := func(want map[string]func(float64) bool) {
		r.await("the metrics", func() bool {
			families, err := registry.Gather()
			require.NoError(t, err)
			matched := 0
			for _, family := range families {
				for _, m := range family.GetMetric() {
					name := strings.TrimPrefix(family.GetName(), "outbox_relay_")
					for _, label := range m.GetLabel()[1:] {
						name += " " + label.GetValue()
					}
					value := m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetHistogram().GetSampleCount())
					if check := want[name]; check != nil && check(value) {
						matched++
					}
				}
			}
			return matched == len(want)
		})
	}
	is := func(want float64) func(float64) bool { return func(got float64) bool { return got == want } }
	awaitMetrics(map[string]func(float64) bool{
		"publishes_total confirmed": is(1), "publishes_total invalid": is(1), "delivery_seconds": is(1), "sink_up": is(1),
		"backlog_messages dead": is(1), "backlog_messages held": is(1), "backlog_messages pending": is(0), "oldest_pending_seconds": is(0),
	})

	r.sink.setDown(sinks.ErrBlocked)
	awaitMetrics(map[string]func(float64) bool{"sink_up": is(0), "sink_blocked": is(1)})
	r.exec(`INSERT INTO outbox.messages (topic, status, created_at) VALUES ('t', 'retrying', now() - interval '2 hours')`)
	r.exec(`INSERT INTO outbox.messages (topic, key, created_at) SELECT 't', 'M', now() - interval '1 hour' FROM generate_series(1, 7000)`)
	awaitMetrics(map[string]func(float64) bool{
		"backlog_messages pending": is(7000),
		"oldest_retrying_seconds":  func(age float64) bool { return age >= 7200 },
		"oldest_pending_seconds":   func(age float64) bool { return age >= 3600 && age < 7200 },
	})
}
