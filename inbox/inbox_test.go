package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/outbox"
)

func TestOneEffectForEachConsumerAndID(t *testing.T) {
	r := newRig(t)
	registry := prometheus.NewPedanticRegistry()
	billing := r.inbox(Config{Metrics: registry}, apply)
	shipping := r.inbox(Config{Consumer: "shipping", Metrics: registry}, apply)
	r.process(billing, message("1", "", "same"), message("1", "", "same"), message("2", "", "same"), message("1", "", "other"))
	r.process(shipping, message("1", "", "same"))
	assert.Equal(t, []string{"same", "same", "same"}, r.effects())
	assert.Equal(t, []string{"conflict"}, r.reasons())

	families, err := registry.Gather()
	require.NoError(t, err)
	got := map[string]float64{}
	for _, family := range families {
		m := family.GetMetric()[0]
		require.Equal(t, "billing", m.GetLabel()[0].GetValue())
		if family.GetName() == "outbox_inbox_backlog_messages" {
			m = family.GetMetric()[1] // parked
		}
		got[strings.TrimPrefix(family.GetName(), "outbox_inbox_")] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
	}
	assert.Equal(t, map[string]float64{
		"processed_total": 2, "duplicates_total": 1, "conflicts_total": 1, "parked_total": 1, "failures_total": 0, "handler_seconds": 2,
		"backlog_up": 1, "backlog_messages": 1, "oldest_seconds": got["oldest_seconds"],
	}, got)
	assert.Positive(t, got["oldest_seconds"])
}

func TestRivalsForOneIDHaveOneEffect(t *testing.T) {
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.Serializable} {
		for _, first := range []string{"commits", "rolls back"} {
			t.Run(fmt.Sprint(level, ", the first ", first), func(t *testing.T) {
				r := newRig(t)
				tx, err := r.db.Begin(r.ctx)
				require.NoError(t, err)
				_, err = tx.Exec(r.ctx, `INSERT INTO effects (body) SELECT 'first' WHERE inbox.claim('billing', '1')`)
				require.NoError(t, err)

				in := r.inbox(Config{Isolation: level, MaxAttempts: 1}, apply)
				done := make(chan error)
				go func() { done <- in.Process(r.ctx, message("1", "", "second")) }()
				r.await(`EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid')`)
				want := "first"
				if first == "commits" {
					require.NoError(t, tx.Commit(r.ctx))
				} else {
					want = "second"
					require.NoError(t, tx.Rollback(r.ctx))
				}
				require.NoError(t, <-done)
				assert.Equal(t, []string{want}, r.effects())
				assert.Empty(t, r.reasons())
			})
		}
	}
}

func TestAFailedAttemptLeavesNoEffectAndNoFollowUp(t *testing.T) {
	r := newRig(t)
	var keys []string
	r.process(r.inbox(Config{}, func(ctx context.Context, tx pgx.Tx, m Message) error {
		keys = append(keys, m.IdempotencyKey)
		_, err := outbox.Enqueue(ctx, tx, outbox.Message{Topic: "charged"})
		require.NoError(t, errors.Join(err, apply(ctx, tx, m)))
		switch len(keys) {
		case 1:
			return errors.New("not yet")
		case 2:
			panic("not yet")
		case 3:
			_, _ = tx.Exec(ctx, `SELECT 1/0`) // swallowed, so only the commit can tell
		}
		return nil
	}), message("1", "", "x"))
	assert.Equal(t, []string{"x"}, r.effects())
	assert.Equal(t, []string{"charged"}, r.column(`SELECT topic FROM outbox.messages`))
	key := r.column(`SELECT inbox.idempotency_key('billing', '1')`)[0]
	assert.Equal(t, []string{key, key, key, key}, keys)
}

func TestDatabaseSQLAndEveryExecMode(t *testing.T) {
	for _, mode := range []string{"cache_statement", "cache_describe", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			r := newRig(t)
			address := r.url + "&default_query_exec_mode=" + mode
			db, err := sql.Open("pgx", address)
			require.NoError(t, err)
			t.Cleanup(func() { _ = db.Close() })
			viaSQL, err := NewSQL(db, r.config(Config{}), func(ctx context.Context, tx *sql.Tx, m Message) error {
				_, err := tx.ExecContext(ctx, effectSQL, string(m.Body))
				return err
			})
			require.NoError(t, err)
			viaPgx, err := New(r.pool(address), r.config(Config{Consumer: "pgx"}), apply)
			require.NoError(t, err)

			for _, in := range []*Inbox{viaSQL, viaPgx} {
				first := with(message("1", "k", "a"), "outbox-created-at", ago(0))
				first.Redelivered = true
				r.process(in, first, first, message("", "k", "b"), message("3", "k", "c"))
				assert.Equal(t, []string{"no_id", "waiting"}, r.reasons())
				r.run(in)
				r.retryParked()
				r.await(nothingParked)
			}
			assert.Equal(t, []string{"a", "b", "c", "a", "b", "c"}, r.effects())
		})
	}
}

func TestAnOutagePausesAndCostsNoAttempt(t *testing.T) {
	r := newRig(t)
	address, err := url.Parse(r.url)
	require.NoError(t, err)
	proxy := testenv.NewProxy(t, address.Host)
	address.Host = proxy.Addr()
	var calls atomic.Int32
	in, err := New(r.pool(address.String()), r.config(Config{MaxAttempts: 1}), func(ctx context.Context, tx pgx.Tx, m Message) error {
		if calls.Add(1) == 1 {
			proxy.Refuse(true)
		}
		return apply(ctx, tx, m)
	})
	require.NoError(t, err)

	done := make(chan error)
	go func() { done <- in.Process(r.ctx, message("1", "", "x")) }()
	require.Eventually(t, func() bool { return in.retry.WarnedAt.Load() != 0 }, patience, 10*time.Millisecond)
	stopped, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
	defer cancel()
	assert.Error(t, in.Process(stopped, message("", "", "must not be acknowledged unparked")))

	proxy.Refuse(false)
	require.NoError(t, <-done)
	assert.Equal(t, []string{"x"}, r.effects())
	assert.Empty(t, r.reasons())
}

func TestAnAttemptThatHasBegunOutlivesItsContext(t *testing.T) {
	r := newRig(t)
	ctx, cancel := context.WithCancel(r.ctx)
	in := r.inbox(Config{}, func(ctx context.Context, tx pgx.Tx, m Message) error {
		cancel()
		return apply(ctx, tx, m)
	})
	assert.NoError(t, in.Process(ctx, message("1", "", "x")))
	assert.ErrorIs(t, in.Process(ctx, message("2", "", "y")), context.Canceled)
	assert.Equal(t, []string{"x"}, r.effects())
}

func TestDigestsStandInForAMissingID(t *testing.T) {
	r := newRig(t)
	bodies := []Message{message("", "", `{"a":1,"b":2}`), message("", "", `{"a":1,"b":2}`), message(" ", "", `{ "b": 2.0, "a": 1 }`), message("", "", `{`)}
	r.process(r.inbox(Config{Consumer: "bytes", Identity: BodyDigest}, apply), bodies...)
	assert.Len(t, r.effects(), 3)
	r.process(r.inbox(Config{Consumer: "json", Identity: JSONDigest}, apply), bodies...)
	assert.Len(t, r.effects(), 4)
	assert.Equal(t, []string{"no_id"}, r.reasons())
}

type mapCache struct{ sync.Map }

func (c *mapCache) Lookup(_ context.Context, consumer, id string) (string, bool) {
	value, known := c.Load(consumer + id)
	digest, _ := value.(string)
	return digest, known
}

func (c *mapCache) Remember(_ context.Context, consumer, id, digest string) {
	c.Store(consumer+id, digest)
}

func TestTheCacheHoldsOnlyWhatCommitted(t *testing.T) {
	r := newRig(t)
	cache := &mapCache{}
	r.process(r.inbox(Config{Cache: cache, SkipParked: true}, func(context.Context, pgx.Tx, Message) error { return ErrPermanent }), message("1", "", "x"))
	in := r.inbox(Config{Cache: cache}, apply)
	r.process(in, message("1", "", "x"), message("1", "", "another body"))
	assert.Equal(t, []string{"failed", "conflict"}, r.reasons())

	r.exec(`DELETE FROM inbox.claims`) // so that only the cache can know
	r.process(in, message("1", "", "x"))
	assert.Equal(t, []string{"x"}, r.effects())
}

func TestSetUpMistakesAreNamed(t *testing.T) {
	r := newRig(t)
	_, err := New(r.db, Config{MaxAttempts: -1, Isolation: "chaos"}, apply)
	for _, field := range []string{"Consumer", "MaxAttempts", "Isolation"} {
		assert.ErrorContains(t, err, "Config."+field)
	}
	r.exec(`DROP SCHEMA inbox CASCADE`)
	err = r.inbox(Config{}, apply).Run(r.ctx)
	assert.ErrorIs(t, err, migrate.ErrOutdated)
	assert.ErrorContains(t, err, "relay migrate --inbox")
}
